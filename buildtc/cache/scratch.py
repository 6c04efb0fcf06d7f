"""Temporary folders that stay locked while they are in use, so that those of killed processes can be swept away."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import tempfile
from contextlib import suppress

_NAME = re.compile(r"buildtc-[a-z]+-\w+\.scratch")
_FOLDER_ONLY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Scratch:
    """`purpose` is one lower-case word."""

    def __init__(self, purpose: str) -> None:
        while True:  # A sweep may take the folder before it is locked.
            self.folder = tempfile.mkdtemp(".scratch", f"buildtc-{purpose}-")
            with suppress(FileNotFoundError):
                self._lock = os.open(self.folder, _FOLDER_ONLY)
                with suppress(OSError):  # Where locks do not work, neither does a sweep.
                    fcntl.flock(self._lock, fcntl.LOCK_SH)
                if os.path.isdir(self.folder):
                    return
                os.close(self._lock)

    def __enter__(self) -> str:
        return self.folder

    def __exit__(self, *_: object) -> None:
        _remove(self.folder)
        os.close(self._lock)


def sweep() -> None:
    """Removes this user's scratch folders that no process holds."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(above := tempfile.gettempdir())):
            with suppress(OSError):
                lock = os.open(f"{above}/{name}", _FOLDER_ONLY)
                try:
                    if os.fstat(lock).st_uid == os.geteuid():
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        _remove(f"{above}/{name}")
                finally:
                    os.close(lock)


def _remove(folder: str) -> None:
    for above, names, _ in os.walk(folder):  # A command may have left folders that cannot be written.
        for path in (f"{above}/{name}" for name in names):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
