"""The operations that a nest can apply: the IR's own, and functions built from those.

A kernel therefore calls no maths library, and every back end shares the functions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from buildtc.artifacts.dtypes import value_range
from buildtc.artifacts.expressions import Dim, as_expr
from buildtc.kernels import exact, exponential, trigonometric
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import Var
from buildtc.kernels.number import Calculator, Number

T = TypeVar("T")

_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "div": exact.divide,
    "fmod": exact.truncated_remainder,
    "mod": exact.floored_remainder,
    "pow": exponential.power,
    "signed_as": Number.signed_as,
    **{f.__name__: f for f in (exact.nearest, exact.floor, exact.ceil, exact.from_half, exact.to_half)},
    **{f.__name__: f for f in (exact.shift_left, exact.shift_right, exact.to_bfloat)},
    **{name: getattr(exponential, name) for name in ("exp", "expm1", "log", "log1p", "sigmoid", "erf")},
    **{name: getattr(exponential, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(trigonometric, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
}


def identity(combine: str, dtype: str) -> float:
    least, greatest = value_range(dtype)
    return {"add": 0, "mul": 1, "max": least, "min": greatest}[combine]


def is_function(op: str) -> bool:
    """Whether it takes many of the IR's operations, or one that is slow."""
    return op in _FUNCTIONS


def apply(ir: Calculator, op: str, args: Sequence[T], dtype: str) -> T:
    """On the variables of a `Builder`, or on the values of another calculator."""
    if op in _FUNCTIONS:
        return cast(T, _FUNCTIONS[op](*(Number(ir, arg) for arg in args)).value)
    return cast(T, ir.compute(op, *args, dtype=dtype))


def in_range(ir: Builder, index: Var, size: Dim, checked: bool) -> Var:
    """See `nest.Index`. A bad index is clamped too, so that the kernel stays inside its operands."""
    limit = ir.shuffle(ir.from_index(as_expr(size)), [0] * index.lanes)
    if checked:
        index = ir.compute("pick", index, 0, ir.compute("add", index, limit), index)
    clamped = ir.compute("max", ir.compute("min", index, ir.compute("sub", limit, 1)), 0)
    if checked:
        ir.fail_if(ir.compute("xor", ir.compute("equal", index, clamped), 1))
    return clamped
