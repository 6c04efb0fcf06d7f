"""A running total of the cache's size, so that a build can tell without a scan whether to clean up.

The file is a header, which the last clean-up wrote, and then one number for each file written since. Each is added
before its file, so a killed build cannot hide any. A ledger that is missing, damaged or old asks for a scan.
"""

from __future__ import annotations

import os
import sys
import time

NAME = "ledger.buildtc"
_WORD = 8
HEADER_BYTES = 4 * _WORD
_MAGIC = 0x6275696C647463
_BLOCK_BYTES = 4096
_MAX_ENTRIES = 50_000
_MAX_SECONDS = 24 * 3600


def disk_bytes(size: int) -> int:
    """What a file takes up, in whole blocks."""
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def add(folder: str, size: int, mode: int) -> None:
    try:
        with open(os.open(f"{folder}/{NAME}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode), "wb", 0) as file:
            file.write(disk_bytes(size).to_bytes(_WORD, sys.byteorder))
    except OSError:
        pass  # The next scan counts it.


def header(cap: int, size: int) -> bytes:
    now = int(time.time())
    return b"".join(word.to_bytes(_WORD, sys.byteorder) for word in (now, cap, size, now ^ cap ^ size ^ _MAGIC))


def asks_for_scan(folder: str, cap: int) -> bool:
    """Not if the cache is as small as the last clean-up could make it, as when one model exceeds the cap."""
    try:
        with open(f"{folder}/{NAME}", "rb", buffering=0) as file:
            words = memoryview(file.read(_MAX_ENTRIES * _WORD)).cast("Q")
        scanned, old_cap, size, check = words[:4]
    except (OSError, TypeError, ValueError):
        return True
    if check != scanned ^ old_cap ^ size ^ _MAGIC or len(words) == _MAX_ENTRIES:
        return True
    added = sum(words[4:])
    return abs(time.time() - scanned) > _MAX_SECONDS or (size + added > cap and (added > 0 or cap != old_cap))
