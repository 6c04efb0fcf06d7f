"""Constants, and the operators with which exporters compute shapes."""

from __future__ import annotations

import numpy as np

from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import check_size
from buildtc.graph.structure import DTYPES, Stored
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


@operator("Cast")
def cast(call: Call) -> View:
    x, to = call.input(), call.attribute("to", int)
    call.attribute("saturate", int, 1)  # These two concern 8-bit floats only.
    call.attribute("round_mode", str, "up")
    call.require(to in DTYPES, f"a cast to element type {to} is not supported")
    return call.graph.cast(x, DTYPES[to][0])


@operator("Ceil", "Floor")
def rounded(call: Call) -> View:
    function = np.ceil if call.operation.op_type == "Ceil" else np.floor
    return call.graph.literal(function(call.known(0)), call.input().dtype)
