"""Puts what was built into buildtc-out, as copies that never link into the cache.

An artifact is a folder named by its digest, and a link to it that one rename replaces. A reader sees the
whole old artifact or the whole new one. Files that are already right are left alone.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Mapping

from buildtc.artifacts.blobs import Blob, checksum
from buildtc.artifacts.manifest import MANIFEST
from buildtc.cache.atomic import temporary_beside, write_atomically
from buildtc.cache.files import is_intact
from buildtc.cache.store import BadRead, Store
from buildtc.rules.rule import Artifact, Product
from buildtc.workspace.labels import OUT, Label
from buildtc.workspace.root import Workspace

_ARTIFACTS, _IGNORE = PRIVATE = (".artifacts", ".gitignore")


class Published:
    """`files` has each path from the workspace root, with the blob that names its content."""

    def __init__(self, files: list[tuple[str, Blob]], artifact: Artifact | None = None) -> None:
        self.files, self.artifact = files, artifact


def publish(workspace: Workspace, store: Store, products: Mapping[Label, Product]) -> dict[Label, Published]:
    out = _Out(workspace.path(OUT), store)
    os.makedirs(out.root, exist_ok=True)
    published = {}
    with open(f"{out.root}/{_IGNORE}", "ab", buffering=0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Builds of one workspace take turns here.
        if not lock.tell():
            lock.write(b"*\n")
        for label, product in products.items():
            if isinstance(product, Artifact):
                out.artifact(label.path, product.files)
                published[label] = Published([(f"{OUT}/{label.path}", product.files[MANIFEST])], product)
            elif isinstance(product, list):
                for file in product:
                    out.file(file.path, file.blob, file.executable)
                published[label] = Published([(f"{OUT}/{file.path}", file.blob) for file in product])
    return published


class _Out:
    def __init__(self, root: str, store: Store) -> None:
        self.root, self._store = root, store

    def file(self, path: str, blob: Blob, executable: bool = False) -> None:
        place = self._clear_way(path)
        plain = os.path.isfile(place) and not os.path.islink(place)
        if plain and bool(os.stat(place).st_mode & 0o100) == executable and is_intact(self._store, place, blob):
            return
        content = self._store.read(blob)
        if not plain:
            _remove(place)
        write_atomically(place, [content], 0o777 if executable else 0o666)

    def artifact(self, path: str, files: Mapping[str, Blob]) -> None:
        versions, digest = f"{_ARTIFACTS}/{checksum(path.encode())[:16]}", files[MANIFEST].digest[:32]
        for name, blob in files.items():
            if not is_intact(self._store, self._store.path(blob), blob):  # Loading by digest reads this copy.
                raise BadRead(f"{self._store.path(blob)} is damaged")
            self.file(f"{versions}/{digest}/{name}", blob)
        link, target = self._clear_way(path), "../" * path.count("/") + f"{versions}/{digest}"
        if not os.path.islink(link):
            _remove(link)
        if not os.path.islink(link) or os.readlink(link) != target:
            os.symlink(target, temporary := temporary_beside(link))
            os.replace(temporary, link)
        _keep_only(f"{self.root}/{versions}", [f"{digest}/{name}" for name in files])

    def _clear_way(self, path: str) -> str:
        """Make the folders above `path`, where an earlier build may have left a file or a link."""
        folder = self.root
        for part in path.split("/")[:-1]:
            folder = f"{folder}/{part}"
            if os.path.islink(folder) or not os.path.isdir(folder):
                _remove(folder)
                os.mkdir(folder)
        return f"{self.root}/{path}"


def _keep_only(folder: str, paths: list[str]) -> None:
    for name in os.listdir(folder):
        if inside := [path[len(name) + 1 :] for path in paths if path.startswith(f"{name}/")]:
            _keep_only(f"{folder}/{name}", inside)
        elif name not in paths:
            _remove(f"{folder}/{name}")


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
