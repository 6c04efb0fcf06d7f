"""Pooling over a sliding window. Padding takes no part in a maximum or a sum."""

from __future__ import annotations

import numpy as np

from buildtc.graph.evaluate import Array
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
    return call.graph.reduce(shape, Reduction(combine, taps, (data,), inside(window, positions)), channel=1), window


@operator("MaxPool")
def max_pool(call: Call) -> View:
    call.attribute("storage_order", int, 0)  # Concerns the indices only.
    return _pool(call, "max")[0]


@operator("AveragePool")
def average_pool(call: Call) -> View:
    graph = call.graph
    total, window = _pool(call, "add")
    with_padding = bool(call.attribute("count_include_pad", int, 0))
    divisor = graph.literal(1)
    for dim, slide in enumerate(window):
        counts = _counts(slide, with_padding)
        counts = counts[:1] if (counts == counts[0]).all() else counts
        divisor = graph.apply("mul", divisor, graph.literal(counts.reshape([-1] + [1] * (len(window) - dim - 1))))
    return graph.apply("div", total, divisor)


def _counts(slide: Slide, with_padding: bool) -> Array:
    """How many taps of each window count. What `ceil_mode` adds beyond the padding never does."""
    low, high = (-slide.before, slide.size + slide.after) if with_padding else (0, slide.size)
    starts = np.arange(slide.outputs) * slide.stride - slide.before

    first, end = (np.clip(-((starts - limit) // slide.dilation), 0, slide.taps) for limit in (low, high))
    return np.asarray(end - first).clip(1)
