"""Finds what keeps the cache from being written, and clears it away if it has a name that only buildtc gives."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator

from buildtc.artifacts.blobs import SUFFIX
from buildtc.cache import leases, ledger

SHARD = re.compile("[0-9a-f]{2}")
ENTRY = re.compile(f"([0-9a-f]{{32,64}}){re.escape(SUFFIX)}")
_BOOKS = (ledger.NAME, leases.NAME)
_FULL_ACCESS = os.R_OK | os.W_OK | os.X_OK


def find(folder: str, kinds: Iterable[str], thorough: bool = False) -> Iterator[str]:
    """Each may be cleared before the next is asked for. `thorough` also looks for folders in place of entries."""
    for book in (f"{folder}/{name}" for name in _BOOKS):
        if os.path.isfile(book) and not os.access(book, os.R_OK | os.W_OK):
            yield book
    for kind in (f"{folder}/{name}" for name in kinds):
        if os.path.lexists(kind) and not _is_usable(kind):
            yield kind
        for shard in _named(kind, SHARD):
            if not _is_usable(shard):
                yield shard
            yield from filter(os.path.isdir, _named(shard, ENTRY) if thorough else ())


def clear(path: str) -> bool:
    """Whether it is out of the way now."""
    name = os.path.basename(path)
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode) and ENTRY.fullmatch(name):
            import shutil

            shutil.rmtree(path)
        elif stat.S_ISDIR(mode):
            os.chmod(path, stat.S_IMODE(mode) | stat.S_IRWXU)
        elif SHARD.fullmatch(name) or ENTRY.fullmatch(name) or name in _BOOKS:
            os.unlink(path)
    except OSError:
        pass
    return not os.path.lexists(path) or (_is_usable(path) and not ENTRY.fullmatch(name))


def _is_usable(folder: str) -> bool:
    return os.access(f"{folder}/", _FULL_ACCESS)


def _named(folder: str, pattern: re.Pattern[str]) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in sorted(os.listdir(folder)) if pattern.fullmatch(name)]
    except OSError:
        return []
