"""Writes a file so that readers see the old one or the new one, and never a part."""

from __future__ import annotations

import os
from collections.abc import Iterable

TEMPORARY_PREFIX = ".buildtc-tmp-"


def write_atomically(path: str, chunks: Iterable[bytes | memoryview], mode: int = 0o666, temporary: str = "") -> None:
    """There is no fsync: whatever is written this way is checked against a checksum before it is trusted."""
    temporary = temporary or f"{os.path.dirname(path)}/{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(chunks)
        os.replace(temporary, path)
    except BaseException as error:
        if os.path.lexists(temporary):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename in (None, temporary):
            error.filename = path
        raise
