"""How content is named and guarded. SHA-256 names it; XXH3-128, many times faster, checks every read."""

from __future__ import annotations

import mmap
import os
from collections import namedtuple
from collections.abc import Iterable

import xxhash

BLOBS = "cas"
SUFFIX = ".buildtc"  # Marks a file in the cache as ours. Bazel's disk cache has the same folders and digests.


class Blob(namedtuple("Blob", ("digest", "size", "checksum"))):
    """The identity of some bytes. Both hashes are in hexadecimal."""

    __slots__ = ()
    digest: str
    size: int
    checksum: str

    @staticmethod
    def of(content: bytes | memoryview) -> Blob:
        return Blob.of_chunks([content])

    @staticmethod
    def of_chunks(chunks: Iterable[bytes | memoryview]) -> Blob:
        import hashlib

        slow, fast, size = hashlib.sha256(), xxhash.xxh3_128(), 0
        for chunk in chunks:
            slow.update(chunk)
            fast.update(chunk)
            size += len(chunk)
        return Blob(slow.hexdigest(), size, fast.hexdigest())

    def describes(self, content: bytes | memoryview) -> bool:
        return len(content) == self.size and checksum(content) == self.checksum


def sha256(content: bytes | memoryview) -> str:
    import hashlib  # Loads OpenSSL, which a program that only loads a folder need not wait for.

    return hashlib.sha256(content).hexdigest()


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def cache_path(cache: str, kind: str, key: str) -> str:
    return f"{cache}/{kind}/{key[:2]}/{key}{SUFFIX}"


def blob_path(cache: str, digest: str) -> str:
    return cache_path(cache, BLOBS, digest)


def touch(path: str) -> None:
    """Marks a file in the cache as just used, if it can."""
    try:
        os.utime(path)
    except OSError:
        return


def map_file(path: str) -> memoryview:
    """The file's bytes, read-only. They stay valid when the file is deleted, or replaced by a rename."""
    with open(path, "rb", buffering=0) as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ))
