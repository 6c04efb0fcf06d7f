"""Small pieces of index arithmetic that the operators which sample or move elements share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from buildtc.artifacts.expressions import Dim, Expr, maximum, minimum, same
from buildtc.graph.formula import Formula, Value
from buildtc.graph.operators.call import Call
from buildtc.graph.views import View

T = TypeVar("T")


def require_shape(call: Call, view: View, shape: Sequence[Dim], name: str) -> None:
    for holds in (view.rank == len(shape), *map(same, view.shape, shape)):
        call.require(holds, f"the {name} must have shape {list(shape)}")


def replaced(items: Sequence[T], dim: int, item: T) -> tuple[T, ...]:
    return (*items[:dim], item, *items[dim + 1 :])


def clamped(position: Expr, size: Dim) -> Expr:
    return minimum(maximum(position, 0), size - 1)


def within(f: Formula, position: Expr, size: Dim) -> Value:
    """Whether the position lies in `range(size)`."""
    return f.apply("equal", f.position(position), f.position(clamped(position, size)))


def number(f: Formula, value: Dim, dtype: str) -> Value:
    """A size or a position, as a value of the type. It is not rounded to a float16."""
    return f.apply("cast", f.position(value), dtype=dtype)


def weighted_sum(f: Formula, terms: Sequence[tuple[Value, Value]]) -> Value:
    total = f.apply("mul", *terms[0])
    for term in terms[1:]:
        total = f.apply("fma", *term, total)
    return total


def strict_index(f: Formula, value: Value, size: Dim) -> Expr:
    """A checked index that does not count from the end: a negative one is an error too."""
    value = value if value.dtype.startswith("float") else f.cast(value, "int64")
    return f.index_from(f.apply("pick", value, 0, 2**62, value), size)
