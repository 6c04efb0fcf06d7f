"""Prints kernel IR as LLVM IR, already in SSA form, so that no optimisation pipeline has to run.

This is what every LLVM back end shares. `cpu_printer` and `ptx_printer` add signatures, threads and memory.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count

from buildtc.artifacts.dtypes import ITEM_BYTES, PRECISIONS
from buildtc.artifacts.expressions import Expr
from buildtc.kernels import ir
from buildtc.kernels.ir import Statement, Var
from buildtc.toolchains.indices import Indices

_FLOATS = {"float32": "float", "float64": "double"}
# By the first letter of the type: float, signed integer, unsigned integer.
_INSTRUCTIONS = {
    "f": {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    "i": {"div": "sdiv", "shr": "ashr"},
    "u": {"div": "udiv", "shr": "lshr"},
}
_SAME_FOR_INTEGERS = ("add", "sub", "mul", "and", "or", "xor", "shl")
_COMPARISONS = {
    "f": {"less": "fcmp olt", "less_equal": "fcmp ole", "equal": "fcmp oeq"},
    "i": {"less": "icmp slt", "less_equal": "icmp sle", "equal": "icmp eq"},
    "u": {"less": "icmp ult", "less_equal": "icmp ule", "equal": "icmp eq"},
}
_INTRINSICS = {
    "f": {"fma": "fmuladd", "sqrt": "sqrt", "abs": "fabs", "max": "maximum", "min": "minimum"},
    "i": {"max": "smax", "min": "smin"},
    "u": {"max": "umax", "min": "umin"},
}
_EXTREMES = ("max", "min")  # Of 0 and -0 they give either: ordering the two would treble their cost on x86.
_FLOAT_REDUCTIONS = {"add": "fadd", "mul": "fmul", "max": "fmaximum", "min": "fminimum"}
_INDEX_INSTRUCTIONS = {"add": "add nsw", "mul": "mul nsw", "div": "udiv", "below": "icmp ult"}
_ROUNDERS = {"float32": 1.5 * 2**23, "float64": 1.5 * 2**52}  # Adding one leaves no fraction bits.


def element_type(dtype: str) -> str:
    return _FLOATS.get(dtype) or f"i{8 * ITEM_BYTES[dtype]}"


def stored_var(var: Var, dtype: str) -> Var:
    """One like it, of the type that moves to and from an operand. A 16-bit float moves as its bits."""
    return Var(-1, var.lanes, "uint16" if dtype in PRECISIONS and var.dtype == "float32" else var.dtype)


def vector_type(var: Var) -> str:
    return f"<{var.lanes} x {element_type(var.dtype)}>"


def suffix(var: Var) -> str:
    return f"v{var.lanes}{'f' if var.dtype in _FLOATS else 'i'}{8 * ITEM_BYTES[var.dtype]}"


def splat(var: Var, value: float) -> str:
    """LLVM writes a float32 as the double that has the same value."""
    if var.dtype not in _FLOATS:
        half = 256 ** ITEM_BYTES[var.dtype] // 2
        return f"splat ({element_type(var.dtype)} {(int(value) + half) % (2 * half) - half})"
    value = ir.as_float32(value) if var.dtype == "float32" else value
    return f"splat ({_FLOATS[var.dtype]} 0x{struct.pack('>d', value).hex()})"


@cache
def constants(element: str, values: tuple[int, ...]) -> str:
    return f"<{len(values)} x {element}> <{', '.join(f'{element} {value}' for value in values)}>"


def _assigned(body: Sequence[Statement]) -> Iterator[Var]:
    for statement in body:
        if isinstance(statement, ir.Compute):
            yield statement.target
        elif isinstance(statement, ir.Loop | ir.If):
            yield from _assigned(statement.body)


class Printer:
    def __init__(self, kernel: ir.Kernel, index_type: str) -> None:
        self.kernel = kernel
        self.index_type, self.indices = index_type, Indices(self._index_operation)
        self.lines: list[str] = []
        self.values: dict[Var, str] = {}
        self._declarations: set[str] = set()
        self._numbers = count()
        self._label = "entry"

    def pointer(self, operand: int) -> str:
        """An operand's start, with its type."""
        raise NotImplementedError

    def particular(self, statement: Statement) -> None:
        """Print a statement that differs between back ends: a shared loop, or any that touches memory."""
        raise NotImplementedError(statement)

    def fail(self) -> None:
        """Set the context's error word."""
        raise NotImplementedError

    def first(self, var: Var) -> str:
        return self.emit(f"extractelement {self.typed(var)}, i32 0")

    def moved_as(self, operand: int, var: Var) -> str:
        """The operand's type, unless the variable holds its bits as they are."""
        return self.kernel.dtype(operand) if var.dtype == "float32" else var.dtype

    def widened(self, bits: str, lanes: int, dtype: str) -> str:
        """What was loaded from an operand of that type, as a variable holds it."""
        shorts, words, floats = (f"<{lanes} x {element}>" for element in ("i16", "i32", "float"))
        if dtype == "bfloat16":
            high = self.emit(f"shl {words} {self.emit(f'zext {shorts} {bits} to {words}')}, splat (i32 16)")
            return self.emit(f"bitcast {words} {high} to {floats}")
        if dtype == "float16":
            halves = self.emit(f"bitcast {shorts} {bits} to <{lanes} x half>")
            return self.emit(f"fpext <{lanes} x half> {halves} to {floats}")
        return bits

    def narrowed(self, var: Var, dtype: str) -> str:
        """What to store in an operand of that type, with its own type."""
        if dtype not in PRECISIONS:
            return self.typed(var)
        narrow, shorts = f"<{var.lanes} x {'half' if dtype == 'float16' else 'bfloat'}>", f"<{var.lanes} x i16>"
        rounded = self.emit(f"fptrunc {self.typed(var)} to {narrow}")
        return f"{shorts} {self.emit(f'bitcast {narrow} {rounded} to {shorts}')}"

    def _resize(self, value: str, source: str, target: str) -> str:
        return (
            value
            if source == target
            else self.emit(f"{'sext' if target == 'i64' else 'trunc'} {source} {value} to {target}")
        )

    def function(self, head: str) -> str:
        return "\n".join([f"{head} {{", "entry:", *self.lines, "ret void", "}", *sorted(self._declarations), ""])

    def emit(self, instruction: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def typed(self, var: Var) -> str:
        return f"{vector_type(var)} {self.values[var]}"

    def call(self, result: str, intrinsic: str, *args: str, flags: str = "") -> str:
        types = [arg[: arg.index(">") + 1] if arg[0] == "<" else arg.rpartition(" ")[0] for arg in args]
        self._declarations.add(f"declare {result} @llvm.{intrinsic}({', '.join(types)})")
        call = f"call {flags}{result} @llvm.{intrinsic}({', '.join(args)})"
        if result != "void":
            return self.emit(call)
        self.lines.append(call)
        return ""

    def address(self, operand: int, offset: Expr) -> str:
        """A base that neighbouring accesses share, plus a constant that becomes a displacement."""
        start = self.pointer(operand)
        kind = start.rpartition(" ")[0]
        element = element_type(self.kernel.dtype(operand))

        def step(pointer: str, distance: Expr) -> str:
            index = self.indices.value(distance)
            return f"{kind} {self.emit(f'getelementptr {element}, {pointer}, {self.index_type} {index}')}"

        base = self.indices.once((operand, offset.terms), lambda: step(start, Expr(offset.terms, 0)))
        return step(base, Expr((), offset.constant))

    def block(self, body: Sequence[Statement]) -> None:
        with self.indices.block():
            for statement in body:
                match statement:
                    case ir.Compute(target):
                        self.values[target] = self._compute(statement)
                    case ir.Shuffle(target, source, picks):
                        pair = f"{self.typed(source)}, {vector_type(source)} poison"
                        self.values[target] = self.emit(f"shufflevector {pair}, {constants('i32', picks)}")
                    case ir.Let(name, value):
                        self.indices.symbols[name] = self.indices.value(value)
                    case ir.FromIndex(target, value):
                        wide = self._resize(self.indices.value(value), self.index_type, "i64")
                        self.values[target] = self.emit(f"insertelement <1 x i64> poison, i64 {wide}, i32 0")
                    case ir.ToIndex(name, source):
                        self.indices.symbols[name] = self._resize(self.first(source), "i64", self.index_type)
                    case ir.FailIf(condition):
                        self.branch(self.emit(f"icmp ne i8 {self.first(condition)}, 0"), [], self.fail)
                    case ir.Loop(_, extent, False):
                        if self.kernel.dims:
                            self.indices.hoist(statement.body)
                        self.loop(statement, "0", self.indices.value(extent))
                    case ir.If(guards, inside):
                        self.branch(self.indices.condition(guards), inside)
                    case _:
                        self.particular(statement)

    def _index_operation(self, op: str, left: str, right: str) -> str:
        integer = self.index_type
        if op == "min":
            return self.call(integer, f"smin.{integer}", f"{integer} {left}", f"{integer} {right}")
        return self.emit(
            f"and i1 {left}, {right}" if op == "and" else f"{_INDEX_INSTRUCTIONS[op]} {integer} {left}, {right}"
        )

    def _compute(self, statement: ir.Compute) -> str:
        target, op, typical = statement.target, statement.op, statement.typical
        vector, family, mask = vector_type(typical), typical.dtype[0], f"<{target.lanes} x i1>"
        args = [self.values[arg] if isinstance(arg, Var) else splat(typical, arg) for arg in statement.args]
        if op == "copy":
            return args[0]
        if instruction := _INSTRUCTIONS[family].get(op, op if op in _SAME_FOR_INTEGERS else None):
            return self.emit(f"{instruction} {vector} {args[0]}, {args[1]}")
        if op in _INTRINSICS[family]:
            name, flags = f"{_INTRINSICS[family][op]}.{suffix(target)}", "nsz " * (family == "f" and op in _EXTREMES)
            return self.call(vector, name, *(f"{vector} {a}" for a in args), flags=flags)
        if op in _COMPARISONS[family] or op == "pick":
            test = self.emit(f"{_COMPARISONS[family]['less' if op == 'pick' else op]} {vector} {args[0]}, {args[1]}")
            if op == "pick":
                return self.emit(f"select {mask} {test}, {vector} {args[2]}, {vector} {args[3]}")
            return self.emit(f"zext {mask} {test} to {vector_type(target)}")
        match op:
            case "select":
                test = self.emit(f"icmp ne <{target.lanes} x i8> {args[0]}, zeroinitializer")
                return self.emit(f"select {mask} {test}, {vector} {args[1]}, {vector} {args[2]}")
            case "fma":
                return self.emit(f"add {vector} {self.emit(f'mul {vector} {args[0]}, {args[1]}')}, {args[2]}")
            case "dot":
                halves = f"<{2 * target.lanes} x bfloat>"
                factors = (f"{halves} {self.emit(f'bitcast {vector} {arg} to {halves}')}" for arg in args[:2])
                name = f"x86.avx512bf16.dpbf16ps.{32 * target.lanes}"
                return self.call(vector_type(target), name, f"{vector_type(target)} {args[2]}", *factors)
            case "abs":
                return (
                    args[0]
                    if family == "u"
                    else self.call(vector, f"abs.{suffix(target)}", f"{vector} {args[0]}", "i1 0")
                )
            case "round":  # Plain SSE has no instruction for it.
                rounder = splat(target, _ROUNDERS[target.dtype])
                return self.emit(f"fsub {vector} {self.emit(f'fadd {vector} {args[0]}, {rounder}')}, {rounder}")
            case "cast" | "bitcast":
                return self._cast(op, typical, target)
            case "join":
                element, joined = element_type(target.dtype), "poison"
                for lane, arg in enumerate(args):
                    scalar = self.emit(f"extractelement <1 x {element}> {arg}, i32 0")
                    joined = self.emit(f"insertelement {vector} {joined}, {element} {scalar}, i32 {lane}")
                return joined
        return self._reduce(op.removeprefix("reduce_"), typical)

    def _cast(self, op: str, source: Var, target: Var) -> str:
        before, after = source.dtype[0], target.dtype[0]
        growth = ITEM_BYTES[target.dtype] - ITEM_BYTES[source.dtype]
        if op == "bitcast" or (not growth and (before == "f") == (after == "f")):
            instruction = "bitcast"
        elif before == after == "f":
            instruction = "fpext" if growth > 0 else "fptrunc"
        elif before == "f":
            intrinsic = f"fpto{'s' if after == 'i' else 'u'}i.sat.{suffix(target)}.{suffix(source)}"
            return self.call(vector_type(target), intrinsic, self.typed(source))
        else:
            sign = "s" if before == "i" else "u"
            instruction = f"{sign}itofp" if after == "f" else "trunc" if growth < 0 else f"{sign.replace('u', 'z')}ext"
        return self.emit(f"{instruction} {self.typed(source)} to {vector_type(target)}")

    def _reduce(self, combine: str, source: Var) -> str:
        element, floats = element_type(source.dtype), source.dtype in _FLOATS
        name = _FLOAT_REDUCTIONS[combine] if floats else _INTRINSICS[source.dtype[0]].get(combine, combine)
        start = [f"{element} {'-0.0' if name == 'fadd' else '1.0'}"] * (name in ("fadd", "fmul"))
        intrinsic = f"vector.reduce.{name}.{suffix(source)}"
        flags = ("reassoc " + "nsz " * (combine in _EXTREMES)) * floats
        scalar = self.call(element, intrinsic, *start, self.typed(source), flags=flags)
        return self.emit(f"insertelement <1 x {element}> poison, {element} {scalar}, i32 0")

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._label = label

    def _carried(self, body: Sequence[Statement]) -> dict[Var, str]:
        """The present values of the outer variables that a block changes."""
        return {var: self.values[var] for var in _assigned(body) if var in self.values}

    def _phi(self, var: Var, value: str, label: str) -> str:
        """Joins the variable's value here with the one that it had at `label`."""
        return f"phi {vector_type(var)} [{value}, %{label}], [{self.values[var]}, %{self._label}]"

    def _leave(self, label: str, before: dict[Var, str], skipped_from: str) -> None:
        phis = {var: self._phi(var, value, skipped_from) for var, value in before.items()}
        self._start(label)
        self.values |= {var: self.emit(phi) for var, phi in phis.items()}

    def branch(self, condition: str, body: Sequence[Statement], then: Callable[[], None] = lambda: None) -> None:
        label, entered_from, before = f"if{next(self._numbers)}", self._label, self._carried(body)
        self.lines.append(f"br i1 {condition}, label %{label}, label %{label}.end")
        self._start(label)
        self.block(body)
        then()
        self.lines.append(f"br label %{label}.end")
        self._leave(f"{label}.end", before, entered_from)

    def loop(self, loop: ir.Loop, begin: str, end: str) -> None:
        integer = self.index_type
        label, entered_from, before = f"loop.{loop.name}", self._label, self._carried(loop.body)
        may_be_empty = loop.shared or loop.extent.low < 1
        if may_be_empty:
            any_rounds = self.emit(f"icmp slt {integer} {begin}, {end}")
            self.lines.append(f"br i1 {any_rounds}, label %{label}, label %{label}.end")
        else:
            self.lines.append(f"br label %{label}")
        self._start(label)
        header = len(self.lines)
        counter = self.indices.symbols[loop.name] = f"%{loop.name}"
        self.values |= {var: f"{counter}.{var.number}" for var in before}
        self.block(loop.body)
        following = self.emit(f"add nuw nsw {integer} {counter}, 1")
        again = self.emit(f"icmp ne {integer} {following}, {end}")
        self.lines.append(f"br i1 {again}, label %{label}, label %{label}.end")
        self.lines[header:header] = [
            f"{counter} = phi {integer} [{begin}, %{entered_from}], [{following}, %{self._label}]",
            *(f"{counter}.{var.number} = {self._phi(var, value, entered_from)}" for var, value in before.items()),
        ]
        self._leave(f"{label}.end", before if may_be_empty else {}, entered_from)
