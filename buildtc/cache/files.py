"""The identity of files outside the cache's control, without hashing them on every build.

A remembered digest is trusted by size, mtime, ctime and inode, and only if the file had settled when it was
hashed. A file changed again within one tick of the file system's clock would otherwise look the same.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator

import xxhash

from buildtc.artifacts.blobs import Blob, checksum
from buildtc.cache.atomic import write_atomically
from buildtc.cache.store import BadRead, Store

_SETTLE_NS = 2_000_000_000  # The coarsest clock that a file system has.
_CHUNK_BYTES = 1 << 18  # Stays in L2 between being read and being hashed.


def identify(store: Store, path: str, likely: Blob | None = None) -> Blob:
    """A `likely` identity saves the slow hash, if the fast one confirms it."""
    now, before = time.time_ns(), _signature(path)
    key = checksum(os.fsencode(path))
    record = store.recall("files", key)
    if record and record["signature"] == before:
        likely = Blob(*record["blob"])
        if record["settled"]:
            return likely
    blob = likely if likely and likely.checksum == _checksum(path) else _hash(path)
    if _signature(path) != before:
        raise BadRead(f"{path} changed while it was being read")
    update = {"signature": before, "blob": list(blob), "settled": now - before[0] > _SETTLE_NS}
    if update != record:
        try:  # noqa: SIM105 - contextlib is not worth its import here
            store.remember("files", key, update)
        except OSError:
            pass  # The record only saves time.
    return blob


def is_intact(store: Store, path: str, blob: Blob) -> bool:
    try:
        return identify(store, path, blob) == blob
    except (OSError, BadRead):
        return False


def take_in(store: Store, path: str, blob: Blob) -> None:
    """Copy a file into the cache, so that what is compiled is exactly what was hashed."""

    def checked() -> Iterator[memoryview]:
        fast = xxhash.xxh3_128()
        for chunk in _chunks(path) if os.path.isfile(path) else ():
            fast.update(chunk)
            yield chunk
        if fast.hexdigest() != blob.checksum:
            raise BadRead(f"{path} changed during the build")

    if not store.holds(blob):
        write_atomically(store.path(blob), checked())


def _signature(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


def _chunks(path: str) -> Iterator[memoryview]:
    """Read, not mapped: a mapped file that its owner truncates ends the process."""
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            yield buffer[:count]


def _checksum(path: str) -> str:
    fast = xxhash.xxh3_128()
    for chunk in _chunks(path):
        fast.update(chunk)
    return fast.hexdigest()


def _hash(path: str) -> Blob:
    slow, fast, size = hashlib.sha256(), xxhash.xxh3_128(), 0
    for chunk in _chunks(path):
        slow.update(chunk)
        fast.update(chunk)
        size += len(chunk)
    return Blob(slow.hexdigest(), size, fast.hexdigest())
