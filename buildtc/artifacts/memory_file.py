"""A file that lives in memory alone, on any Python for Linux."""

from __future__ import annotations

import os

_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_MFD_CLOEXEC, _LONGEST_NAME = 1, 249


def memory_file(name: str) -> int:
    """Its descriptor. A Python that was built against an old C library, as conda's is, has no `os.memfd_create`."""
    name = name[:_LONGEST_NAME]
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes

    number, flags = ctypes.c_long(_SYS_MEMFD_CREATE[os.uname().machine]), ctypes.c_long(_MFD_CLOEXEC)
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(number, name.encode(), flags)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
