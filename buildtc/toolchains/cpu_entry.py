"""The exported functions of one model's CPU library, as LLVM IR. The model is a table, so this compiles fast.

It is compiled for the architecture's baseline, and checks the CPU and the dimensions before any kernel runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from buildtc.artifacts import cpu_abi as abi
from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import from_plain
from buildtc.toolchains.cpu_runtime import PLACE_TYPE, STEP_TYPE
from buildtc.toolchains.indices import Indices

Program = Mapping[str, Any]  # What `documents.program` writes.

_PARTS_WORTH_WAKING = 100  # Each is about a microsecond, and a sleeping thread takes tens of those to join in.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # DLPack's, by the first letter of the type.
_TENSOR_TYPE = "{ptr, ptr, i64, {i8, i8, i16}}"
_CONSTANT_TYPE = "{ptr, i64, i64, ptr}"
_DIMENSION_TYPE = "{ptr, i64}"
_METADATA_TYPE = "{i64, ptr, i64, ptr, i64, ptr, i64, ptr, i64, ptr}"


class _Module:
    """Constants, and functions that have a `%context` and return a status."""

    def __init__(self, mod_name: str) -> None:
        self.mod_name = mod_name
        self.head: list[str] = []
        self.lines: list[str] = []
        self._numbers = count()

    def constant(self, value: str, alignment: int = 8) -> str:
        name = f"@model.{next(self._numbers)}"
        self.head.append(f"{name} = private constant {value}, align {alignment}")
        return f"ptr {name}"

    def table(self, element: str, rows: Sequence[str]) -> str:
        return self.constant(f"[{len(rows)} x {element}] [{', '.join(f'{element} {row}' for row in rows)}]")

    def text(self, text: str) -> str:
        content = text.encode(errors="backslashreplace") + b"\0"
        return self.constant(f'[{len(content)} x i8] c"\\' + content.hex("\\") + '"', 1)

    def emit(self, instruction: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def field(self, offset: int) -> str:
        return f"ptr {self.emit(f'getelementptr i8, ptr %context, i64 {offset}')}"

    def begin(self, function: str, *parameters: str) -> None:
        """The last parameter is the context. For NULL, a zeroed one stands in."""
        self.lines += [
            f"define i32 @{self.mod_name}_{function}({', '.join([*parameters, 'ptr %given'])}) nounwind {{",
            f"%spare = alloca [{abi.CONTEXT_BYTES // 8} x i64]",
            f"store [{abi.CONTEXT_BYTES // 8} x i64] zeroinitializer, ptr %spare",
            "%absent = icmp eq ptr %given, null",
            "%context = select i1 %absent, ptr %spare, ptr %given",
        ]

    def finish(self, status: int, message: str = "", step: int | None = -1) -> None:
        self.lines.append(f"store i32 {status}, {self.field(abi.CONTEXT_ERROR)}")
        self.lines.append(f"store {self.text(message or abi.STATUSES[status][1])}, {self.field(abi.CONTEXT_MESSAGE)}")
        if step is not None:
            self.lines.append(f"store i32 {step}, {self.field(abi.CONTEXT_ERROR_STEP)}")
        self.lines.append(f"ret i32 {status}")

    def when(self, condition: str) -> str:
        """Starts a block that runs if the condition holds. Returns the label of what follows it."""
        label = f"if{next(self._numbers)}"
        self.lines += [f"br i1 {self.emit(condition)}, label %{label}, label %{label}.end", f"{label}:"]
        return f"{label}.end"

    def refuse(self, condition: str, status: int, message: str = "", step: int | None = -1) -> None:
        after = self.when(condition)
        self.finish(status, message, step)
        self.lines.append(f"{after}:")

    def operation(self, op: str, left: str, right: str) -> str:
        if op == "min":
            return self.emit(f"select i1 {self.emit(f'icmp slt i64 {left}, {right}')}, i64 {left}, i64 {right}")
        if op == "div":  # A guard may be reached before the one that rules out a divisor of 0.
            right = self.emit(f"select i1 {self.emit(f'icmp eq i64 {right}, 0')}, i64 1, i64 {right}")
        return self.emit(f"{'udiv' if op == 'div' else op} i64 {left}, {right}")


def source(mod_name: str, program: Program, features: Sequence[str]) -> str:
    module = _Module(mod_name)
    _run_steps(module, program, features)
    _run_model(module, program)
    for side in ("input", "output"):
        _shape(module, program, side)
    _descriptions(module, program)
    _forward(module, "create_pool", "ptr", "i32 %threads")
    _forward(module, "destroy_pool", "void", "ptr %pool")
    _forward(module, "cpu_features", "i64", "")
    return "\n".join([*module.head, *module.lines])


def _dimensions(module: _Module, program: Program) -> Indices:
    """Reads the run-time dimensions, and refuses any outside the bounds and the guards."""
    indices = Indices(module.operation)
    if program["dimensions"]:
        dims = module.emit(f"load ptr, {module.field(abi.CONTEXT_DIMS)}")
        message = "the model has run-time dimensions, and context->dims is NULL"
        module.refuse(f"icmp eq ptr {dims}, null", abi.STATUS_NULL_ARGUMENT, message)
    for number, dimension in enumerate(program["dimensions"]):
        place = module.emit(f"getelementptr i64, ptr {dims}, i64 {number}")
        value = indices.symbols[f"d{number}"] = module.emit(f"load i64, ptr {place}")
        outside = f"icmp uge i64 {module.emit(f'sub i64 {value}, 1')}, {dimension['bound']}"
        module.refuse(outside, abi.STATUS_BAD_DIMENSION, f"{dimension['name']} must be from 1 to {dimension['bound']}")
    for guard in program["guards"]:
        broken = f"icmp {'ne' if guard['equality'] else 'slt'} i64 {indices.value(from_plain(guard['value']))}, 0"
        module.refuse(broken, abi.STATUS_BAD_SHAPE, guard["message"])
    return indices


def _check_cpu(module: _Module, features: Sequence[str]) -> None:
    """The context remembers the answer, since CPUID costs tens of microseconds in a virtual machine."""
    needed = sum(1 << bit for bit, feature in enumerate(abi.X86_FEATURES) if feature[0] in features)

    def lacking(found: str) -> str:
        return f"icmp ne i64 {module.emit(f'and i64 {found}, {needed}')}, {needed}"

    remembered = module.field(abi.CONTEXT_CPU_FEATURES)
    after = module.when(lacking(module.emit(f"load i64, {remembered}")))
    found = module.emit("call i64 @runtime.cpu_features()")
    module.lines.append(f"store i64 {found}, {remembered}")
    message = f"{abi.STATUSES[abi.STATUS_UNFIT_CPU][1]}: it needs all of {', '.join(features)}"
    module.refuse(lacking(found), abi.STATUS_UNFIT_CPU, message)
    module.lines += [f"br label %{after}", f"{after}:"]


def _run_steps(module: _Module, program: Program, features: Sequence[str]) -> None:
    steps: list[str] = []
    places: list[str] = []
    for kernel, operands, parts in program["steps"]:
        steps.append(f"{{ptr @{kernel}, i64 {len(places)}, i64 {len(operands)}, i64 {parts}}}")
        places += [f"{{i64 {argument}, i64 {offset}}}" for argument, offset in operands]
    kernels = dict.fromkeys(kernel for kernel, _, _ in program["steps"])
    module.head += [f"declare hidden void @{kernel}(ptr, i64, i64, ptr, ptr, i64)" for kernel in kernels]
    module.head.append("declare hidden i32 @runtime.run(ptr, i64, i64, ptr, ptr, ptr, ptr, ptr, i1)")

    module.begin("run_steps", "ptr %arguments", "i64 %first", "i64 %count")
    row = module.emit(f"alloca ptr, i64 {max((len(operands) for _, operands, _ in program['steps']), default=1)}")
    _check_cpu(module, features)
    module.refuse("icmp eq ptr %arguments, null", abi.STATUS_NULL_ARGUMENT)
    for number, (name, size) in enumerate(program["arguments"]):
        if size:  # malloc(0) may give NULL.
            argument = module.emit(f"load ptr, ptr {module.emit(f'getelementptr ptr, ptr %arguments, i64 {number}')}")
            module.refuse(f"icmp eq ptr {argument}, null", abi.STATUS_NULL_ARGUMENT, f"{name} is NULL")
    module.refuse(f"icmp ugt i64 %first, {len(steps)}", abi.STATUS_BAD_NUMBER)
    module.refuse(f"icmp ugt i64 %count, {module.emit(f'sub i64 {len(steps)}, %first')}", abi.STATUS_BAD_NUMBER)
    _dimensions(module, program)
    tables = f"{module.table(STEP_TYPE, steps)}, i64 %first, i64 %count, {module.table(PLACE_TYPE, places)}"
    last = module.emit(f"getelementptr ptr, ptr %arguments, i64 {len(program['arguments']) - 1}")
    workspace = module.emit(f"load ptr, ptr {last}")
    shared = [parts for _, _, parts in program["steps"] if parts > 1]
    rest = f"ptr {row}, ptr %context, ptr {workspace}, i1 {int(0 < sum(shared) < _PARTS_WORTH_WAKING)}"
    status = module.emit(f"call i32 @runtime.run({tables}, ptr %arguments, {rest})")
    module.refuse(f"icmp ne i32 {status}, {abi.STATUS_OK}", abi.STATUS_BAD_INDEX, step=None)
    module.finish(abi.STATUS_OK)
    module.lines.append("}")


def _run_model(module: _Module, program: Program) -> None:
    numbers = range(len(program["arguments"]))
    module.begin("run_model", *(f"ptr %a{number}" for number in numbers))
    arguments = module.emit(f"alloca ptr, i64 {len(numbers)}")
    for number in numbers:
        slot = module.emit(f"getelementptr ptr, ptr {arguments}, i64 {number}")
        module.lines.append(f"store ptr %a{number}, ptr {slot}")
    every = f"ptr {arguments}, i64 0, i64 {len(program['steps'])}, ptr %context"
    module.lines += [f"ret i32 {module.emit(f'call i32 @{module.mod_name}_run_steps({every})')}", "}"]


def _shape(module: _Module, program: Program, side: str) -> None:
    module.begin(f"{side}_shape", "i64 %number", "ptr %shape")
    indices = _dimensions(module, program)
    for number, shape in enumerate(program[f"{side}_shapes"]):
        after = module.when(f"icmp eq i64 %number, {number}")
        if shape:
            module.refuse("icmp eq ptr %shape, null", abi.STATUS_NULL_ARGUMENT, "shape is NULL")
        with indices.block():
            for axis, extent in enumerate(shape):
                place = module.emit(f"getelementptr i64, ptr %shape, i64 {axis}")
                module.lines.append(f"store i64 {indices.value(from_plain(extent))}, ptr {place}")
        module.finish(abi.STATUS_OK)
        module.lines.append(f"{after}:")
    module.finish(abi.STATUS_BAD_NUMBER)
    module.lines.append("}")


def _descriptions(module: _Module, program: Program) -> None:
    metadata = program["metadata"]

    def tensor(info: Mapping[str, Any]) -> str:
        shape, dtype = info["shape"], info["dtype"]
        code = f"{{i8, i8, i16}} {{i8 {_TYPE_CODES[dtype[0]]}, i8 {8 * ITEM_BYTES[dtype]}, i16 1}}"
        return f"{{{module.text(info['name'])}, {module.table('i64', shape)}, i64 {len(shape)}, {code}}}"

    def constant(info: Mapping[str, Any]) -> str:
        return f"{{{module.text(info['name_hint'])}, i64 {info['byte_offset']}, i64 {info['data_len']}, ptr null}}"

    lists = [(_TENSOR_TYPE, list(map(tensor, metadata[key]))) for key in ("inputs", "outputs", "workspace_pools")]
    lists.append((_CONSTANT_TYPE, list(map(constant, metadata["constant_pools"]))))
    fields = ", ".join(f"{module.table(element, rows)}, i64 {len(rows)}" for element, rows in lists)
    record = f"{_METADATA_TYPE} {{i64 {metadata['version']}, {fields}, {module.text(module.mod_name)}}}"
    dimensions = [f"{{{module.text(entry['name'])}, i64 {entry['bound']}}}" for entry in program["dimensions"]]
    results = {
        "metadata": module.constant(record),
        "dimensions": module.table(_DIMENSION_TYPE, [*dimensions, "zeroinitializer"]),
    }
    module.lines += [f"define ptr @{module.mod_name}_{name}() nounwind {{ ret {r} }}" for name, r in results.items()]


def _forward(module: _Module, function: str, result: str, parameter: str) -> None:
    """Gives a function of the shared runtime a name of this model's."""
    call = f"tail call {result} @runtime.{function}({parameter})"
    module.head.append(f"declare hidden {result} @runtime.{function}({parameter})")
    module.lines += [
        f"define {result} @{module.mod_name}_{function}({parameter}) nounwind {{",
        *([call, "ret void"] if result == "void" else [f"%result = {call}", f"ret {result} %result"]),
        "}",
    ]
