"""Puts what was built into buildtc-out, as copies that never link into the cache.

An artifact is a folder named by its digest, and a link to it that one rename replaces. A reader sees the
whole old artifact or the whole new one. Files that are already right are left alone, and equal files of one
artifact are hard links to each other.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Mapping
from io import FileIO

from buildtc.artifacts.blobs import SUFFIX, Blob, checksum
from buildtc.artifacts.manifest import MANIFEST
from buildtc.cache import ledger
from buildtc.cache.atomic import write_atomically
from buildtc.cache.files import is_intact
from buildtc.cache.store import KINDS, BadRead, Store
from buildtc.errors import BuildtcError
from buildtc.rules.rule import Artifact, Product
from buildtc.workspace.labels import OUT, Label
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import Seen

_ARTIFACTS, _IGNORE, _MARKER = PRIVATE = (".artifacts", ".gitignore", ".buildtc-out")
_IGNORE_ALL = b"*\n"


class Published:
    """`files` has each path from the workspace root, with the blob that names its content."""

    def __init__(self, files: list[tuple[str, Blob]], artifact: Artifact | None = None) -> None:
        self.files, self.artifact = files, artifact


def publish(workspace: Workspace, store: Store, products: Mapping[Label, Product]) -> dict[Label, Published]:
    out = _Out(workspace.path(OUT), store, workspace.seen)
    published = {}
    _claim(out.root, workspace.cache)
    with _take_turn(out.root) as lock:
        workspace.seen.output(f"{out.root}/{_IGNORE}")
        if lock.read(len(_IGNORE_ALL) + 1) != _IGNORE_ALL:
            lock.truncate(0)
            lock.write(_IGNORE_ALL)
        _remove(out.temporary)  # A killed build may have left it.
        for label, product in products.items():
            if isinstance(product, Artifact):
                out.artifact(label.path, product.files)
                published[label] = Published([(f"{OUT}/{label.path}", product.files[MANIFEST])], product)
            elif isinstance(product, list):
                for file in product:
                    out.file(file.path, file.blob, file.executable)
                published[label] = Published([(f"{OUT}/{file.path}", file.blob) for file in product])
    return published


def clean(workspace: Workspace) -> None:
    """If buildtc-out is a link, what it leads to may hold more than outputs, so only the link goes. A cache stays."""
    root = workspace.path(OUT)
    if os.path.islink(root) or not os.path.isdir(root):
        _remove(root)
        return
    with _take_turn(root):
        names = sorted(os.listdir(root), key=PRIVATE.__contains__)
        is_cache = ledger.NAME in names
        for name in names:
            if name != _IGNORE and not (is_cache and (name in KINDS or name.endswith(SUFFIX))):
                _remove_all_but_caches(f"{root}/{name}")
        _remove(f"{root}/{_IGNORE}")
        try:  # noqa: SIM105 - contextlib is not worth its import here
            os.rmdir(root)
        except OSError:
            pass  # A mount point, or another build has begun.


def _remove_all_but_caches(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        _remove(path)
    elif ledger.NAME not in (names := os.listdir(path)):
        for name in names:
            _remove_all_but_caches(f"{path}/{name}")
        if not os.listdir(path):
            os.rmdir(path)


def _claim(root: str, cache: str) -> None:
    """Marks the folder as one in which anything may be replaced. One behind a link must be empty for that."""
    if os.path.lexists(f"{root}/{_MARKER}"):
        return
    if os.path.islink(root) and os.path.isdir(root):
        real, cache = os.path.realpath(root), os.path.realpath(cache)
        names = {name for name in os.listdir(root) if not f"{cache}/".startswith(f"{real}/{name}/")} - {"lost+found"}
        if names and _MARKER not in names:
            raise BuildtcError(
                f"{OUT} is a link to {real}, which holds files that buildtc did not put there, such as {min(names)}. "
                "A build could overwrite them. Link it to an empty folder, or remove the link."
            )
    os.makedirs(root, exist_ok=True)
    os.makedirs(f"{root}/{_MARKER}", exist_ok=True)


def _take_turn(root: str) -> FileIO:
    """Builds of one workspace change buildtc-out one at a time, while they hold this file open."""
    while True:
        os.makedirs(root, exist_ok=True)
        if os.path.islink(path := f"{root}/{_IGNORE}") or os.path.isdir(path):
            _remove(path)
        lock = FileIO(path, "a+")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock.fileno()).st_nlink:
            lock.seek(0)
            return lock
        lock.close()


class _Out:
    def __init__(self, root: str, store: Store, seen: Seen) -> None:
        self.root, self._store, self._seen = root, store, seen
        self.temporary = f"{root}/{_ARTIFACTS}/unfinished"
        self._folders: set[str] = set()

    def file(self, path: str, blob: Blob, executable: bool = False) -> bool:
        """Whether it had to be copied, which checks the cache's copy."""
        place = self._clear_way(path)
        self._seen.output(place)
        plain = os.path.isfile(place) and not os.path.islink(place)
        if plain and bool(os.stat(place).st_mode & 0o100) == executable and is_intact(self._store, place, blob):
            return False
        content = self._store.read(blob)
        if not plain:
            _remove(place)
        self._clear_way(f"{_ARTIFACTS}/")
        write_atomically(place, [content], 0o777 if executable else 0o666, self.temporary)
        return True

    def artifact(self, path: str, files: Mapping[str, Blob]) -> None:
        versions, digest = f"{_ARTIFACTS}/{checksum(path.encode())[:16]}", files[MANIFEST].digest[:32]
        first: dict[Blob, str] = {}
        for name, blob in files.items():
            place = f"{versions}/{digest}/{name}"
            if first.setdefault(blob, place) != place and self._twin(place, first[blob]):
                continue
            self._seen.output(cached := self._store.path(blob))  # Loading by digest reads this copy.
            if not self.file(place, blob) and not is_intact(self._store, cached, blob):
                raise BadRead(f"{cached} is damaged")
        link, target = self._clear_way(path), "../" * path.count("/") + f"{versions}/{digest}"
        self._seen.output(link)
        if not os.path.islink(link):
            _remove(link)
        if not os.path.islink(link) or os.readlink(link) != target:
            os.symlink(target, self.temporary)
            os.replace(self.temporary, link)
        _keep_only(self._seen, f"{self.root}/{versions}", [f"{digest}/{name}" for name in files])

    def _twin(self, path: str, first: str) -> bool:
        """Makes `path` a second name of the file `first`, unless the file system has no hard links."""
        place, original = self._clear_way(path), f"{self.root}/{first}"
        self._seen.output(place)
        if os.path.lexists(place) and os.path.samestat(os.lstat(place), os.lstat(original)):
            return True
        try:
            os.link(original, self.temporary)
        except OSError:
            return False
        if os.path.isdir(place):
            _remove(place)
        os.replace(self.temporary, place)
        return True

    def _clear_way(self, path: str) -> str:
        """Make the folders above `path`, where an earlier build may have left a file or a link."""
        folder = self.root
        for part in path.split("/")[:-1]:
            folder = f"{folder}/{part}"
            if folder not in self._folders and (os.path.islink(folder) or not os.path.isdir(folder)):
                _remove(folder)
                os.mkdir(folder)
            self._folders.add(folder)
        return f"{self.root}/{path}"


def _keep_only(seen: Seen, folder: str, paths: list[str]) -> None:
    seen.output(folder)
    for name in os.listdir(folder):
        if inside := [path[len(name) + 1 :] for path in paths if path.startswith(f"{name}/")]:
            _keep_only(seen, f"{folder}/{name}", inside)
        elif name not in paths:
            _remove(f"{folder}/{name}")


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
