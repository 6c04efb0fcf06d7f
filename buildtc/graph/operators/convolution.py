"""Dense, grouped and depthwise convolution, and the batch normalisation that follows it."""

from __future__ import annotations

from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.linear import centred
from buildtc.graph.operators.movement import padded
from buildtc.graph.operators.places import require_shape
from buildtc.graph.operators.reduction import mean
from buildtc.graph.operators.window import inside, kernel_of, slides
from buildtc.graph.views import View
from buildtc.kernels.nest import Axis, Reduction, axes_of, indices

# Groups with this many outputs share a vector with their neighbours: each number divides a vector's lanes,
# or is a multiple of them.
_NARROW_GROUPS = (1, 2, 4, 8)


@operator("Conv")
def conv(call: Call) -> View:
    return _convolved(call, call.floats(0), call.input(1), call.optional(2))


@operator("ConvInteger")
def conv_integer(call: Call) -> View:
    x, weights = call.input(0), call.input(1)
    return _convolved(call, centred(call, x, call.optional(2), None), centred(call, weights, call.optional(3), 0), None)


def _convolved(call: Call, x: View, weights: View, bias: View | None) -> View:
    graph, (groups, filters, depth, kernel) = call.graph, kernel_of(call, x, weights, bias)
    window = slides(call, x.shape[2:], kernel)
    for dim, slide in enumerate(window):
        first, window[dim] = slide.trimmed()
        weights, kernel[dim] = weights.sliced(2 + dim, first, window[dim].taps), window[dim].taps
    shape = (x.shape[0], filters, *(slide.outputs for slide in window))

    batch, channel, *spatial = axes = list(axes_of(shape))
    taps = axes_of([depth, *kernel], "r")
    per_group = filters // groups or 1
    output, group = channel.index, channel.index // per_group
    if groups > 1 and per_group not in _NARROW_GROUPS:
        axes[1:2] = split = Axis("group", groups), Axis("member", per_group)
        output, group = split[0].index * per_group + split[1].index, split[0].index

    positions = [s.position(a.index, tap.index) for s, a, tap in zip(window, spatial, taps[1:], strict=True)]
    guards = inside(window, positions)
    depthwise = groups > 1 and depth == 1 and per_group in _NARROW_GROUPS
    if guards and graph.copies_to_pad and not depthwise:
        before, after = [slide.before for slide in window], [slide.overhang for slide in window]
        x = padded(graph, x, [0, 0, *before], [0, 0, *after], graph.literal(0, x.dtype))
        positions, guards = [position + shift for position, shift in zip(positions, before, strict=True)], ()

    data = graph.affine(x).at([batch.index, group * depth + taps[0].index, *positions])
    factors = (data, graph.affine(weights).at([output, *indices(taps)]))
    reduction = Reduction("add", taps, factors, guards, bias.at([output]) if bias else None)
    return graph.reduce(
        shape, x.dtype, reduction, channel=1, windowed=True, over=(axes, [batch.index, output, *indices(spatial)])
    )


@operator("BatchNormalization")
def batch_normalization(call: Call) -> list[View]:
    graph, x = call.graph, call.floats()
    momentum, training = call.attribute("momentum", float, 0.9), call.attribute("training_mode", int, 0)
    call.require(training or not any(call.operation.outputs[1:]), "training outputs need training_mode, of opset 14")
    call.require(x.rank >= 1, "the input must not be a scalar")
    shape = (x.shape[1:2] if call.attribute("spatial", int, 1) else x.shape[1:]) or (1,)
    column = [*shape, *[1] * (x.rank - 1 - len(shape))]
    statistics = [call.floats(number) for number in range(1, 5)]
    for view in statistics:
        require_shape(call, view, shape, "statistics")
    gain, bias, centre, variance = (graph.cast(view, x.dtype).reshaped(column) for view in statistics)
    running = []
    if training:
        dims = [0, *range(2, x.rank)]
        centre = mean(graph, x, dims)
        offsets = graph.apply("sub", x, centre)
        variance = mean(graph, graph.apply("mul", offsets, offsets), dims)
        for old, new in zip(statistics[2:], (centre, variance), strict=True):
            new = graph.apply("mul", graph.cast(new, old.dtype).reshaped(shape), 1 - momentum)
            running.append(graph.apply("fma", old, momentum, new))
    epsilon = call.attribute("epsilon", float, 1e-5)
    scale = graph.apply("div", gain, graph.apply("sqrt", graph.apply("add", variance, epsilon)))
    if training:
        return [graph.apply("fma", offsets, scale, bias), *running]
    return [graph.apply("fma", x, scale, graph.apply("sub", bias, graph.apply("mul", centre, scale)))]
