"""Constants, changes of type, and the operators with which exporters compute shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from buildtc.artifacts.dtypes import ITEM_BYTES, is_float
from buildtc.artifacts.expressions import Dim, Expr, as_dim, ceil_div, maximum
from buildtc.graph.float_sizes import whole_sizes
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import check_size
from buildtc.graph.structure import Stored
from buildtc.graph.views import View

_FORMS: dict[str, tuple[type, str]] = {
    "value_float": (float, "float32"),
    "value_floats": (tuple, "float32"),
    "value_int": (int, "int64"),
    "value_ints": (tuple, "int64"),
}


@operator("Constant")
def constant(call: Call) -> View:
    for name, (kind, dtype) in _FORMS.items():
        if name in call.operation.attributes:
            return call.graph.literal(call.attribute(name, kind), dtype)
    return call.graph.stored(call.attribute("value", Stored))


@operator("ConstantOfShape")
def constant_of_shape(call: Call) -> View:
    shape, value = (
        call.known_sizes(0),
        call.graph.stored(call.attribute("value", Stored, Stored("float32", (), bytes(4)))),
    )
    check_size(shape)
    call.require(set(value.shape) <= {1}, "the value must have one element")
    for extent in shape:
        call.require(extent >= 0, "the shape must not be negative")
    return value.reshaped([]).broadcast(shape)


@operator("Shape")
def shape(call: Call) -> View:
    x = call.input()
    sizes = x.shape[call.attribute("start", int, 0) : call.attribute("end", int, x.rank)]
    return call.graph.literal(np.fromiter(sizes, object), "int64")


@operator("Size")
def size(call: Call) -> View:
    return call.graph.literal(np.fromiter([call.input().size], object).reshape(()), "int64")


def _number_or_size(call: Call, number: int) -> Any:
    view = call.input(number)
    traced = whole_sizes(call.graph, view, truncated=False) if call.graph.value(view) is None else None
    return (call.known_or_sizes(number) if traced is None else traced).flat[0]


@operator("Range")
def range_(call: Call) -> View:
    call.attribute("stash_type", int, 1)  # A float16 is computed as a float32 anyway.
    call.numbers()
    views = [call.scalar(number) for number in range(3)]
    call.require(len({view.dtype for view in views}) == 1, "the inputs must have one element type")
    start, limit, delta = (_number_or_size(call, number) for number in range(3))
    call.require(delta != 0, "delta must not be 0")
    count: Dim
    if is_float(views[0].dtype) and not any(isinstance(x, Expr) for x in (start, limit, delta)):
        with np.errstate(all="ignore"):
            steps = np.float64(limit - start) / delta
        call.require(np.isfinite(steps), "the range must be finite")
        count = math.ceil(steps)
    else:
        whole = all(isinstance(x, Expr) or float(x).is_integer() for x in (start, limit, delta))
        call.require(whole, "with a run-time size, the start, the limit and delta must be whole numbers")
        span, step = as_dim(limit) - as_dim(start), int(delta)
        count = ceil_div(span if step > 0 else -span, abs(step))
    shape = [maximum(count, 0)]
    check_size(shape)
    f = Formula(shape)
    distance = f.apply("mul", f.apply("cast", f.position(f.index[0]), dtype=views[0].dtype), f.read(views[2]))
    return call.graph.compute(f, f.apply("add", distance, f.read(views[0])))


@operator("EyeLike")
def eye_like(call: Call) -> View:
    x = call.input()
    call.require(x.rank == 2, "the input must be a matrix")
    f = Formula(x.shape)
    diagonal = f.apply("equal", f.position(f.index[1] - f.index[0]), call.attribute("k", int, 0))
    return call.graph.compute(f, f.cast(diagonal, call.dtype("dtype", x.dtype)))


@operator("Cast", "CastLike")
def cast(call: Call) -> View:
    call.attribute("saturate", int, 1)  # These two concern 8-bit floats only.
    call.attribute("round_mode", str, "up")
    graph, x = call.graph, call.input()
    dtype = call.dtype("to") if call.operation.op_type == "Cast" else call.input(1).dtype
    if dtype in ("int32", "int64") and graph.value(x) is None and (sizes := whole_sizes(graph, x, True)) is not None:
        return graph.literal(sizes, dtype)
    if (x.dtype, dtype) == ("float64", "float16"):  # By way of float32 it would round twice.
        return graph.apply("from_half", graph.apply("to_half", x, dtype="uint16"), dtype=dtype)
    return graph.cast(x, dtype)


@operator("BitCast")
def bit_cast(call: Call) -> View:
    graph, x, dtype = call.graph, call.input(), call.dtype("to")
    call.require(ITEM_BYTES[x.dtype] == ITEM_BYTES[dtype], f"{x.dtype} and {dtype} differ in width")
    if x.dtype == "float16":
        x = graph.apply("to_half", x, dtype="uint16")
    if dtype == "float16":
        return graph.apply("from_half", graph.cast(x, "uint16"), dtype=dtype)
    return graph.cast(x, dtype) if "bool" in (x.dtype, dtype) else graph.apply("bitcast", x, dtype=dtype)


@operator("OptionalHasElement")
def optional_has_element(call: Call) -> View:
    """Every value here is a plain tensor."""
    return call.graph.literal(call.optional(0) is not None, "bool")


@operator("OptionalGetElement")
def optional_get_element(call: Call) -> View:
    return call.input()
