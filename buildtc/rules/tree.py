"""Walks the source tree, for patterns and for `glob()`. Neither sees outputs, caches or virtual environments."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from buildtc.errors import BuildtcError
from buildtc.workspace.labels import OUT, join, path_problem
from buildtc.workspace.root import SETTINGS_FILE, Workspace

BUILD_FILES = ("BUILD.buildtc", "BUILD")
_FOREIGN_MARKERS = ("pyvenv.cfg", "conda-meta", SETTINGS_FILE)


def build_file(workspace: Workspace, package: str) -> str | None:
    paths = (join(package, name) for name in BUILD_FILES)
    return next((path for path in paths if os.path.isfile(workspace.path(path))), None)


def _is_source_folder(workspace: Workspace, folder: str) -> bool:
    path = workspace.path(folder)
    if not os.path.isdir(path) or os.path.basename(path) == OUT or path == workspace.cache:
        return False
    return not any(os.path.exists(f"{path}/{marker}") for marker in _FOREIGN_MARKERS)


def _subfolders(workspace: Workspace, folder: str) -> list[str]:
    """Not hidden ones, and not links, which could lead in circles."""
    with os.scandir(workspace.path(folder)) as entries:
        names = sorted(e.name for e in entries if e.is_dir(follow_symlinks=False) and not e.name.startswith("."))
    folders = (join(folder, name) for name in names if not path_problem(name))
    return [folder for folder in folders if _is_source_folder(workspace, folder)]


def packages_under(workspace: Workspace, folder: str) -> Iterator[str]:
    stack = [folder] if os.path.isdir(workspace.path(folder)) else []
    while stack:
        folder = stack.pop()
        if build_file(workspace, folder):
            yield folder
        if os.access(workspace.path(folder), os.R_OK):
            stack += reversed(_subfolders(workspace, folder))


def glob(workspace: Workspace, package: str, include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    """The files of the package, and not of packages below it, that match. Sorted, and relative to it."""

    def matches(patterns: Sequence[str]) -> set[str]:
        return {path for pattern in patterns for path in _matches(workspace, package, pattern)}

    return sorted(path[len(package) :].lstrip("/") for path in matches(include) - matches(exclude))


def _matches(workspace: Workspace, package: str, pattern: str) -> Iterator[str]:
    from fnmatch import fnmatchcase

    if problem := path_problem(pattern):
        raise BuildtcError(f"{pattern!r} is not a glob pattern: {problem}.")
    parts = pattern.split("/")
    parts += ["*"] if parts[-1] == "**" else []
    stack, seen = [(package, 0)], set()
    while stack:
        folder, matched = state = stack.pop()
        if state in seen or (folder != package and build_file(workspace, folder)):
            continue
        seen.add(state)
        part = parts[matched]
        if part == "**":
            stack += [(folder, matched + 1), *((inner, matched) for inner in _subfolders(workspace, folder))]
            continue
        for name in os.listdir(workspace.path(folder)):
            # Only * and ? are wildcards, and they do not match the dot that hides a file.
            if fnmatchcase(name, part.replace("[", "[[]")) and (name[0] != "." or part[0] == "."):
                path = join(folder, name)
                if matched == len(parts) - 1 and os.path.isfile(workspace.path(path)):
                    yield path
                elif matched < len(parts) - 1 and _is_source_folder(workspace, path):
                    stack.append((path, matched + 1))
