"""Follows run-time sizes through floats, as in `int(ceil(height / 2))`, wherever no rounding can change the answer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import Expr, Undecided, as_dim, as_expr, bound, maximum, minimum
from buildtc.graph.evaluate import Array
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.views import View, is_fixed
from buildtc.kernels.nest import Access, Apply, Constant, Position, axes_of

_EXACT = 2**24  # A float32 holds every integer up to here.
_MOST_ELEMENTS, _MOST_DEPTH = 16, 32

_Point = tuple[int, ...]


class _Ratio(NamedTuple):
    """A float is exactly this if the denominator is a power of two. Otherwise it lies between the same integers."""

    above: Expr
    below: int = 1

    @property
    def is_exact(self) -> bool:
        return self.below.bit_count() == 1


def whole_sizes(graph: Graph, view: View, truncated: bool) -> Array | None:
    """The elements as expressions, if they are whole or are to be `truncated`."""
    if graph.dimensions and is_float(view.dtype) and is_fixed(view.shape) and int(view.size) <= _MOST_ELEMENTS:
        tracer, shape = _Tracer(graph), tuple(map(int, view.shape))
        with suppress(Undecided):
            ratios = [tracer.read(view.access, point, 0) for point in np.ndindex(shape)]
            if truncated or all(ratio.below == 1 for ratio in ratios):
                return np.array([as_dim(_truncated(ratio)) for ratio in ratios], object).reshape(shape)
    return None


def producer(graph: Graph, tensor: int) -> Node | None:
    """The kernel that writes a tensor, while the graph is being built. It is usually one of the last."""
    return next((node for node in reversed(graph.nodes) if node.output == tensor), None)


def _truncated(x: _Ratio) -> Expr:
    return x.above if x.below == 1 else maximum(x.above, 0) // x.below - maximum(-x.above, 0) // x.below


def _at(value: Expr, point: _Point) -> Expr:
    return value.substitute({axis.name: as_expr(n) for axis, n in zip(axes_of(point), point, strict=True)})


def _ratio(value: Any) -> _Ratio:
    if isinstance(value, Expr):
        return _Ratio(value)
    if not isfinite(value):
        raise Undecided
    return _Ratio(as_expr(Fraction(value).numerator), Fraction(value).denominator)


def _apply(step: Apply, args: Sequence[_Ratio]) -> _Ratio:
    x, y = args[0], args[-1]
    if not is_float(step.dtype):
        raise Undecided
    if step.op in ("floor", "ceil"):
        return _Ratio((x.above + (x.below - 1) * (step.op == "ceil")) // x.below)
    if not x.is_exact or not y.is_exact:
        raise Undecided
    below = max(x.below, y.below)
    left, right = x.above * (below // x.below), y.above * (below // y.below)
    match step.op:
        case "cast":
            return x
        case "add" | "sub":
            return _Ratio(left + right if step.op == "add" else left - right, below)
        case "max" | "min":
            return _Ratio((maximum if step.op == "max" else minimum)(left, right), below)
        case "mul":
            return _Ratio(x.above * y.above, x.below * y.below)
        case "div" if int(y.above) > 0:
            return _Ratio(x.above * y.below, x.below * int(y.above))
    raise Undecided


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tensors: dict[int, dict[_Point, _Ratio]] = {}

    def read(self, access: Access, point: _Point, depth: int) -> _Ratio:
        index = tuple(int(_at(position, point)) for position in access.index)
        if access.tensor in self._graph.known:
            return _ratio(self._graph.known[access.tensor].item(index))
        if access.tensor not in self._tensors:
            self._tensors[access.tensor] = self._computed(access.tensor, depth + 1)
        return self._tensors[access.tensor][index]

    def _computed(self, tensor: int, depth: int) -> dict[_Point, _Ratio]:
        shape = self._graph.tensors[tensor].shape
        if depth > _MOST_DEPTH or np.prod([int(extent) for extent in shape]) > _MOST_ELEMENTS:
            raise Undecided
        node = producer(self._graph, tensor)
        if node is None or node.in_order:
            raise Undecided
        elements = {}
        for nest in node.nests:
            for point in np.ndindex(tuple(int(axis.extent) for axis in nest.axes)):
                values: list[_Ratio] = []
                for step in nest.steps:
                    if isinstance(step, Access):
                        values.append(self.read(step, point, depth))
                    elif isinstance(step, Constant | Position):
                        values.append(_ratio(step.value if isinstance(step, Constant) else _at(step.value, point)))
                    elif isinstance(step, Apply):
                        args = [values[arg] for arg in step.args]
                        unchanged = step.op == "cast" and step.dtype in ("int32", "int64") and args[0].below == 1
                        values.append(args[0] if unchanged else _apply(step, args))
                    else:
                        raise Undecided
                    if max(bound(values[-1].above), values[-1].below) >= _EXACT:
                        raise Undecided
                elements[tuple(int(_at(position, point)) for position in nest.store.index)] = values[-1]
        return elements
