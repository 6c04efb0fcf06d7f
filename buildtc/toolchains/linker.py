"""Joins compiled kernels: PTX into one module, and objects into a library with the ziglang package's LLD."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import ziglang

from buildtc.cache.scratch import Scratch
from buildtc.errors import BuildtcError


def link_ptx(modules: Sequence[bytes | memoryview]) -> bytes:
    """The modules have the same header, which ends with the address size, and no names in common."""
    parts = [bytes(module).partition(b".address_size 64\n") for module in modules]
    return b"".join([*parts[0][:2], *(body for _, _, body in parts)])


def link_library(objects: Iterable[bytes | memoryview], name: str = "library.so") -> bytes:
    """The bytes depend on the arguments alone. Every symbol must be defined, by an object or a library among them."""
    with Scratch("link") as scratch:
        folder = Path(scratch)
        names = []
        for number, content in enumerate(objects):
            names.append(f"{number}.o")
            (folder / names[-1]).write_bytes(content)
        (folder / "objects").write_text("\n".join(names))
        zig = Path(ziglang.__file__).with_name("zig")
        flags = ["-shared", "-Bsymbolic", "--threads=1", "-z", "now", "-z", "noexecstack", "-z", "defs"]
        command = [str(zig), "ld.lld", *flags, "-soname", name, "-o", "library.so", "@objects"]
        result = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
        if result.returncode:
            raise BuildtcError(f"the linker failed with status {result.returncode}:\n{result.stderr.strip()}")
        return (folder / "library.so").read_bytes()
