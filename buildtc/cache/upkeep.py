"""Counts, checks and trims the cache. Only files with the names that buildtc gives are ever touched.

A file's mtime is its last use. A blob is also as recent as any result that names it, and a result as any receipt.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator

from buildtc.artifacts.blobs import BLOBS
from buildtc.cache import leases, ledger, scratch
from buildtc.cache.atomic import TEMPORARY_PREFIX
from buildtc.cache.obstacles import ENTRY, SHARD
from buildtc.cache.store import RECEIPTS, RESULTS, Store, read_record

UNFINISHED = "unfinished"
_NAME = re.compile(f"{ENTRY.pattern}|{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{16}}")
_CLOCK_LAG_NS = 20_000_000  # File times come from a clock that ticks more slowly than ours.
_FAR_FUTURE_NS = 3600 * 10**9
_LOW_WATER = 0.9  # Of the cap. Trimming to the cap itself would make every later build scan.


class Entry:
    def __init__(self, kind: str, key: str, path: str, status: os.stat_result) -> None:
        self.kind, self.key, self.path = kind, key, path
        self.size, self.used = ledger.disk_bytes(status.st_size), status.st_mtime_ns


def entries(folder: str) -> Iterator[Entry]:
    for kind in _listing(folder):
        shards = _listing(kind.path) if kind.is_dir(follow_symlinks=False) else []
        for shard in (s for s in shards if SHARD.fullmatch(s.name) and s.is_dir(follow_symlinks=False)):
            for file in _listing(shard.path):
                found = _NAME.fullmatch(file.name)
                if found and file.name.startswith((shard.name, ".")) and file.is_file(follow_symlinks=False):
                    try:
                        yield Entry(kind.name if found[1] else UNFINISHED, found[1], file.path, file.stat())
                    except FileNotFoundError:
                        continue


def is_damaged(entry: Entry) -> bool:
    """Reads all of it. One that another process has just removed is not damaged."""
    if entry.kind == UNFINISHED:
        return False
    if entry.kind != BLOBS:
        return read_record(entry.path, entry.key) is None and os.path.exists(entry.path)
    try:
        with open(entry.path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest() != entry.key
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def remove(entry: Entry) -> None:
    try:
        os.unlink(entry.path)
    except FileNotFoundError:
        return


def trim(store: Store, cap: int, spare_since_ns: int | None = None) -> tuple[int, int]:
    """Removes what killed builds left, and then the least recently used entries until the rest fit the cap.

    Whatever was used since `spare_since_ns`, or since a running build began, stays. Returns the bytes freed and kept.
    """
    scratch.sweep()
    with open(os.open(f"{store.folder}/{ledger.NAME}", os.O_RDWR | os.O_CREAT, store.file_mode), "r+b", 0) as book:
        fcntl.flock(book, fcntl.LOCK_EX)
        book.truncate(0)
        book.truncate(ledger.HEADER_BYTES)  # What is written during the scan is added after it.
        now = time.time_ns()
        found = list(entries(store.folder))
        before = size = sum(entry.size for entry in found)
        goal = int(cap * _LOW_WATER) if size > cap else cap
        for entry in found:
            if entry.used > time.time_ns() + _FAR_FUTURE_NS:
                entry.used = 0  # A clock that was once wrong must not keep it for ever.
        if size > goal:
            _pass_on_use(found)
        spared = leases.oldest(store.folder, spare_since_ns or now) - _CLOCK_LAG_NS
        for entry in sorted(found, key=lambda e: (e.kind != UNFINISHED, e.used, e.kind == BLOBS)):
            if entry.used < spared and (size > goal or entry.kind == UNFINISHED):
                remove(entry)
                size -= entry.size
        book.write(ledger.header(cap, size))
    return before - size, size


def _pass_on_use(found: list[Entry]) -> None:
    by_key = {(entry.kind, entry.key): entry for entry in found}
    for kind, named_kind in ((RECEIPTS, RESULTS), (RESULTS, BLOBS)):
        for entry in found:
            if entry.kind == kind and (record := read_record(entry.path, entry.key)):
                keys = record["results"].split() if kind == RECEIPTS else [b[0] for b in record["outputs"].values()]
                for named in filter(None, (by_key.get((named_kind, key)) for key in keys)):
                    named.used = max(named.used, entry.used)


def _listing(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
