"""Assembles PTX with NVIDIA's ptxas, from the wheels of the `cubin` extra. Their versions are in the key."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from buildtc.artifacts.ptx import capability, parse_version
from buildtc.cache.scratch import Scratch
from buildtc.errors import BuildtcError

# CUDA 12's assembler comes first, since more drivers load what it writes. CUDA 13's starts at sm_75.
_CUDA_12, _CUDA_13 = "nvidia/cuda_nvcc/bin/ptxas", "nvidia/cu13/bin/ptxas"
_LAST_PTX_OF_CUDA_12, _FIRST_SM_OF_CUDA_13 = (8, 8), (7, 5)


def assemble(ptx: bytes | memoryview, sm: str, version: str) -> tuple[bytes, str]:
    """The cubin, and what ptxas says of each kernel's registers and spills."""
    able = [_CUDA_12] * (parse_version(version) <= _LAST_PTX_OF_CUDA_12)
    able += [_CUDA_13] * (capability(sm) >= _FIRST_SM_OF_CUDA_13)
    if not able:
        raise BuildtcError(f"no ptxas assembles PTX {version} for {sm}. Use a lower ptx, or cubin = False.")
    paths = (Path(folder, tool).absolute() for tool in able for folder in sys.path)
    ptxas = next((path for path in paths if path.is_file()), None)
    if ptxas is None:
        raise BuildtcError(f"a cubin for {sm} needs ptxas. Install buildtc's `cubin` extra, or use cubin = False.")
    with Scratch("ptxas") as scratch:
        Path(scratch, "kernels.ptx").write_bytes(ptx)
        command = [str(ptxas), "--verbose", f"--gpu-name={sm}", "--output-file=kernels.cubin", "kernels.ptx"]
        result = subprocess.run(command, cwd=scratch, env={}, capture_output=True, text=True)
        if result.returncode:
            raise BuildtcError(f"ptxas failed for {sm}:\n{result.stderr.strip()[-2000:]}")
        return Path(scratch, "kernels.cubin").read_bytes(), result.stderr
