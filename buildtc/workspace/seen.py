"""All that one build learned from outside itself. Watch mode follows it, and a receipt vouches for it.

A signature is a file's ctime, mtime, size and inode. It stands for the content only once the file has settled: one
changed again within a tick of the file system's clock, or still in one long write, would look the same.
"""

from __future__ import annotations

import os
import stat
import time
from operator import attrgetter

FILE, FOLDER = "file", "folder"
Signature = tuple[int, int, int, int]
signature_of: attrgetter[Signature] = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino")

_SETTLE_NS = 2_000_000_000  # The coarsest clock that a file system has.
_TICK_NS = 20_000_000  # Two ticks of the slowest kernel.


def has_settled(signature: Signature, now_ns: int, by_rename: bool = False) -> bool:
    """A folder, or a file that is only ever put in place whole, needs just a tick if its clock is a fine one."""
    return now_ns - signature[0] > (_TICK_NS if by_rename and signature[0] % 1_000_000 else _SETTLE_NS)


class Seen:
    def __init__(self) -> None:
        self.answers: dict[tuple[object, ...], str] = {}  # To the questions in rules/tree.py, as first given.
        self.sources: dict[str, Signature] = {}  # While these stay the same, so do the answers.
        self.texts: dict[str, bytes] = {}  # BUILD files and those that they load, as read.
        self.outputs: dict[str, Signature] = {}
        self.variables: set[str] = set()
        self.settled = True  # Whether the signatures can be trusted, but for the content of the files in `young`.
        self.young: set[str] = set()
        self.complete = True  # Not if the build asked a driver or another interpreter.

    def status(self, path: str) -> os.stat_result | None:
        """None if nothing is there. The folder above then stands witness."""
        now = time.time_ns()
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            self.settled &= not os.path.islink(path)
            if (above := os.path.dirname(path)) not in self.sources and above != path:
                self.status(above)
            return None
        signature = self.sources.setdefault(path, signature_of(status))
        self.settled &= has_settled(signature, now, by_rename=True)
        if not has_settled(signature, now, stat.S_ISDIR(status.st_mode)):
            self.young.add(path)
        return status

    def kind(self, path: str) -> str | None:
        status = self.status(path)
        return {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER}.get(stat.S_IFMT(status.st_mode)) if status else None

    def output(self, path: str) -> None:
        """Call it before checking what is there."""
        now = time.time_ns()
        try:
            self.outputs[path] = signature_of(os.stat(path))
            self.settled &= has_settled(self.outputs[path], now, by_rename=True)
        except OSError:
            self.settled = False


def signatures(paths: list[str] | list[bytes]) -> list[Signature] | None:
    """None if one of them has gone."""
    try:
        return list(map(signature_of, map(os.stat, paths)))
    except OSError:
        return None
