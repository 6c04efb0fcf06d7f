"""Pooling over a sliding window. Padding takes no part in a maximum or a sum."""

from __future__ import annotations

from buildtc.artifacts.expressions import ZERO, Expr, as_expr, ceil_div, dot, maximum, minimum, product, unravel
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.places import clamped, within
from buildtc.graph.operators.reduction import reduced
from buildtc.graph.operators.window import Slide, inside, slides
from buildtc.graph.views import View, row_major, whole
from buildtc.kernels.nest import Reduction, axes_of


def _pool(call: Call, x: View, combine: str) -> tuple[View, list[Slide]]:
    kernel = call.ints("kernel_shape")
    call.require(x.rank >= 3, "the input needs 3 or more dimensions")
    window = slides(call, x.shape[2:], kernel, bool(call.attribute("ceil_mode", int, 0)))
    shape = (*x.shape[:2], *(slide.outputs for slide in window))
    batch, channel, *spatial = whole(shape)
    taps = axes_of(kernel, "r")
    positions = [slide.position(i, tap.index) for slide, i, tap in zip(window, spatial, taps, strict=True)]
    data = call.graph.affine(x).at([batch, channel, *positions])
    return call.graph.reduce(
        shape, x.dtype, Reduction(combine, taps, (data,), inside(window, positions)), channel=1, windowed=True
    ), window


@operator("MaxPool")
def max_pool(call: Call) -> list[View]:
    by_columns = bool(call.attribute("storage_order", int, 0))
    greatest, window = _pool(call, call.numbers(), "max")
    return [greatest, _places(call, greatest, window, by_columns)] if any(call.operation.outputs[1:]) else [greatest]


def _places(call: Call, greatest: View, window: list[Slide], by_columns: bool) -> View:
    """Where in the flattened input each maximum first occurs."""
    graph, x = call.graph, call.input()
    if 0 in greatest.shape:
        return graph.tensor(greatest.shape, "int64")
    sizes, area = x.shape[2:], product(x.shape[2:])
    f = Formula([*greatest.shape, *(slide.taps for slide in window)])
    wanted = [s.position(i, tap) for s, i, tap in zip(window, f.index[2:], f.index[x.rank :], strict=False)]
    source = list(map(clamped, wanted, sizes))
    value = f.read(x, [*f.index[:2], *source])
    loses = f.apply(
        "and",
        f.apply("equal", value, value),
        f.apply("xor", f.apply("equal", value, f.read(greatest, f.index[: x.rank])), 1),
    )
    place = f.apply("select", loses, f.position(area), f.position(dot(source, row_major(sizes))))
    for position, size in zip(wanted, sizes, strict=True):
        place = f.apply("select", within(f, position, size), place, f.position(area))
    first = reduced(graph, "min", graph.compute(f, place), range(x.rank, len(f.shape))).reshaped(greatest.shape)
    f = Formula(greatest.shape)
    place = f.read(first)
    if by_columns:
        place = f.position(dot(unravel(f.index_from(place, area, checked=False), sizes)[::-1], row_major(sizes[::-1])))
    return graph.compute(f, f.apply("add", place, f.position((f.index[0] * x.shape[1] + f.index[1]) * area)))


@operator("LpPool", "GlobalLpPool")
def lp_pool(call: Call) -> View:
    graph, x, power = call.graph, call.floats(), call.attribute("p", int, 2)
    call.require(power > 0, "p must be positive")
    sizes = graph.apply("abs", x)
    if power > 1:
        sizes = graph.apply("mul", x, x) if power == 2 else graph.apply("pow", sizes, power)
    if call.operation.op_type == "LpPool":
        total = _pool(call, sizes, "add")[0]
    else:
        total = reduced(graph, "add", sizes, range(2, x.rank))
    if power == 1:
        return total
    return graph.apply("sqrt", total) if power == 2 else graph.apply("pow", total, 1 / power)


@operator("AveragePool")
def average_pool(call: Call) -> View:
    total, window = _pool(call, call.floats(), "add")
    with_padding = bool(call.attribute("count_include_pad", int, 0))
    for slide in window if with_padding else ():
        if slide.rounds_up and slide.dilation > 1:
            call.require(
                slide.position(as_expr(slide.outputs - 1), as_expr(slide.taps - 1)) < slide.size + slide.after,
                "ONNX's tests and its runtime disagree on a dilated window that ceil_mode takes past the padding. "
                "Pad the input first, or set count_include_pad to 0",
            )
    f = Formula([slide.outputs for slide in window])
    count = product(_count(slide, output, with_padding) for slide, output in zip(window, f.index, strict=True))
    divisor = call.graph.compute(f, f.cast(f.position(count), total.dtype)) if count.terms else count.constant
    return call.graph.apply("div", total, divisor)


def _count(slide: Slide, output: Expr, with_padding: bool) -> Expr:
    """How many taps of a window count. What `ceil_mode` adds beyond the padding never does."""
    if not slide.rounds_up and (with_padding or slide.before == slide.after == 0):
        return as_expr(slide.taps)
    start = slide.position(output, ZERO)
    limits = (-slide.before, slide.size + slide.after) if with_padding else (0, slide.size)
    first, end = (minimum(maximum(ceil_div(limit - start, slide.dilation), 0), slide.taps) for limit in limits)
    return maximum(end - first, 1)
