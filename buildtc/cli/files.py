"""Writes a file that the user named."""

from __future__ import annotations

import os
from pathlib import Path

from buildtc.cache.atomic import write_atomically


def write_file(path: str, content: bytes) -> None:
    """A plain file is replaced whole or not at all. A pipe or a device is written to."""
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(content)
        return
    real = os.path.realpath(path)
    os.makedirs(os.path.dirname(real), exist_ok=True)
    write_atomically(real, [content])
