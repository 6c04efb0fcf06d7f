"""The cache folder. Any number of builds may share it, and nothing read from it is trusted unchecked."""

from __future__ import annotations

import os
from collections.abc import Iterable

import msgpack

from buildtc.artifacts.blobs import BLOBS, Blob, cache_path, checksum, map_file, touch
from buildtc.cache import ledger
from buildtc.cache.atomic import write_atomically
from buildtc.errors import BuildtcError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.cache.scratch import Scratch

RESULTS, RECEIPTS = "ac", "receipts"  # The kinds of record that keep other entries in use.
KINDS = (BLOBS, RESULTS, RECEIPTS, "files", "packages", "history", "opencl")
_CHECKSUM_BYTES = 32
_GROUP_FOLDER = 0o2020  # Setgid and writable by the group: the way to say that a folder is shared.


class BadRead(Exception):
    """Bytes were not what their digest says: a damaged blob, or an input that changed under the build."""


class Store:
    """What `folder` lacks is read from `below`, a cache that is never written."""

    def __init__(self, folder: str) -> None:
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            shared = os.stat(folder).st_mode & _GROUP_FOLDER == _GROUP_FOLDER
        except OSError as error:
            raise BuildtcError(
                f"{folder}: the cache cannot be created: {error.strerror}. Set BUILDTC_CACHE to a folder you can write."
            ) from None
        self.folder, self._prepared = folder, False
        self.below: str | None = None
        self.obstacle: str | None = None  # What `prepare` could not clear.
        self._scratch: Scratch | None = None
        self.file_mode, self._folder_mode = (0o660, 0o770) if shared else (0o600, 0o700)

    def divert(self) -> None:
        """From now on, what is written goes to a temporary folder, which `close` removes."""
        from buildtc.cache.scratch import Scratch

        self._scratch = Scratch("cache")
        self.folder, self.below = self._scratch.folder, self.folder

    def prepare(self) -> None:
        """Clears the way for results, or else diverts them. Call it before any worker has the store."""
        if not self._prepared and not self.below:
            from buildtc.cache import obstacles

            found = obstacles.find(self.folder, (BLOBS, RESULTS))
            self._prepared, self.obstacle = True, next((path for path in found if not obstacles.clear(path)), None)
            if self.obstacle:
                self.divert()

    def close(self) -> None:
        if self._scratch:
            self._scratch.__exit__()
            self._scratch = None

    def path(self, blob: Blob) -> str:
        return self._find(BLOBS, blob.digest)

    def read(self, blob: Blob) -> memoryview:
        try:
            content = map_file(self.path(blob))
        except OSError as error:
            raise BadRead(f"{self.path(blob)}: {error.strerror}") from None
        if not blob.describes(content):
            raise BadRead(f"{self.path(blob)} is damaged")
        return content

    def holds(self, blob: Blob) -> bool:
        try:
            self.read(blob)
        except BadRead:
            return False
        return True

    def put(self, content: bytes | memoryview) -> Blob:
        blob = Blob.of(content)
        self.put_known(blob, [content])
        return blob

    def put_known(self, blob: Blob, chunks: Iterable[bytes | memoryview]) -> None:
        """Also replaces a damaged copy. The chunks are not read if there is a good one."""
        if not self.holds(blob):
            self._write(BLOBS, blob.digest, blob.size, chunks)
        elif not self.below:
            touch(self.path(blob))

    def recall(self, kind: str, key: str) -> Any:
        """The record, or None if it is missing or damaged. A key is 32 to 64 hexadecimal digits."""
        path = self._find(kind, key)
        record = read_record(path, key)
        if record is not None and not self.below:
            touch(path)
        return record

    def remember(self, kind: str, key: str, record: object) -> None:
        body = msgpack.packb(record)
        self._write(kind, key, _CHECKSUM_BYTES + len(body), [checksum(key.encode() + body).encode(), body])

    def note(self, kind: str, key: str, record: object) -> None:
        """Remembers, if it can, a record that no result depends on."""
        try:  # noqa: SIM105 - contextlib is not worth its import here
            self.remember(kind, key, record)
        except (OSError, UnicodeError):
            pass

    def _find(self, kind: str, key: str) -> str:
        path = cache_path(self.folder, kind, key)
        return cache_path(self.below, kind, key) if self.below and not os.path.exists(path) else path

    def _write(self, kind: str, key: str, size: int, chunks: Iterable[bytes | memoryview]) -> None:
        path = cache_path(self.folder, kind, key)
        shard = os.path.dirname(path)
        has_shard = os.path.isdir(shard)
        if os.path.isdir(path) if has_shard else os.path.lexists(shard):
            from buildtc.cache import obstacles

            obstacles.clear(path if has_shard else shard)
        if not has_shard:
            for folder in (self.folder, f"{self.folder}/{kind}", shard):
                os.makedirs(folder, self._folder_mode, exist_ok=True)
        ledger.add(self.folder, size, self.file_mode)
        write_atomically(path, chunks, self.file_mode)


def read_record(path: str, key: str) -> Any:
    """As `Store.recall`, but it does not count as a use."""
    try:
        with open(path, "rb", buffering=0) as file:
            content = file.read()
        body = content[_CHECKSUM_BYTES:]
        intact = checksum(key.encode() + body).encode() == content[:_CHECKSUM_BYTES]
        return msgpack.unpackb(body) if intact else None
    except (OSError, ValueError, msgpack.UnpackException):
        return None
