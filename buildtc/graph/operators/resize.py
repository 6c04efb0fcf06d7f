"""Resize and Upsample, one dimension at a time. Coordinates are exact fractions, so no rounding picks a wrong pixel."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from math import isfinite

import numpy as np

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import Dim, Expr, as_dim, as_expr, bound, ceil_div, maximum, minimum
from buildtc.graph.formula import Formula, Value
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.places import clamped, number, replaced, weighted_sum, within
from buildtc.graph.operators.reduction import reduced
from buildtc.graph.primitives import check_size
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Axis, Reduction

_CROP = "tf_crop_and_resize"
_COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
_WHOLE = Fraction(0), Fraction(1)
_MOST_UNROLLED = 4  # Taps that are written out. More make a loop.


@dataclass(frozen=True)
class _Stretch:
    """How one dimension changes. The scale is `up / down`."""

    dim: int
    size: Dim
    outputs: Dim
    up: Dim
    down: Dim
    roi: tuple[Fraction, Fraction]

    def source(self, coordinates: str, output: Expr) -> tuple[Expr, Dim]:
        """Where an output lies in the input, as a numerator and a denominator."""
        centre = (2 * output + 1) * self.down
        if coordinates == "asymmetric":
            return output * self.down, self.up
        if coordinates == "tf_half_pixel_for_nn":
            return centre, 2 * self.up
        if coordinates == "half_pixel":
            return centre - self.up, 2 * self.up
        if coordinates == "pytorch_half_pixel":
            return (centre - self.up) * minimum(self.outputs - 1, 1), 2 * self.up
        if coordinates == "half_pixel_symmetric":
            return centre + (self.size - 1) * self.up - self.outputs * self.down, 2 * self.up
        start, end = self.roi
        if coordinates == _CROP and not self.outputs > 1:
            start = end = (start + end) / 2
        gaps, span = as_dim(maximum(self.outputs - 1, 1)), end - start
        along = output * span.numerator * start.denominator + gaps * start.numerator * span.denominator
        return along * (self.size - 1), gaps * start.denominator * span.denominator


def _fraction(call: Call, value: float) -> Fraction:
    """The simple fraction that a float32 was rounded from: 0.7 of 10 elements is 7, though the float is below it."""
    call.require(isfinite(value) and abs(value) < 2**31, f"the scale or coordinate {value} is out of range")
    candidates = (Fraction(value).limit_denominator(1 << bits) for bits in range(25))
    return next((c for c in candidates if np.float32(c) == np.float32(value)), Fraction(round(value * 2**24), 2**24))


def _listed(call: Call, position: int) -> bool:
    """An empty tensor stands for an input that is left out."""
    view = call.optional(position)
    return view is not None and view.size != 0


def _ratio(up: Dim, down: Dim) -> tuple[Dim, Dim]:
    """In lowest terms, as far as the sizes show."""
    if isinstance(up, int) and isinstance(down, int):
        return Fraction(up, down).as_integer_ratio()
    ratio = Fraction(bound(up), bound(down))
    return ratio.as_integer_ratio() if up * ratio.denominator == down * ratio.numerator else (up, down)


def _stretches(call: Call, x: View, crops: bool) -> list[_Stretch]:
    dims = call.dims(call.ints("axes", range(x.rank)), x.rank)
    sizes = [x.shape[dim] for dim in dims]
    policy = call.attribute("keep_aspect_ratio_policy", str, "stretch")
    call.require(policy in ("stretch", "not_larger", "not_smaller"), f"the policy {policy!r} is unknown")
    rois = [_WHOLE] * len(dims)
    if call.opset >= 11 and _listed(call, 1) and crops:
        edges = [_fraction(call, edge) for edge in call.known(1).reshape(-1).tolist()]
        call.require(len(edges) == 2 * len(dims), f"roi must have {2 * len(dims)} entries")
        rois = list(zip(edges, edges[len(dims) :], strict=False))

    ratios: list[tuple[Dim, Dim]]
    if call.opset >= 11 and _listed(call, 3):
        call.require(not _listed(call, 2), "only one of scales and sizes may be given")
        outputs = list(call.known_sizes(3))
        call.require(len(outputs) == len(dims), f"sizes must have {len(dims)} entries")
        for output, size in zip(outputs, sizes, strict=True):
            call.require(output >= 0 if size != 0 else output == 0, f"{size} elements cannot become {output}")
        ratios = [_ratio(output, size) if size != 0 else (1, 1) for output, size in zip(outputs, sizes, strict=True)]
        if policy != "stretch":
            choose = min if policy == "not_larger" else max
            up, down = choose(Fraction(int(up), int(down)) for up, down in ratios).as_integer_ratio()
            ratios, outputs = [(up, down)] * len(dims), [(2 * size * up + down) // (2 * down) for size in sizes]
    else:
        given = call.attribute("scales", tuple) if call.opset < 9 else call.known(1 if call.opset < 11 else 2)
        scales = [_fraction(call, scale) for scale in np.ravel(given).astype(float).tolist()]
        call.require(len(scales) == len(dims) and all(s > 0 for s in scales), f"it needs {len(dims)} positive scales")
        ratios = [scale.as_integer_ratio() for scale in scales]
        scales = [scale * abs(end - start) for scale, (start, end) in zip(scales, rois, strict=True)]
        outputs = [size * scale.numerator // scale.denominator for size, scale in zip(sizes, scales, strict=True)]
    stretches = zip(dims, sizes, map(as_dim, outputs), ratios, rois, strict=True)
    return [
        _Stretch(dim, size, output, *ratio, roi)
        for dim, size, output, ratio, roi in stretches
        if output != size or ratio != (1, 1) or roi != _WHOLE
    ]


@operator("Resize", "Upsample")
def resize(call: Call) -> View:
    x, mode = call.input(), call.attribute("mode", str, "nearest")
    call.require(mode in ("nearest", "linear", "cubic"), f"mode {mode!r} is unknown")
    call.require(mode == "nearest" or is_float(x.dtype), f"mode {mode!r} needs floats. Cast the input first")
    coordinates = call.attribute(
        "coordinate_transformation_mode", str, "half_pixel" if call.opset >= 11 else "asymmetric"
    )
    call.require(coordinates in (*_COORDINATES, "tf_half_pixel_for_nn", _CROP), f"{coordinates!r} is unknown")
    rounding = call.attribute("nearest_mode", str, "round_prefer_floor")
    call.require(rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"), f"{rounding!r} is unknown")
    cubic = call.attribute("cubic_coeff_a", float, -0.75)
    antialias, exclude = (bool(call.attribute(name, int, 0)) for name in ("antialias", "exclude_outside"))
    kernel = _Filter(cubic if mode == "cubic" else None, antialias, exclude)
    outside = call.attribute("extrapolation_value", float, 0.0)

    stretches = _stretches(call, x, coordinates == _CROP)
    sizes = {stretch.dim: stretch.outputs for stretch in stretches}
    check_size(shape := [sizes.get(dim, size) for dim, size in enumerate(x.shape)])
    if 0 in shape:
        return call.graph.literal(0, x.dtype).broadcast(shape)
    x = call.graph.affine(x) if stretches else x
    # What shrinks goes first, and then the inner dimensions: the largest pass only mixes whole rows.
    for stretch in sorted(stretches, key=lambda s: (bound(s.outputs) >= bound(s.size), -s.dim)):
        call.require(stretch.size > 0, "a dimension that is resized must not be empty")
        place, unit = stretch.source(coordinates, Axis("i", stretch.outputs).index)
        call.require(max(bound(place), bound(unit)) < 2**60, "the scales or the roi are too finely divided")
        if mode != "nearest":
            x = kernel.apply(call, x, stretch, coordinates)
        elif call.opset >= 11:
            x = _nearest(x, stretch, coordinates, rounding)
        else:  # The specification is silent. This is what ONNX Runtime does.
            x = _nearest(x, stretch, coordinates, "ceil" if stretch.up < stretch.down else "floor")
    for stretch in stretches if coordinates == _CROP else ():
        f = Formula(x.shape)
        place, unit = stretch.source(coordinates, f.index[stretch.dim])
        x = call.graph.compute(
            f, f.apply("select", within(f, place, (stretch.size - 1) * unit + 1), f.read(x), outside)
        )
    return x


def _nearest(x: View, stretch: _Stretch, coordinates: str, rounding: str) -> View:
    def pixel(output: Expr) -> Expr:
        place, unit = stretch.source(coordinates, output)
        shift = {"floor": 0, "round_prefer_floor": unit - 1, "round_prefer_ceil": unit, "ceil": 2 * unit - 1}[rounding]
        return (2 * place + shift) // (2 * unit)

    shape = replaced(x.shape, stretch.dim, stretch.outputs)
    index = whole(shape)
    position, ends = pixel(index[stretch.dim]), [pixel(as_expr(end)) for end in (0, stretch.outputs - 1)]
    if not all((end >= 0).decide() and (end < stretch.size).decide() for end in ends):
        position = clamped(position, stretch.size)
    return x.mapped(shape, replaced(index, stretch.dim, position))


def _quotient(f: Formula, above: Dim, below: Dim, dtype: str) -> Value:
    return f.apply("div", number(f, above, dtype), number(f, below, dtype))


def filter_weight(f: Formula, distance: Value, cubic: float | None) -> Value:
    """What a pixel at a distance counts for: the triangle, or the cubic with the slope `cubic` at 1."""
    near = f.apply("sub", 1, distance)
    if cubic is None:
        return f.apply("max", near, 0)
    inner = f.apply("fma", f.apply("fma", distance, -2 - cubic, 1), distance, 1)
    far = f.apply("max", f.apply("sub", 2, distance), 0)
    return f.apply("mul", near, f.apply("pick", distance, 1, inner, f.apply("mul", f.apply("mul", far, far), -cubic)))


@dataclass(frozen=True)
class _Filter:
    cubic: float | None
    antialias: bool
    exclude_outside: bool

    def apply(self, call: Call, x: View, stretch: _Stretch, coordinates: str) -> View:
        graph, dim = call.graph, stretch.dim
        widened = as_dim(maximum(stretch.up, stretch.down)) if self.antialias else stretch.up
        radius = 1 if self.cubic is None else 2
        reach = radius if widened == stretch.up else ceil_div(radius * widened, stretch.up)

        def pixel(output: Expr, tap: Dim) -> Expr:
            place, unit = stretch.source(coordinates, output)
            return place // unit - reach + 1 + tap

        f = Formula([stretch.outputs, 2 * reach])
        place, unit = stretch.source(coordinates, f.index[0])
        distance = f.apply("abs", _quotient(f, pixel(*f.index) * unit - place, unit, x.dtype))
        if widened != stretch.up:
            distance = f.apply("mul", distance, _quotient(f, stretch.up, widened, x.dtype))
        weight = filter_weight(f, distance, self.cubic)
        if self.exclude_outside:
            weight = f.apply("select", within(f, pixel(*f.index), stretch.size), weight, 0)
        weights = graph.compute(f, weight)
        if self.exclude_outside or widened != stretch.up:
            weights = graph.apply("div", weights, reduced(graph, "add", weights, [1]))

        f = Formula(replaced(x.shape, dim, stretch.outputs))
        output = f.index[dim]

        def source(tap: Dim) -> tuple[Expr, ...]:
            return replaced(f.index, dim, clamped(pixel(output, tap), stretch.size))

        if bound(2 * reach) > _MOST_UNROLLED or not isinstance(reach, int):
            taps = Axis("r0", 2 * reach)
            factors = (x.at(source(taps.index)), weights.at([output, taps.index]))
            return graph.reduce(f.shape, x.dtype, Reduction("add", (taps,), factors), windowed=True)
        terms = [(f.read(x, source(tap)), f.read(weights, [output, as_expr(tap)])) for tap in range(2 * reach)]
        return graph.compute(f, weighted_sum(f, terms))
