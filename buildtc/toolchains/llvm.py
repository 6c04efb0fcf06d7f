"""Compiles LLVM IR to an object file. A fatal error in LLVM ends the process, so only workers call this."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm


def compile_object(source: str, triple: str, features: Sequence[str] = ()) -> bytes:
    """The code uses the architecture's baseline and the listed features, and no others."""
    machine = _machine(triple, tuple(features))
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


@cache
def _machine(triple: str, features: tuple[str, ...]) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # The schedules order instructions to fit the registers, and reordering them only causes spills.
    llvm.set_option("buildtc", "-enable-misched=false")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu="x86-64",
        features=",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )
