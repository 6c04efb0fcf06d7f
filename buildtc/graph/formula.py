"""Writes a nest element by element, for an operator that no combination of views and `Graph.apply` expresses.

f = Formula(shape)
row = f.index_from(f.read(indices, f.index[:1]), size)
graph.compute(f, f.read(data, [row, f.index[1]]))
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from buildtc.artifacts.dtypes import is_float, stored_as
from buildtc.artifacts.expressions import Dim, Expr, as_dim, as_expr, symbol
from buildtc.errors import BuildtcError
from buildtc.graph.views import View, as_shape, whole
from buildtc.kernels.ir import COMPARISONS
from buildtc.kernels.nest import Access, Apply, Constant, Index, Nest, Position, Step, axes_of


class Value(NamedTuple):
    """The result of one step."""

    step: int
    dtype: str


class Formula:
    def __init__(self, shape: Sequence[Dim]) -> None:
        self.shape, self.index = as_shape(shape), whole(shape)
        self._steps: list[Step] = []

    def read(self, view: View, index: Sequence[Expr] | None = None) -> Value:
        """With no index, the element that broadcasting gives."""
        return self._add(view.broadcast(self.shape).access if index is None else view.at(index), view.dtype)

    def constant(self, value: float, dtype: str) -> Value:
        return self._add(Constant(repr(float(value) if is_float(dtype) else int(value)), stored_as(dtype)), dtype)

    def position(self, value: Dim) -> Value:
        """An expression of `index` and of run-time dimensions, as an int64."""
        return self._add(Position(as_expr(value)), "int64")

    def index_from(self, value: Value, size: Dim, checked: bool = True) -> Expr:
        """An integer as an index in `range(size)`. `nest.Index` says what becomes of one that is not."""
        if is_float(value.dtype) or as_dim(size) == 0:
            raise BuildtcError(f"a {value.dtype} cannot index a dimension of size {size}.")
        name = f"x{len(self._steps)}"
        self._add(Index(name, self.cast(value, "int64").step, as_dim(size), checked), "int64")
        return symbol(name, size)

    def apply(self, op: str, *args: Value | float, dtype: str = "") -> Value:
        """An operation of `kernels.scalar`. Numbers take the type of the values, and `dtype` is the result's
        where that is not theirs."""
        dtypes = sorted({arg.dtype for arg in args[op == "select" :] if isinstance(arg, Value)}) or [dtype]
        if len(dtypes) > 1:
            raise BuildtcError(f"the inputs mix {' and '.join(dtypes)}. Export the model again.")
        values = [arg if isinstance(arg, Value) else self.constant(arg, dtypes[0]) for arg in args]
        dtype = "bool" if op in COMPARISONS else dtype or dtypes[0]
        return self._add(Apply(op, tuple(value.step for value in values), stored_as(dtype)), dtype)

    def cast(self, value: Value, dtype: str) -> Value:
        """As ONNX's Cast. A float16 is held as a float32, rounded."""
        if dtype == value.dtype:
            return value
        if dtype == "bool":
            return self.apply("xor", self.apply("equal", value, 0), 1)
        if dtype == "float16":
            bits = self.apply("to_half", self.cast(value, "float32"), dtype="uint16")
            return self.apply("from_half", bits, dtype=dtype)
        return self.apply("cast", value, dtype=dtype)

    def nest(self, value: Value, store: Access) -> Nest:
        last = [] if value.step == len(self._steps) - 1 else [Apply("cast", (value.step,), stored_as(value.dtype))]
        return Nest(axes_of(self.shape), store, (*self._steps, *last))

    def _add(self, step: Step, dtype: str) -> Value:
        self._steps.append(step)
        return Value(len(self._steps) - 1, dtype)
