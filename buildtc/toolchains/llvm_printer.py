"""Prints kernel IR as LLVM IR, already in SSA form, so that no optimisation pipeline has to run.

This is what every LLVM back end shares. `cpu_printer` and `ptx_printer` add signatures, threads and memory.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count

from buildtc.artifacts.expressions import Expr
from buildtc.kernels import ir
from buildtc.kernels.ir import Statement, Var
from buildtc.toolchains.indices import Indices

_TYPES = {"float32": ("float", "f32")}
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"fma": "fmuladd", "sqrt": "sqrt", "abs": "fabs", "max": "maximum", "min": "minimum"}
_REDUCTIONS = {"reduce_add": "fadd", "reduce_max": "fmaximum", "reduce_min": "fminimum"}
_INDEX_INSTRUCTIONS = {"add": "add nsw", "mul": "mul nsw", "div": "udiv", "below": "icmp ult"}
_ROUNDER = 1.5 * 2**23  # Adding this leaves no fraction bits in a float32.


def vector_type(var: Var) -> str:
    return f"<{var.lanes} x {_TYPES[var.dtype][0]}>"


def suffix(var: Var) -> str:
    return f"v{var.lanes}{_TYPES[var.dtype][1]}"


def splat(var: Var, value: float) -> str:
    """LLVM writes a float32 as the double that has the same value."""
    return f"splat ({_TYPES[var.dtype][0]} 0x{struct.pack('>d', ir.as_float32(value)).hex()})"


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
    def __init__(self, index_type: str) -> None:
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

        def step(pointer: str, distance: Expr) -> str:
            index = self.indices.value(distance)
            return f"{kind} {self.emit(f'getelementptr float, {pointer}, {self.index_type} {index}')}"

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
                    case ir.Loop(_, extent, False):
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
        target, op = statement.target, statement.op
        vector, element = vector_type(target), _TYPES[target.dtype][0]
        args = [self.values[arg] if isinstance(arg, Var) else splat(target, arg) for arg in statement.args]
        if op == "copy":
            return args[0]
        if op in _INSTRUCTIONS:
            return self.emit(f"{_INSTRUCTIONS[op]} {vector} {args[0]}, {args[1]}")
        if op in _INTRINSICS:
            return self.call(vector, f"{_INTRINSICS[op]}.{suffix(target)}", *(f"{vector} {arg}" for arg in args))
        if op == "pick":
            less = self.emit(f"fcmp olt {vector} {args[0]}, {args[1]}")
            return self.emit(f"select <{target.lanes} x i1> {less}, {vector} {args[2]}, {vector} {args[3]}")
        if op == "round":  # Plain SSE has no instruction for it.
            rounder = splat(target, _ROUNDER)
            return self.emit(f"fsub {vector} {self.emit(f'fadd {vector} {args[0]}, {rounder}')}, {rounder}")
        if op == "pow2":  # The sum holds the biased exponent in its lowest bits.
            whole = f"<{target.lanes} x i32>"
            biased = self.emit(f"fadd {vector} {args[0]}, {splat(target, 2.0**23 + 127)}")
            bits = self.emit(f"shl {whole} {self.emit(f'bitcast {vector} {biased} to {whole}')}, splat (i32 23)")
            return self.emit(f"bitcast {whole} {bits} to {vector}")
        if op == "join":
            joined = "poison"
            for lane, arg in enumerate(args):
                scalar = self.emit(f"extractelement <1 x {element}> {arg}, i32 0")
                joined = self.emit(f"insertelement {vector} {joined}, {element} {scalar}, i32 {lane}")
            return joined
        (source,) = statement.args
        assert isinstance(source, Var)
        start = [f"{element} -0.0"] if op == "reduce_add" else []
        intrinsic = f"vector.reduce.{_REDUCTIONS[op]}.{suffix(source)}"
        scalar = self.call(element, intrinsic, *start, self.typed(source), flags="reassoc ")
        return self.emit(f"insertelement {vector} poison, {element} {scalar}, i32 0")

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

    def branch(self, condition: str, body: Sequence[Statement]) -> None:
        label, entered_from, before = f"if{next(self._numbers)}", self._label, self._carried(body)
        self.lines.append(f"br i1 {condition}, label %{label}, label %{label}.end")
        self._start(label)
        self.block(body)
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
