"""Compiles LLVM IR to an object file or to PTX. A fatal error in LLVM ends the process, so only workers call this."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm

from buildtc.errors import BuildtcError

_NVPTX = "nvptx64-nvidia-cuda"
_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}


def compile_object(source: str, triple: str, features: Sequence[str] = ()) -> bytes:
    """The code uses the architecture's baseline and the listed features, and no others."""
    machine = _cpu_machine(triple, features)
    with _module(source, machine) as module:
        return bytes(machine.emit_object(module))


def compile_assembly(source: str, triple: str, features: Sequence[str] = ()) -> str:
    """The text of what `compile_object` makes."""
    machine = _cpu_machine(triple, features)
    with _module(source, machine) as module:
        return str(machine.emit_assembly(module))


def _cpu_machine(triple: str, features: Sequence[str]) -> llvm.TargetMachine:
    return _machine(triple, _BASELINES[triple.partition("-")[0]], tuple(features))


def compile_ptx(source: str, sm: str, version: str) -> str:
    machine = _machine(_NVPTX, sm, (f"ptx{version.replace('.', '')}",))
    with _module(source, machine) as module:
        ptx = str(machine.emit_assembly(module))
    # LLVM ignores a version or a chip that it does not know.
    if re.findall(r"^\.(?:version|target) (.*)$", ptx, re.MULTILINE) != [version, sm]:
        raise BuildtcError(f"this llvmlite cannot write PTX {version} for {sm}. Choose another pair.")
    return ptx


@contextmanager
def _module(source: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        yield module


@cache
def _start() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The schedules order instructions to fit the registers, and reordering them only causes spills.
    llvm.set_option("buildtc", "-enable-misched=false")


@cache
def _machine(triple: str, cpu: str, features: tuple[str, ...]) -> llvm.TargetMachine:
    _start()
    enabled = ",".join(f"+{feature}" for feature in features)
    return llvm.Target.from_triple(triple).create_target_machine(cpu, enabled, opt=2, reloc="pic", codemodel="small")
