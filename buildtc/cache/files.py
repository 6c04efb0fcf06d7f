"""The identity of files outside the cache's control, without hashing them on every build.

A remembered digest is trusted by the file's signature, and only if the file had settled when it was hashed.
One that is open for writing has not: writes through a mapping can leave the signature as it was.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator

import xxhash

from buildtc.artifacts.blobs import Blob, checksum
from buildtc.cache.store import BadRead, Store
from buildtc.workspace.seen import Signature, has_settled, signature_of

_CHUNK_BYTES = 1 << 18  # Stays in L2 between being read and being hashed.
_SIGURG = 23  # Ignored by default, unlike the SIGIO that a broken lease would send.


def identify(store: Store, path: str, likely: Blob | None = None, afresh: bool = False) -> Blob:
    """A `likely` identity saves the slow hash, if the fast one confirms it. `afresh` always reads the file."""
    now, before = time.time_ns(), _signature(path)
    key = checksum(os.fsencode(path))
    record = store.recall("files", key)
    if record and tuple(record["signature"]) == before:
        likely = Blob(*record["blob"])
        if record["settled"] and not afresh:
            return likely
    settled = has_settled(before, now) and not is_being_written(path)
    blob = likely if likely and likely.checksum == _checksum(path) else Blob.of_chunks(_chunks(path))
    if _signature(path) != before:
        raise BadRead(f"{path} changed while it was being read")
    update = {"signature": list(before), "blob": list(blob), "settled": settled}
    if update != record:
        store.note("files", key, update)
    return blob


def is_settled(store: Store, path: str, blob: Blob) -> bool:
    """Whether the file had settled when it was last identified, as this blob."""
    record = store.recall("files", checksum(os.fsencode(path)))
    return bool(record and record["settled"] and Blob(*record["blob"]) == blob)


def is_being_written(path: str) -> bool:
    """Linux refuses its owner a read lease on a file that any process has open, or mapped, for writing."""
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, _SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def is_intact(store: Store, path: str, blob: Blob) -> bool:
    try:
        if blob.size < _CHUNK_BYTES:  # Quicker to read than its record is to keep.
            return os.path.getsize(path) == blob.size and _checksum(path) == blob.checksum
        return identify(store, path, blob) == blob
    except (OSError, BadRead):
        return False


def read(path: str, blob: Blob) -> memoryview:
    """A file's bytes in memory, so that what is compiled is exactly what was hashed."""
    try:
        with open(path, "rb", buffering=0) as file:
            if blob.describes(content := file.read()):
                return memoryview(content)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        pass
    raise BadRead(f"{path} changed during the build")


def take_in(store: Store, path: str, blob: Blob) -> None:
    """As `read`, but into the cache."""

    def checked() -> Iterator[memoryview]:
        fast = xxhash.xxh3_128()
        for chunk in _chunks(path) if os.path.isfile(path) else ():
            fast.update(chunk)
            yield chunk
        if fast.hexdigest() != blob.checksum:
            raise BadRead(f"{path} changed during the build")

    store.put_known(blob, checked())


def _signature(path: str) -> Signature:
    return signature_of(os.stat(path))


def _chunks(path: str) -> Iterator[memoryview]:
    """Read, not mapped: a mapped file that its owner truncates ends the process."""
    with open(path, "rb", buffering=0) as file:
        buffer = memoryview(bytearray(min(_CHUNK_BYTES, os.fstat(file.fileno()).st_size + 4096)))
        while count := file.readinto(buffer):
            yield buffer[:count]


def _checksum(path: str) -> str:
    fast = xxhash.xxh3_128()
    for chunk in _chunks(path):
        fast.update(chunk)
    return fast.hexdigest()
