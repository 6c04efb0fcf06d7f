"""Tells clean-up when the oldest running build began, so that it spares all that has been used since.

A lease is a lock on the one byte of an empty file whose offset is that time. It belongs to the open file, so closing
another descriptor does not end it, and the death of its processes does.
Where locks do not work a build can lose a blob, and then it redoes the action.
"""

from __future__ import annotations

import fcntl
import os

NAME = "leases.buildtc"
_FLOCK = "hhqqi4x"  # Type, whence, start, length and process.


def take(folder: str, since_ns: int, mode: int) -> int | None:
    """A descriptor, for `release`."""
    descriptor = None
    try:
        descriptor = os.open(f"{folder}/{NAME}", os.O_RDONLY | os.O_CREAT, mode)
        _lock(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, since_ns, 1)
    except OSError:
        pass
    return descriptor


def release(descriptor: int) -> None:
    """Closing is not enough, since a worker that was forked meanwhile has the file open too."""
    try:
        _lock(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
    except OSError:
        pass
    finally:
        os.close(descriptor)


def oldest(folder: str, before_ns: int) -> int:
    """The start of the oldest lease, or `before_ns` if that is earlier."""
    try:
        with open(f"{folder}/{NAME}", "rb") as file:
            while before_ns > 0:
                kind, _, start, _, _ = _lock(file.fileno(), fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 0, before_ns)
                if kind == fcntl.F_UNLCK:
                    break
                before_ns = start
    except OSError:
        pass
    return before_ns


def _lock(descriptor: int, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
    import struct

    question = struct.pack(_FLOCK, kind, os.SEEK_SET, start, length, 0)
    return struct.unpack(_FLOCK, fcntl.fcntl(descriptor, command, question))
