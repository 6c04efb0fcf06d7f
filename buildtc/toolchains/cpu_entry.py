"""The exported functions of one model's CPU library, as LLVM IR. The model is a table, so this compiles fast."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from buildtc.artifacts.cpu_abi import STATUS_NULL_ARGUMENT
from buildtc.toolchains.cpu_runtime import PLACE_TYPE, STEP_TYPE


def source(mod_name: str, program: Mapping[str, Any]) -> str:
    """`program` has the number of pointer `arguments`, and `steps`. Each step is a kernel's name, its operands
    as (argument, byte offset), and the most parts that are worth sharing out."""
    steps: list[str] = []
    places: list[str] = []
    for kernel, operands, parts in program["steps"]:
        steps.append(f"{STEP_TYPE} {{ptr @{kernel}, i64 {len(places)}, i64 {len(operands)}, i64 {parts}}}")
        places += [f"{PLACE_TYPE} {{i64 {argument}, i64 {offset}}}" for argument, offset in operands]
    kernels = dict.fromkeys(kernel for kernel, _, _ in program["steps"])
    arguments = range(program["arguments"])
    lines = [
        *(f"declare hidden void @{kernel}(ptr, i64, i64, ptr)" for kernel in kernels),
        f"@model.steps = private constant [{len(steps)} x {STEP_TYPE}] [{', '.join(steps)}]",
        f"@model.places = private constant [{len(places)} x {PLACE_TYPE}] [{', '.join(places)}]",
        "declare hidden i32 @runtime.run(ptr, i64, ptr, ptr, ptr, ptr)",
        f"define i32 @{mod_name}_run_model({''.join(f'ptr %a{n}, ' for n in arguments)}ptr %context) nounwind {{",
        f"%arguments = alloca ptr, i64 {len(arguments)}",
        f"%operands = alloca ptr, i64 {max((len(operands) for _, operands, _ in program['steps']), default=1)}",
        "%bad0 = icmp eq ptr %context, null",
    ]
    for n in arguments:
        lines += [
            f"%slot{n} = getelementptr ptr, ptr %arguments, i64 {n}",
            f"store ptr %a{n}, ptr %slot{n}",
            f"%null{n} = icmp eq ptr %a{n}, null",
            f"%bad{n + 1} = or i1 %bad{n}, %null{n}",
        ]
    tables = f"ptr @model.steps, i64 {len(steps)}, ptr @model.places"
    lines += [
        f"br i1 %bad{len(arguments)}, label %refuse, label %run",
        "refuse:",
        f"ret i32 {STATUS_NULL_ARGUMENT}",
        "run:",
        f"%status = call i32 @runtime.run({tables}, ptr %arguments, ptr %operands, ptr %context)",
        "ret i32 %status",
        "}",
        *_export(mod_name, "create_pool", "ptr", "i32 %threads"),
        *_export(mod_name, "destroy_pool", "void", "ptr %pool"),
        *_export(mod_name, "cpu_features", "i64", ""),
    ]
    return "\n".join(lines)


def _export(mod_name: str, function: str, result: str, parameter: str) -> list[str]:
    """Gives a function of the shared runtime a name of this model's."""
    call = f"tail call {result} @runtime.{function}({parameter})"
    return [
        f"declare hidden {result} @runtime.{function}({parameter})",
        f"define {result} @{mod_name}_{function}({parameter}) nounwind {{",
        *([call, "ret void"] if result == "void" else [f"%result = {call}", f"ret {result} %result"]),
        "}",
    ]
