"""Prints kernel IR as LLVM IR, already in SSA form, so that no optimisation pipeline has to run.

A kernel is `void name(ptr operands, i64 part, i64 parts, ptr context)`. It does one of `parts` equal parts
of each shared loop.
"""

from __future__ import annotations

import struct
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count

from buildtc.artifacts.expressions import Atom, Expr
from buildtc.kernels.ir import Compute, If, Let, Load, Loop, Prefetch, Shuffle, Statement, Store, Var

_TYPES = {"float32": ("float", "f32")}
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"fma": "fmuladd", "sqrt": "sqrt", "abs": "fabs", "max": "maximum", "min": "minimum"}
_REDUCTIONS = {"reduce_add": "fadd", "reduce_max": "fmaximum", "reduce_min": "fminimum"}


def print_kernel(name: str, body: Sequence[Statement], operands: int) -> str:
    printer = _Printer()
    for operand in range(operands):
        slot = printer.emit(f"getelementptr ptr, ptr %operands, i64 {operand}")
        printer.lines.append(f"%operand{operand} = load ptr, ptr {slot}")
    printer.block(body)
    signature = f"void @{name}(ptr %operands, i64 %part, i64 %parts, ptr %context)"
    attributes = 'nounwind "min-legal-vector-width"="512"'
    lines = [f"define hidden {signature} {attributes} {{", "entry:", *printer.lines, "ret void", "}"]
    return "\n".join([*lines, *sorted(printer.declarations), ""])


def _type(var: Var) -> str:
    return f"<{var.lanes} x {_TYPES[var.dtype][0]}>"


def _suffix(var: Var) -> str:
    return f"v{var.lanes}{_TYPES[var.dtype][1]}"


