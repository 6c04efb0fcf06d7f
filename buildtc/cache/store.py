"""The cache folder. Any number of builds may share it, and nothing read from it is trusted unchecked."""

from __future__ import annotations

import os

import msgpack

from buildtc.artifacts.blobs import Blob, blob_path, checksum, map_file
from buildtc.cache.atomic import write_atomically
from buildtc.errors import BuildtcError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHECKSUM_BYTES = 32


class BadRead(Exception):
    """Bytes were not what their digest says: a damaged blob, or an input that changed under the build."""


class Store:
    def __init__(self, folder: str) -> None:
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        except OSError as error:
            raise BuildtcError(
                f"{folder}: the cache cannot be created: {error.strerror}. Set BUILDTC_CACHE to a folder you can write."
            ) from None
        self.folder = folder

    def path(self, blob: Blob) -> str:
        return blob_path(self.folder, blob.digest)

    def read(self, blob: Blob) -> memoryview:
        try:
            content = map_file(self.path(blob))
        except OSError as error:
            raise BadRead(f"{error.filename}: {error.strerror}") from None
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
        """Also replaces a damaged copy."""
        blob = Blob.of(content)
        if not self.holds(blob):
            write_atomically(self.path(blob), [content])
        return blob

    def recall(self, kind: str, key: str) -> Any:
        """The record, or None if it is missing or damaged."""
        try:
            with open(self._record_path(kind, key), "rb", buffering=0) as file:
                content = file.read()
        except OSError:
            return None
        body = content[_CHECKSUM_BYTES:]
        if checksum(key.encode() + body).encode() != content[:_CHECKSUM_BYTES]:
            return None
        return msgpack.unpackb(body)

    def remember(self, kind: str, key: str, record: object) -> None:
        body = msgpack.packb(record)
        write_atomically(self._record_path(kind, key), [checksum(key.encode() + body).encode(), body])

    def _record_path(self, kind: str, key: str) -> str:
        return f"{self.folder}/{kind}/{key[:2]}/{key}"
