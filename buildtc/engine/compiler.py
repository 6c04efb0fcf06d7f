"""Identifies the compiler itself, by its source and its tools' versions, without importing any of it."""

from __future__ import annotations

import hashlib
import os
import sys
from functools import cache

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


@cache
def source_digest(name: str) -> str:
    """Of one module, or of every module in a package."""
    path = os.path.join(_PACKAGE_PARENT, *name.split("."))
    if not os.path.isdir(path):
        with open(f"{path}.py", "rb", buffering=0) as file:
            return hashlib.sha256(file.read()).hexdigest()
    members = sorted(entry.removesuffix(".py") for entry in os.listdir(path) if entry != "__pycache__")
    listing = [f"{member} {source_digest(f'{name}.{member}')}" for member in members if member.isidentifier()]
    return hashlib.sha256("\n".join(listing).encode()).hexdigest()


def distributions(folders: tuple[str, ...]) -> list[str]:
    """`name-version` of what is installed in the folders. importlib.metadata takes 20 ms to say the same."""
    found = []
    for folder in filter(os.path.isdir, folders):
        entries = (entry for entry in os.listdir(folder) if entry.endswith((".dist-info", ".egg-info")))
        found += sorted(entry.rpartition(".")[0].lower() for entry in entries)
    return found


@cache
def tool_version(name: str) -> str:
    if name == "python":
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    return " ".join(found for found in installed() if found.partition("-")[0] == name)


@cache
def installed() -> list[str]:
    return distributions(tuple(sys.path))


def identity() -> list[str]:
    """Of all of buildtc and all that is installed beside it, as they were when this process first asked."""
    return [sys.version, sys.executable, source_digest("buildtc"), *installed()]


def has_changed() -> bool:
    """Whether that is no longer what is on disk. A process that has imported any of it must then start again."""
    before = identity()
    for remembered in (source_digest, installed, tool_version):
        remembered.cache_clear()
    return identity() != before
