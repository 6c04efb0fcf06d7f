"""Prints kernel IR as OpenCL C 1.2. Only numbers and generated names reach the source, never a user's text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import count

from buildtc.artifacts.dtypes import ITEM_BYTES, PRECISIONS, is_float
from buildtc.artifacts.expressions import Expr
from buildtc.kernels import ir, scalar
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import Kernel, Statement, Var
from buildtc.toolchains.indices import Indices

_MOST_UNROLLED = 8
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_TYPES = {"float32": "float", "float64": "double"}
_TYPES |= {f"{sign}int{8 * size}": sign + name for sign in ("", "u") for size, name in _INTEGERS.items()}
_ELEMENTS = _TYPES | {"float16": "half", "bfloat16": "ushort"}  # Pointing to a half needs no extension.
_OPERATIONS = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "{0} * {1} + {2}",
    "sqrt": "sqrt({0})",
    "abs": "fabs({0})",
    "round": "rint({0})",
    "max": "(isnan({0}) | ({0} > {1})) ? {0} : {1}",
    "min": "(isnan({0}) | ({0} < {1})) ? {0} : {1}",
    "pick": "({0} < {1}) ? {2} : {3}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    # A comparison of vectors gives -1 in integers of their width, and of scalars 1.
    "less": "convert_uchar{lanes}({0} < {1}) & (uchar)1",
    "less_equal": "convert_uchar{lanes}({0} <= {1}) & (uchar)1",
    "equal": "convert_uchar{lanes}({0} == {1}) & (uchar)1",
    "select": "(convert_{mask}({0}) != ({mask})(0)) ? {1} : {2}",
    "cast": "convert_{type}{saturate}({0})",
    "bitcast": "as_{type}({0})",
}
_INTEGER_OPERATIONS = _OPERATIONS | {"abs": "as_{type}(abs({0}))", "max": "max({0}, {1})", "min": "min({0}, {1})"}
# Oclgrind makes 255 of a choice between integer vectors that differ by 1, once its optimiser has seen through `?:`.
_SELECTIONS = {"pick": "select({3}, {2}, {0} < {1})", "select": "select({2}, {1}, convert_{mask}({0}) != ({mask})(0))"}
_INDEX_OPERATIONS = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "min": "min(({type}){0}, ({type}){1})",
    "div": "(u{type}){0} / (u{type}){1}",
    "below": "(u{type}){0} < (u{type}){1}",
    "and": "{0} & {1}",
}


def print_kernel(kernel: Kernel) -> str:
    printer = _Printer(kernel, "int")
    if printer.indices.largest >= 2**31:
        printer = _Printer(kernel, "long")
    return "\n".join([*printer.lines, ""])


def _is_innermost(body: Sequence[Statement]) -> bool:
    blocks = (statement.body for statement in body if isinstance(statement, ir.If))
    return not any(isinstance(statement, ir.Loop) for statement in body) and all(map(_is_innermost, blocks))


def _lanes(count: int) -> str:
    return str(count) if count > 1 else ""


def _type(var: Var) -> str:
    return _TYPES[var.dtype] + _lanes(var.lanes)


def _literal(value: float, dtype: str) -> str:
    if not is_float(dtype):
        return f"({_TYPES[dtype]}){int(value) % 2**64}UL"
    value = ir.as_float32(value) if dtype == "float32" else value
    if math.isfinite(value):
        return f"{value:.9e}f" if dtype == "float32" else f"{value:.17e}"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def _lane(var: Var, lane: int) -> str:
    return f"v{var.number}.s{lane:x}" if var.lanes > 1 else f"v{var.number}"


def _picked(var: Var, lane: str) -> str:
    """By the bits of the lane's number. Oclgrind takes the wrong branch in some chains of comparisons."""
    choices, bit = [_lane(var, number) for number in range(var.lanes)], 1
    while len(choices) > 1:
        choices = [f"({lane} & {bit} ? {odd} : {even})" for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        bit *= 2
    return choices[0]


def _operand(number: int) -> str:
    return "stage" if number == ir.SHARED else f"operand{number}"


def _from_bfloat(bits: str, lanes: int) -> str:
    return f"as_float{_lanes(lanes)}(convert_uint{_lanes(lanes)}({bits}) << 16)"


class _Conversions(Builder):
    """For the statements that the printer adds, whose variables are numbered beyond any kernel's."""

    def variable(self, lanes: int, dtype: str) -> Var:
        return Var(10**9 + super().variable(lanes, dtype).number, lanes, dtype)


class _Printer:
    def __init__(self, kernel: Kernel, index_type: str) -> None:
        self.lines: list[str] = []
        self.indices = Indices(self._index_operation)
        self._kernel, self._index_type, self._depth, self._numbers = kernel, index_type, 1, count()
        self._declared: set[Var] = set()
        self._conversions = _Conversions(kernel.dtypes)
        parameters = [
            f"{'read_only' if number else 'write_only'} image2d_t {_operand(number)}"
            if image
            else f"global {'const ' * bool(number)}{_ELEMENTS[dtype]} *restrict {_operand(number)}"
            for number, (dtype, image) in enumerate(zip(kernel.dtypes, kernel.images, strict=True))
        ]
        parameters += ["global int *context", "long step"] * kernel.uses_context
        self.lines.append(f"kernel __attribute__((reqd_work_group_size({kernel.threads}, 1, 1)))")
        self.lines.append(f"void {kernel.name}({', '.join(parameters)}) {{")
        if kernel.shared:
            self._line(f"local float {_operand(ir.SHARED)}[{kernel.shared}] __attribute__((aligned(16)));")
        self._let(ir.THREAD, "get_local_id(0)")
        self._let(ir.GROUP, "get_group_id(0)")
        for number in kernel.dims:
            self._let(f"d{number}", f"context[{number + 1}]")
        self._statements(kernel.body)
        self.lines.append("}")

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _let(self, name: str, value: str) -> str:
        self._line(f"const {self._index_type} {name} = {value};")
        self.indices.symbols[name] = name
        return name

    def _index_operation(self, op: str, left: str, right: str) -> str:
        return self._let(f"t{next(self._numbers)}", _INDEX_OPERATIONS[op].format(left, right, type=self._index_type))

    def _set(self, target: Var, value: str) -> None:
        self._line(f"{'' if target in self._declared else f'{_type(target)} '}v{target.number} = {value};")
        self._declared.add(target)

    def _block(self, opening: str, body: Sequence[Statement]) -> None:
        self._line(f"{opening} {{")
        self._depth += 1
        with self.indices.block():
            self._statements(body)
        self._depth -= 1
        self._line("}")

    def _statements(self, body: Sequence[Statement]) -> None:
        index = self.indices.value
        for statement in body:
            match statement:
                case ir.Compute(target):
                    self._set(target, self._compute(statement))
                case ir.Shuffle(target, source, picks):
                    self._set(target, f"({_type(target)})({', '.join(_lane(source, pick) for pick in picks)})")
                case ir.Extract(target, source, lane):
                    self._set(target, _picked(source, index(lane)) if lane.terms else _lane(source, lane.constant))
                case ir.Load(target):
                    self._set(target, self._load(statement))
                case ir.Store():
                    self._store(statement)
                case ir.ReadImage(target, operand):
                    pixel, bits = self._pixel(statement), self._kernel.dtype(operand) == "bfloat16"
                    self._set(target, _from_bfloat(f"read_imageui({pixel})", 4) if bits else f"read_imagef({pixel})")
                case ir.WriteImage():
                    self._write_image(statement)
                case ir.FromIndex(target, position):
                    self._set(target, index(position))
                case ir.ToIndex(name, source):
                    self._let(name, _lane(source, 0))
                case ir.FailIf(condition):
                    self._line(f"if ({_lane(condition, 0)}) atomic_xchg(context, (int)step);")
                case ir.Barrier():
                    self._line("barrier(CLK_LOCAL_MEM_FENCE);")
                case ir.Let(name, position):
                    self._let(name, index(position))
                case ir.If(guards, inside):
                    self._block(f"if ({self.indices.condition(guards)})", inside)
                case ir.Loop(name, extent, True, inside):
                    self.indices.largest = max(self.indices.largest, extent.high + self._kernel.threads)
                    self._let(name, "get_global_id(0)")
                    self._block(f"if ({name} < {index(extent)})", inside)
                case ir.Loop(name, extent, False, inside):
                    self.indices.symbols[name] = name
                    # Left as a loop, an innermost one may be put around the work-items, and its totals in memory.
                    if not extent.terms and extent.constant <= _MOST_UNROLLED and _is_innermost(inside):
                        self._line("#pragma unroll")
                    self._block(f"for ({self._index_type} {name} = 0; {name} < {index(extent)}; ++{name})", inside)
                case _:
                    raise NotImplementedError(statement)

    def _compute(self, statement: ir.Compute) -> str:
        target, op, first = statement.target, statement.op, statement.args[0]
        typical = statement.typical
        operations = _OPERATIONS if is_float(typical.dtype) else _INTEGER_OPERATIONS
        each = _TYPES[target.dtype] if op == "join" else _type(typical)
        args = [
            f"v{a.number}" if isinstance(a, Var) else f"({each})({_literal(a, typical.dtype)})" for a in statement.args
        ]
        if op == "join":
            return f"({_type(target)})({', '.join(args)})"
        if op.startswith("reduce_") and isinstance(first, Var):
            self._set(target, _lane(first, 0))
            *steps, last = (
                operations[op.removeprefix("reduce_")].format(f"v{target.number}", _lane(first, lane))
                for lane in range(1, first.lanes)
            )
            for step in steps:
                self._set(target, step)
            return last
        lanes, saturate = _lanes(target.lanes), "_sat" * (is_float(typical.dtype) and not is_float(target.dtype))
        mask = _INTEGERS[ITEM_BYTES[target.dtype]] + lanes
        if op in _SELECTIONS and lanes and not is_float(target.dtype):
            operations = _SELECTIONS
        return operations[op].format(*args, lanes=lanes, type=_type(target), mask=mask, saturate=saturate)

    def _whole(self, operand: int, offset: Expr, var: Var, qualifier: str) -> str | None:
        """The memory of a whole vector as one value, if it is aligned."""
        if var.lanes * ITEM_BYTES[var.dtype] > 16 or not offset.is_multiple_of(var.lanes):
            return None
        space = "local" if operand == ir.SHARED else "global"
        return f"*({space} {qualifier}{_type(var)} *)({_operand(operand)} + {self.indices.value(offset)})"

    def _element(self, operand: int, offset: Expr) -> str:
        return f"{_operand(operand)}[{self.indices.value(offset)}]"

    def _pixel(self, access: ir.ReadImage | ir.WriteImage) -> str:
        x, y = map(self.indices.value, (access.x, access.y))
        return f"{_operand(access.operand)}, (int2)((int){x}, (int){y})"

    def _halves(self, verb: str, operand: int, offset: Expr, lanes: int) -> tuple[str, str]:
        """The function that loads or stores adjacent float16s, and its arguments for the place."""
        aligned = "a" * (lanes > 1 and offset.is_multiple_of(lanes))
        return f"v{verb}{aligned}_half{_lanes(lanes)}", f"0, {_operand(operand)} + {self.indices.value(offset)}"

    def _to_bfloat(self, value: Var) -> Var:
        self._conversions.body = []
        bits = scalar.apply(self._conversions, "to_bfloat", [value], "uint16")
        self._statements(self._conversions.body)
        return bits

    def _load(self, load: ir.Load) -> str:
        target, operand, offset = load.target, load.operand, load.offset
        if load.active == target.lanes > 1:
            return self._adjacent(operand, offset, target)
        elements = [self._adjacent(operand, offset + lane, Var(-1, 1, target.dtype)) for lane in range(load.active)]
        elements += [_literal(load.fill, target.dtype)] * (target.lanes - load.active)
        return f"({_type(target)})({', '.join(elements)})"

    def _adjacent(self, operand: int, offset: Expr, like: Var) -> str:
        dtype, lanes = self._kernel.dtype(operand), like.lanes
        if dtype == "float16":
            return "{}({})".format(*self._halves("load", operand, offset, lanes))
        value = self._element(operand, offset)
        if lanes > 1:
            stored = Var(-1, lanes, "uint16") if dtype in PRECISIONS else like
            value = self._whole(operand, offset, stored, "const ") or f"vload{lanes}(0, &{value})"
        return _from_bfloat(value, lanes) if dtype == "bfloat16" else value

    def _store(self, store: ir.Store) -> None:
        operand, offset, dtype = store.operand, store.offset, self._kernel.dtype(store.operand)
        value = self._to_bfloat(store.value) if dtype == "bfloat16" else store.value
        entire = store.active == value.lanes > 1
        if dtype == "float16":
            for lane in range(1 if entire else store.active):
                function, place = self._halves("store", operand, offset + lane, value.lanes if entire else 1)
                self._line(f"{function}_rte({f'v{value.number}' if entire else _lane(value, lane)}, {place});")
        elif entire and (whole := self._whole(operand, offset, value, "")):
            self._line(f"{whole} = v{value.number};")
        else:
            for lane in range(store.active):
                self._line(f"{self._element(operand, offset + lane)} = {_lane(value, lane)};")

    def _write_image(self, write: ir.WriteImage) -> None:
        pixel, value, dtype = self._pixel(write), f"v{write.value.number}", self._kernel.dtype(write.operand)
        if dtype == "bfloat16":
            self._line(f"write_imageui({pixel}, convert_uint4(v{self._to_bfloat(write.value).number}));")
            return
        if dtype == "float16":  # Rounded here, since an image may round towards zero, and that error adds up.
            bits = f"t{next(self._numbers)}"
            self._line(f"ushort4 {bits};")
            self._line(f"vstorea_half4_rte({value}, 0, (private half *)&{bits});")
            value = f"vloada_half4(0, (private const half *)&{bits})"
        self._line(f"write_imagef({pixel}, {value});")
