"""One kernel as text, at each stage of its compilation, from the artifact alone.

PTX and OpenCL C are cut from the artifact's files. The rest is made again from the kernel's spec, and is shown
only if it compiles to the code that the artifact holds.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import fields

from buildtc.artifacts.expressions import Expr
from buildtc.artifacts.manifest import OPENCL_SOURCE, PTX
from buildtc.cli.subject import Target
from buildtc.errors import ArtifactError
from buildtc.kernels import ir
from buildtc.kernels.nest import Guard
from buildtc.stages import kernel as stage

# What each kind of target can show. The last is its own code.
FORMS = {"cpu": ("ir", "llvm", "asm"), "cuda": ("ir", "llvm", "ptx"), "opencl": ("ir", "opencl")}

_PROGBITS, _RELA, _ALLOCATED, _EXECUTABLE = 1, 4, 2, 4  # ELF's section types and flags.


def listing(target: Target, name: str, form: str) -> str:
    if form in ("ptx", "opencl"):
        return _cut(bytes(target.files[PTX if form == "ptx" else OPENCL_SOURCE]).decode(), name)
    params = {**target.entry, "name": name, "spec": target.details["specs"].get(name)}
    if not _is_reproduced(target, params):
        raise ArtifactError(
            f"target {target.name!r} was built by another version of buildtc, and this one compiles {name} "
            "differently, so cannot show its IR or assembly. Build it again, or inspect it with that version."
        )
    if form == "ir":
        return "".join(f"{line}\n" for line in _kernel_lines(stage.kernel_of(params)))
    if form == "llvm":
        return stage.source(params).rstrip("\n") + "\n"
    from buildtc.toolchains.llvm import compile_assembly

    return compile_assembly(stage.source(params), target.entry["triple"], target.entry["features"])


def _cut(code: str, name: str) -> str:
    """From a function's first line to the brace that closes it."""
    match = re.search(rf"^(?:\.visible \.entry|kernel .*\nvoid) {re.escape(name)}\((?:.*\n)*?\}}\n", code, re.MULTILINE)
    return match[0] if match else code


def _is_reproduced(target: Target, params: dict[str, object]) -> bool:
    try:
        code = bytes(stage.run(params, {})[1]["object"])
    except Exception:  # Another version's spec, if there is one, can fail in any way.
        return False
    if target.kind == "cpu":
        return _is_linked(code, next(bytes(file) for path, file in target.files.items() if path.endswith(".so")))
    name = str(params["name"])
    return _cut(code.decode(), name) == listing(target, name, FORMS[target.kind][-1])


def _is_linked(elf: bytes, library: bytes) -> bool:
    """Whether the library has the object's code, but for the words that the linker fills in, and its constants."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    headers = [struct.unpack_from("<4xIQ8xQQ4xI8xQ", elf, table + 64 * number) for number in range(count)]
    sections = [(kind, flags, elf[at : at + size], about, unit) for kind, flags, at, size, about, unit in headers]
    for number, (kind, flags, content, _, unit) in enumerate(sections):
        if kind != _PROGBITS or not flags & _ALLOCATED:
            continue
        if flags & _EXECUTABLE:
            tables = b"".join(rows for other, _, rows, about, _ in sections if other == _RELA and about == number)
            holes = sorted(place for (place,) in struct.iter_unpack("<Q16x", tables))
            spans = zip([0, *(hole + 4 for hole in holes)], [*holes, len(content)], strict=True)
            found = bool(re.search(b"....".join(re.escape(content[a:b]) for a, b in spans), library, re.DOTALL))
        else:  # The linker keeps one of equal constants.
            found = not unit or all(content[at : at + unit] in library for at in range(0, len(content), unit))
        if not found:
            return False
    return True


def _kernel_lines(kernel: ir.Kernel) -> Iterator[str]:
    kinds = ("image" if image else dtype for dtype, image in zip(kernel.dtypes, kernel.images, strict=True))
    grid = f" threads={kernel.threads} shared={kernel.shared}" * bool(kernel.threads)
    yield f"kernel {kernel.name}({', '.join(f'operand{n}: {kind}' for n, kind in enumerate(kinds))}){grid}:"
    yield from _block(kernel.body)


def _block(body: list[ir.Statement]) -> Iterator[str]:
    for statement in body:
        yield f"    {_line(statement)}"
        if isinstance(statement, ir.Loop | ir.If):
            yield from (f"    {line}" for line in _block(statement.body))


def _line(statement: ir.Statement) -> str:
    match statement:
        case ir.Loop(name, extent, shared):
            return f"{'parallel ' * shared}for {name} in range({extent}):"
        case ir.If(guards):
            return f"if {' and '.join(map(_spell, guards))}:"
        case ir.Let(name, value):
            return f"{name} = {value}"
        case ir.Compute(target, op, args):
            return f"{_declared(target)} = {op}{_spell(args)}"
    parts = {field.name: getattr(statement, field.name) for field in fields(statement)}
    result = f"{_declared(parts.pop('target'))} = " if isinstance(parts.get("target"), ir.Var) else ""
    operand = parts.pop("operand", None)
    words = [] if operand is None else ["shared" if operand <= ir.SHARED else f"operand{operand}"]
    words += [_spell(v) if isinstance(v, Expr | ir.Var) else f"{key}={_spell(v)}" for key, v in parts.items()]
    return f"{result}{re.sub('(?<=.)(?=[A-Z])', '_', type(statement).__name__).lower()}({', '.join(words)})"


def _declared(var: ir.Var) -> str:
    return f"{_spell(var)}: {var.dtype}{f'x{var.lanes}' * (var.lanes > 1)}"


def _spell(value: object) -> str:
    if isinstance(value, ir.Var):
        return f"v{value.number}"
    if isinstance(value, Guard):
        return f"0 <= {value.value} < {value.limit}"
    return f"({', '.join(map(_spell, value))})" if isinstance(value, tuple) else str(value)
