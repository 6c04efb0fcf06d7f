"""Between floats and the integers of 8 bits or more that stand for them."""

from __future__ import annotations

from buildtc.artifacts.expressions import ceil_div, same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.views import View, whole


def _spread(call: Call, view: View) -> View:
    """A scale or a zero point, as it applies to each element: one for all, for a slice, or for a block."""
    x, axis, block = call.input(), call.attribute("axis", int, 1), call.attribute("block_size", int, 0)
    if view.size == 1 and not block:
        return view.reshaped([])
    dim, index = call.dim(axis, x.rank), whole(x.shape)
    call.require(block >= 0, "block_size must not be negative")
    shape = [ceil_div(n, block) if d == dim else n for d, n in enumerate(x.shape)] if block else [x.shape[dim]]
    for holds in (view.rank == len(shape), *map(same, view.shape, shape)):
        call.require(holds, f"the scale and the zero point must have shape {shape}")
    return view.mapped(x.shape, [i // block if d == dim else i for d, i in enumerate(index)] if block else [index[dim]])


def _dtype(call: Call, name: str, default: str) -> str:
    return call.dtype(name) if call.attribute(name, int, 0) else default


@operator("QuantizeLinear")
def quantize_linear(call: Call) -> View:
    graph, scale, zero = call.graph, _spread(call, call.floats(1)), call.optional(2)
    call.attribute("saturate", int, 1)  # It concerns 8-bit floats only.
    dtype, precision = (
        _dtype(call, "output_dtype", zero.dtype if zero else "uint8"),
        _dtype(call, "precision", scale.dtype),
    )
    call.require(dtype in ("int8", "uint8", "int16", "uint16"), f"it cannot quantise to {dtype}")
    call.require(precision.startswith("float"), "the precision must be a float type")
    quotient = graph.apply("div", graph.cast(call.numbers(), precision), graph.cast(scale, precision))
    if precision == "float16":  # Here its rounding decides the integer.
        quotient = graph.cast(graph.cast(graph.cast(quotient, "float32"), precision), "float32")
    steps = graph.apply("nearest", quotient)
    if zero:
        steps = graph.apply("add", steps, graph.cast(_spread(call, zero), steps.dtype))
    return graph.cast(steps, dtype)  # It saturates.


@operator("DequantizeLinear")
def dequantize_linear(call: Call) -> View:
    graph, x, scale, zero = call.graph, call.typed(0, "int", "uint"), _spread(call, call.floats(1)), call.optional(2)
    dtype = _dtype(call, "output_dtype", scale.dtype)
    call.require(dtype.startswith("float"), f"it cannot dequantise to {dtype}")
    wide = "float64" if dtype == "float64" else "float32"
    steps = graph.cast(x, wide)
    if zero:
        steps = graph.apply("sub", steps, graph.cast(_spread(call, zero), wide))
    return graph.cast(graph.apply("mul", steps, graph.cast(scale, wide)), dtype)
