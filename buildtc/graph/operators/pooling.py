"""Pooling over a sliding window. Padding takes no part in a maximum or a sum."""

from __future__ import annotations

from buildtc.artifacts.expressions import ZERO, Expr, as_expr, ceil_div, maximum, minimum, product
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.window import Slide, inside, slides
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Reduction, axes_of


def _pool(call: Call, combine: str) -> tuple[View, list[Slide]]:
    x, kernel = call.input(), call.ints("kernel_shape")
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
def max_pool(call: Call) -> View:
    call.attribute("storage_order", int, 0)  # Concerns the indices only.
    return _pool(call, "max")[0]


@operator("AveragePool")
def average_pool(call: Call) -> View:
    total, window = _pool(call, "add")
    with_padding = bool(call.attribute("count_include_pad", int, 0))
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