def _literal(value: float) -> str:
    """LLVM writes a float32 as the double that has the same value."""
    (single,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", single).hex()


@cache
def _vector(element: str, values: tuple[int, ...]) -> str:
    return f"<{len(values)} x {element}> <{', '.join(f'{element} {value}' for value in values)}>"


def _mask(var: Var, active: int) -> str:
    return _vector("i1", tuple(int(lane < active) for lane in range(var.lanes)))


def _assigned(body: Sequence[Statement]) -> Iterator[Var]:
    for statement in body:
        if isinstance(statement, Compute):
            yield statement.target
        elif isinstance(statement, Loop | If):
            yield from _assigned(statement.body)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._numbers = count()
        self._label = "entry"
        self._values: dict[Var, str] = {}
        self._symbols: dict[str, str] = {}
        self._computed: ChainMap[object, str] = ChainMap()  # Index arithmetic that dominates this point.

    def emit(self, instruction: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def block(self, body: Sequence[Statement]) -> None:
        self._computed = self._computed.new_child()
        for statement in body:
            match statement:
                case Compute():
                    self._values[statement.target] = self._compute(statement)
                case Load():
                    self._values[statement.target] = self._load(statement)
                case Shuffle(target, source, picks):
                    pair = f"{self._typed(source)}, {_type(source)} poison"
                    self._values[target] = self.emit(f"shufflevector {pair}, {_vector('i32', picks)}")
                case Store():
                    self._store(statement)
                case Prefetch(operand, offset):  # For reading, into L2.
                    self._call("void", "prefetch.p0", self._address(operand, offset), "i32 0", "i32 2", "i32 1")
                case Let(name, value):
                    self._symbols[name] = self._index(value)
                case Loop():
                    self._loop(statement)
                case If():
                    self._if(statement)
        self._computed = self._computed.parents

    def _typed(self, var: Var) -> str:
        return f"{_type(var)} {self._values[var]}"

    def _call(self, result: str, intrinsic: str, *args: str, flags: str = "") -> str:
        types = [arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in args]
        self.declarations.add(f"declare {result} @llvm.{intrinsic}({', '.join(types)})")
        call = f"call {flags} {result} @llvm.{intrinsic}({', '.join(args)})"
        if result != "void":
            return self.emit(call)
        self.lines.append(call)
        return ""

    def _compute(self, statement: Compute) -> str:
        target, op = statement.target, statement.op
        vector, element = _type(target), _TYPES[target.dtype][0]
        args = [self._values[a] if isinstance(a, Var) else f"splat ({element} {_literal(a)})" for a in statement.args]
        if op == "copy":
            return args[0]
        if op in _INSTRUCTIONS:
            return self.emit(f"{_INSTRUCTIONS[op]} {vector} {args[0]}, {args[1]}")
        if op in _INTRINSICS:
            return self._call(vector, f"{_INTRINSICS[op]}.{_suffix(target)}", *(f"{vector} {a}" for a in args))
        if op == "pick":
            less = self.emit(f"fcmp olt {vector} {args[0]}, {args[1]}")
            return self.emit(f"select <{target.lanes} x i1> {less}, {vector} {args[2]}, {vector} {args[3]}")
        if op == "pow2":  # The sum holds the biased exponent in its lowest bits.
            whole = f"<{target.lanes} x i32>"
            biased = self.emit(f"fadd {vector} {args[0]}, splat (float {_literal(2.0**23 + 127)})")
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
        intrinsic = f"vector.reduce.{_REDUCTIONS[op]}.{_suffix(source)}"
        scalar = self._call(element, intrinsic, *start, self._typed(source), flags="reassoc")
        return self.emit(f"insertelement {vector} poison, {element} {scalar}, i32 0")

    def _load(self, load: Load) -> str:
        target, address = load.target, self._address(load.operand, load.offset)
        if load.active == target.lanes:
            return self.emit(f"load {_type(target)}, {address}, align 4")
        fill = f"{_type(target)} splat ({_TYPES[target.dtype][0]} {_literal(load.fill)})"
        return self._call(_type(target), f"masked.load.{_suffix(target)}.p0", address, _mask(target, load.active), fill)

    def _store(self, store: Store) -> None:
        value, address = store.value, self._address(store.operand, store.offset)
        if store.active == value.lanes:
            self.lines.append(f"store {self._typed(value)}, {address}, align 4")
        else:
            intrinsic = f"masked.store.{_suffix(value)}.p0"
            self._call("void", intrinsic, self._typed(value), address, _mask(value, store.active))

    def _address(self, operand: int, offset: Expr) -> str:
        """A base that neighbouring accesses share, plus a constant that becomes a displacement."""
        key = (operand, offset.terms)
        if key not in self._computed:
            varying = self._index(Expr(offset.terms, 0))
            self._computed[key] = self.emit(f"getelementptr float, ptr %operand{operand}, i64 {varying}")
        return "ptr " + self.emit(f"getelementptr float, ptr {self._computed[key]}, i64 {offset.constant}")

    def _index(self, value: Expr) -> str:
        total = str(value.constant)
        for atom, factor in value.terms:
            term = self._atom(atom) if factor == 1 else self._once(f"mul nsw i64 {self._atom(atom)}, {factor}")
            total = term if total == "0" else self._once(f"add nsw i64 {total}, {term}")
        return total

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            return self._symbols[atom.name]
        left, right = atom.args
        if atom.kind == "floordiv":  # Shifted to be positive, where truncating is rounding down.
            shift = max(0, -(left.low // right.constant))
            quotient = self._once(f"udiv i64 {self._index(left + right * shift)}, {right.constant}")
            return self._once(f"sub nsw i64 {quotient}, {shift}") if shift else quotient
        first, second = self._index(left), self._index(right)
        if atom.kind == "product":
            return self._once(f"mul nsw i64 {first}, {second}")
        return self._once(f"select i1 {self._once(f'icmp slt i64 {first}, {second}')}, i64 {first}, i64 {second}")

    def _once(self, instruction: str) -> str:
        if instruction not in self._computed:
            self._computed[instruction] = self.emit(instruction)
        return self._computed[instruction]

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._label = label

    def _carried(self, body: Sequence[Statement]) -> dict[Var, str]:
        """The present values of the outer variables that a block changes."""
        return {var: self._values[var] for var in _assigned(body) if var in self._values}

    def _phi(self, var: Var, value: str, label: str) -> str:
        """Joins the variable's value here with the one that it had at `label`."""
        return f"phi {_type(var)} [{value}, %{label}], [{self._values[var]}, %{self._label}]"

    def _leave(self, label: str, before: dict[Var, str], skipped_from: str) -> None:
        phis = {var: self._phi(var, value, skipped_from) for var, value in before.items()}
        self._start(label)
        self._values |= {var: self.emit(phi) for var, phi in phis.items()}

    def _if(self, branch: If) -> None:
        tests = [self._once(f"icmp ult i64 {self._index(guard.value)}, {guard.limit}") for guard in branch.guards]
        condition = tests[0]
        for test in tests[1:]:
            condition = self._once(f"and i1 {condition}, {test}")
        label, entered_from, before = f"if{next(self._numbers)}", self._label, self._carried(branch.body)
        self.lines.append(f"br i1 {condition}, label %{label}, label %{label}.end")
        self._start(label)
        self.block(branch.body)
        self.lines.append(f"br label %{label}.end")
        self._leave(f"{label}.end", before, entered_from)

    def _loop(self, loop: Loop) -> None:
        begin, end = "0", self._index(loop.extent)
        if loop.shared:
            scaled = self.emit(f"mul i64 {end}, %part")
            begin = self.emit(f"udiv i64 {scaled}, %parts")
            end = self.emit(f"udiv i64 {self.emit(f'add i64 {scaled}, {end}')}, %parts")
        label, entered_from, before = f"loop.{loop.name}", self._label, self._carried(loop.body)
        may_be_empty = loop.shared or loop.extent.low < 1
        if may_be_empty:
            any_rounds = self.emit(f"icmp slt i64 {begin}, {end}")
            self.lines.append(f"br i1 {any_rounds}, label %{label}, label %{label}.end")
        else:
            self.lines.append(f"br label %{label}")
        self._start(label)
        header = len(self.lines)
        counter = self._symbols[loop.name] = f"%{loop.name}"
        self._values |= {var: f"{counter}.{var.number}" for var in before}
        self.block(loop.body)
        following = self.emit(f"add nuw nsw i64 {counter}, 1")
        self.lines.append(f"br i1 {self.emit(f'icmp ne i64 {following}, {end}')}, label %{label}, label %{label}.end")
        self.lines[header:header] = [
            f"{counter} = phi i64 [{begin}, %{entered_from}], [{following}, %{self._label}]",
            *(f"{counter}.{var.number} = {self._phi(var, value, entered_from)}" for var, value in before.items()),
        ]
        self._leave(f"{label}.end", before if may_be_empty else {}, entered_from)
