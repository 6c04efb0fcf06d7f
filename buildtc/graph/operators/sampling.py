"""Operators that interpolate an image at coordinates which are data. No coordinate reads outside the image."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import Dim, Expr, as_expr, dot, maximum, product
from buildtc.graph.formula import Formula, Value
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.contraction import Term, contracted
from buildtc.graph.operators.places import number, require_shape, strict_index, weighted_sum
from buildtc.graph.operators.reduction import mean, reduced
from buildtc.graph.operators.resize import filter_weight
from buildtc.graph.operators.window import kernel_of, slides
from buildtc.graph.views import View, row_major

_FARTHEST = 2.0**40  # Outside any image, and safe to make an integer of.
_MOST_CORNERS = 64  # Pixels that one sample reads. Each is code of its own.
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


class _Tap(NamedTuple):
    """One pixel along one dimension."""

    pixel: Expr
    weight: Value
    inside: Value | None  # If pixels outside the image are zero.


def _taps(
    f: Formula, place: Value, size: Dim, mode: str = "linear", padding: str = "zeros", aligned: bool = False
) -> list[_Tap]:
    place = f.apply("min", f.apply("max", place, -_FARTHEST), _FARTHEST)
    pixel = f.cast(place, "int64")
    rest = f.apply("sub", place, f.apply("cast", pixel, dtype=place.dtype))
    pixel = f.apply("sub", pixel, f.cast(f.apply("less", rest, 0), "int64"))
    rest = f.apply("pick", rest, 0, f.apply("add", rest, 1), rest)
    if mode == "nearest":  # A tie goes to the even pixel.
        up = f.cast(f.apply("less", 0.5, rest), "int64")
        step = f.apply("select", f.apply("equal", rest, 0.5), f.apply("and", pixel, 1), up)
        pixels = [(f.apply("add", pixel, step), f.constant(1, place.dtype))]
    else:
        reach, cubic = _TAPS[mode] // 2, -0.75 if mode == "cubic" else None
        pixels = [
            (f.apply("add", pixel, tap), filter_weight(f, f.apply("abs", f.apply("sub", rest, tap)), cubic))
            for tap in range(1 - reach, 1 + reach)
        ]
    taps = []
    for pixel, weight in pixels:
        index = f.index_from(_reflected(f, pixel, size, aligned) if padding == "reflection" else pixel, size, False)
        inside = (
            f.apply("and", f.apply("less", -1, pixel), f.apply("less", pixel, f.position(size)))
            if padding == "zeros"
            else None
        )
        taps.append(_Tap(index, weight, inside))
    return taps


def _reflected(f: Formula, pixel: Value, size: Dim, aligned: bool) -> Value:
    """About the centres of the outermost pixels if `aligned`, and otherwise about their edges."""
    period = f.position(maximum(2 * (size - aligned), 1))
    pixel = f.apply("max", pixel, f.apply("sub", aligned - 1, pixel))
    pixel = f.apply("sub", pixel, f.apply("mul", f.apply("div", pixel, period), period))
    return f.apply("min", pixel, f.apply("sub", f.position(2 * size - 1 - aligned), pixel))


def _corners(f: Formula, x: View, leading: Sequence[Expr], taps: Sequence[Sequence[_Tap]]) -> list[tuple[Value, Value]]:
    """The value and the weight of each pixel around a place."""
    terms = []
    for corner in itertools.product(*taps):
        value = f.read(x, [*leading, *(tap.pixel for tap in corner)])
        for inside in (tap.inside for tap in corner if tap.inside):
            value = f.apply("select", inside, value, 0)
        terms.append((value, reduce(lambda a, b: f.apply("mul", a, b), (tap.weight for tap in corner))))
    return terms


def _require_image(call: Call, x: View, mode: str) -> None:
    call.require(x.rank >= 3, "the input needs 3 or more dimensions")
    call.require(is_float(x.dtype) or mode == "nearest", "interpolation needs floats. Cast the input first")
    call.require(_TAPS[mode] ** (x.rank - 2) <= _MOST_CORNERS, f"a sample may read {_MOST_CORNERS} pixels at most")


@operator("GridSample")
def grid_sample(call: Call) -> View:
    x, grid = call.input(0), call.input(1)
    mode, padding = (
        call.attribute("mode", str, "linear").removeprefix("bi"),
        call.attribute("padding_mode", str, "zeros"),
    )
    aligned = bool(call.attribute("align_corners", int, 0))
    call.require(mode in _TAPS, f"mode {mode!r} is unknown")
    call.require(padding in ("zeros", "border", "reflection"), f"padding_mode {padding!r} is unknown")
    _require_image(call, x, mode)
    call.require(grid.rank == x.rank and is_float(grid.dtype), f"the grid must be floats in {x.rank} dimensions")
    require_shape(call, grid, [x.shape[0], *grid.shape[1:-1], x.rank - 2], "grid")
    f = Formula([*grid.shape[:-1], x.shape[1]])  # A vector of channels shares the work on its coordinates.
    taps = []
    for dim, size in enumerate(x.shape[2:]):
        place = f.read(grid, [*f.index[:-1], as_expr(x.rank - 3 - dim)])
        place = f.apply("mul", f.apply("add", place, 1), number(f, size - aligned, grid.dtype))
        place = f.apply("mul", place if aligned else f.apply("sub", place, 1), 0.5)
        taps.append(_taps(f, place, size, mode, padding, aligned))
    terms = _corners(f, x, [f.index[0], f.index[-1]], taps)
    value = terms[0][0] if mode == "nearest" else weighted_sum(f, [(v, f.cast(weight, x.dtype)) for v, weight in terms])
    return call.graph.compute(f, value).transposed([0, x.rank - 1, *range(1, x.rank - 1)])


@operator("RoiAlign")
def roi_align(call: Call) -> View:
    graph, x, boxes, images = call.graph, call.input(0), call.input(1), call.input(2)
    mode, scale = call.attribute("mode", str, "avg"), call.attribute("spatial_scale", float, 1.0)
    coordinates = call.attribute("coordinate_transformation_mode", str, "output_" * (call.opset < 16) + "half_pixel")
    bins = [call.attribute(name, int, 1) for name in ("output_height", "output_width")]
    samples = call.attribute("sampling_ratio", int, 0)
    call.require(samples > 0, "with sampling_ratio 0 the work depends on the boxes. Export it with a fixed ratio")
    call.require(mode in ("avg", "max"), f"mode {mode!r} is unknown")
    call.require(coordinates in ("half_pixel", "output_half_pixel"), f"{coordinates!r} is unknown")
    call.require(x.rank == 4 and images.rank == 1 and min(bins) > 0, "it needs images, a list of them, and a size")
    _require_image(call, x, "linear")
    require_shape(call, boxes, [images.shape[0], 4], "rois")
    f = Formula([images.shape[0], x.shape[1], *bins, samples, samples])
    taps, near = [], []
    for dim, size in enumerate(x.shape[2:]):
        start, end = (f.apply("mul", f.read(boxes, [f.index[0], as_expr(n - dim)]), scale) for n in (1, 3))
        span = f.apply("sub", end, start)
        if coordinates == "half_pixel":
            start = f.apply("sub", start, 0.5)
        else:
            span = f.apply("max", span, 1)
        halves = number(f, 2 * (f.index[2 + dim] * samples + f.index[4 + dim]) + 1, x.dtype)
        place = f.apply("fma", f.apply("div", span, 2 * bins[dim] * samples), halves, start)
        near += [f.apply("less_equal", -1, place), f.apply("less_equal", place, number(f, size, x.dtype))]
        place = f.apply("min", f.apply("max", place, 0), number(f, size - 1, x.dtype))
        taps.append(_taps(f, place, size, padding="border"))
    terms = _corners(f, x, [strict_index(f, f.read(images, f.index[:1]), x.shape[0]), f.index[1]], taps)
    if mode == "avg":
        value = weighted_sum(f, terms)
    else:  # ONNX's reference takes the greatest weighted pixel, and not the greatest sample.
        value = reduce(lambda a, b: f.apply("max", a, b), [f.apply("mul", *term) for term in terms])
    sampled = graph.compute(f, f.apply("select", reduce(lambda a, b: f.apply("and", a, b), near), value, 0))
    pooled = mean(graph, sampled, [4, 5]) if mode == "avg" else reduced(graph, "max", sampled, [4, 5])
    return pooled.reshaped(f.shape[:4])


@operator("DeformConv")
def deform_conv(call: Call) -> View:
    graph, x, weights, offsets = call.graph, call.input(0), call.input(1), call.input(2)
    bias, mask, sets = call.optional(3), call.optional(4), call.attribute("offset_group", int, 1)
    _require_image(call, x, "linear")
    groups, filters, depth, kernel = kernel_of(call, x, weights, bias)
    call.require(sets > 0 and depth * groups % sets == 0, f"the channels do not divide into {sets} offset groups")
    window, count, rank = slides(call, x.shape[2:], kernel), product(kernel), len(kernel)
    outputs = [slide.outputs for slide in window]
    require_shape(call, offsets, [x.shape[0], sets * count * rank, *outputs], "offsets")

    f = Formula([x.shape[0], *outputs, *kernel, sets, depth * groups // sets])
    batch, *spatial, chosen, member = f.index
    tap, taps = chosen * count + dot(spatial[rank:], row_major(kernel)), []
    for dim, slide in enumerate(window):
        start = number(f, slide.position(spatial[dim], spatial[rank + dim]), x.dtype)
        taps.append(
            _taps(f, f.apply("add", start, f.read(offsets, [batch, tap * rank + dim, *spatial[:rank]])), slide.size)
        )
    value = weighted_sum(f, _corners(f, x, [batch, chosen * f.shape[-1] + member], taps))
    if mask:
        require_shape(call, mask, [x.shape[0], sets * count, *outputs], "mask")
        value = f.apply("mul", value, f.read(mask, [batch, tap, *spatial[:rank]]))
    columns = graph.compute(f, value).reshaped([x.shape[0], *outputs, count, groups, depth])
    data = Term(columns, ["batch", *range(rank), "tap", "group", "in"])
    matrix = Term(weights.reshaped([groups, filters // groups, depth, count]), ["group", "out", "in", "tap"])
    result = contracted(graph, data, matrix, ["batch", *range(rank), "group", "out"]).reshaped(
        [x.shape[0], *outputs, filters]
    )
    return (graph.apply("add", result, bias) if bias else result).transposed([0, rank + 1, *range(1, rank + 1)])
