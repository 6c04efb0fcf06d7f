"""Tells clean-up when the oldest running build began, so that it spares all that has been used since.

A lease is a lock on the one byte of an empty file whose offset is that time. It ends with its process, however
that ends. Where locks do not work a build can lose a blob, and then it redoes the action.
"""

from __future__ import annotations

import fcntl
import os

_NAME = "leases.buildtc"
_FLOCK = "hhqqi4x"  # Type, whence, start, length and process.


def take(folder: str, since_ns: int, mode: int) -> int | None:
    """A descriptor. Closing it ends the lease."""
    descriptor = None
    try:
        descriptor = os.open(f"{folder}/{_NAME}", os.O_RDONLY | os.O_CREAT, mode)
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, since_ns)
    except OSError:
        pass
    return descriptor


def oldest(folder: str, before_ns: int) -> int:
    """The start of the oldest lease of any other process, or `before_ns` if that is earlier."""
    import struct

    try:
        with open(f"{folder}/{_NAME}", "rb") as file:
            while before_ns > 0:
                question = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, before_ns, 0)
                kind, _, start, _, _ = struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, question))
                if kind == fcntl.F_UNLCK:
                    break
                before_ns = start
    except OSError:
        pass
    return before_ns
