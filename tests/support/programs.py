"""Compiles C programs against artifacts with zig, and runs them here or under qemu."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ARM = 'cpu_target(name = "arm", triple = "aarch64-linux-gnu", cpu = "cortex-a76")'
STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
_ARM_ROOT = "/usr/aarch64-linux-gnu"


def compile_program(source, program, folders, *flags):
    """Links with the library of each target's folder."""
    command = [sys.executable, "-m", "ziglang", "cc", "-O1", "-fno-sanitize=all", *flags, source, "-o", program]
    for folder in folders:
        (library,) = folder.glob("lib*.so")
        command += [f"-I{folder}", f"-L{folder}", f"-l{library.stem[3:]}", f"-Wl,-rpath,{folder}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return program


def arm_emulator(tool):
    if not os.path.isdir(f"{_ARM_ROOT}/lib"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("libc6-arm64-cross is not installed")
    return [tool("qemu-aarch64"), "-L", _ARM_ROOT, "-cpu", "cortex-a53"]


class Driver:
    """driver.c, for one target of //:net."""

    def __init__(self, project, target, launcher=()):
        self._folder, self._launcher = project.out(f"net/{target}"), launcher
        triple = "aarch64-linux-gnu" if target == "arm" else "x86_64-linux-gnu"
        source = Path(__file__).with_name("driver.c")
        self._program = compile_program(source, project.root / "driver", [self._folder], "-target", triple)
        self._metadata = json.loads((self._folder / "metadata.json").read_bytes())

    def start(self, feeds, dims=(), threads=2, runs=1):
        command = [*self._launcher, self._program, threads, runs, self._folder / "weights.bin", *dims]
        inputs = b"".join(feeds[info["name"]].tobytes() for info in self._metadata["inputs"])
        return subprocess.run(list(map(str, command)), input=inputs, capture_output=True, timeout=100)

    def run(self, feeds, dims=(), **options):
        result = self.start(feeds, dims, **options)
        assert result.returncode == 0, result.stderr
        stream, infos = io.BytesIO(result.stdout), self._metadata["outputs"]

        def take(dtype, shape):
            return np.frombuffer(stream.read(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)

        shapes = [take("int64", take("int64", [1])) for _ in infos]
        return {info["name"]: take(info["dtype"], shape) for info, shape in zip(infos, shapes, strict=True)}
