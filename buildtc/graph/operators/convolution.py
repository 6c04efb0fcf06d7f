"""Dense, grouped and depthwise convolution, and the batch normalisation that follows it."""

from __future__ import annotations

from buildtc.artifacts.expressions import same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.movement import padded
from buildtc.graph.operators.window import inside, slides
from buildtc.graph.views import View
from buildtc.kernels.nest import Axis, Reduction, axes_of, indices

# Groups with this many outputs share a vector with their neighbours: each number divides a vector's lanes,
# or is a multiple of them.
_NARROW_GROUPS = (1, 2, 4, 8)


@operator("Conv")
def conv(call: Call) -> View:
    graph, x, weights, bias = call.graph, call.input(0), call.input(1), call.optional(2)
    groups = call.attribute("group", int, 1)
    call.require(x.rank >= 3 and weights.rank == x.rank, "the input and the weights need the same 3 or more dimensions")
    filters, depth, *kernel = map(int, weights.shape)
    call.require(groups > 0 and same(x.shape[1], depth * groups), f"the weights expect {depth * groups} input channels")
    call.require(filters % groups == 0, f"{filters} output channels do not divide into {groups} groups")
    call.require(list(call.ints("kernel_shape", kernel)) == kernel, "kernel_shape disagrees with the weights")
    call.require(not bias or bias.shape == (filters,), f"the bias must have shape [{filters}]")
    window = slides(call, x.shape[2:], kernel)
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
def batch_normalization(call: Call) -> View:
    graph, x = call.graph, call.input()
    call.attribute("momentum", float, 0.9)
    training = call.attribute("training_mode", int, 0) or any(call.operation.outputs[1:])
    call.require(not training, "training mode is not supported. Export the model in evaluation mode")
    call.require(call.attribute("spatial", int, 1) == 1, "spatial = 0 is not supported")
    call.require(x.rank >= 1, "the input must not be a scalar")
    channels = x.shape[1] if x.rank > 1 else 1
    statistics = [call.input(number) for number in range(1, 5)]
    call.require(all(v.shape == (channels,) for v in statistics), f"the statistics must have shape [{channels}]")
    gain, bias, mean, variance = (graph.cast(view, x.dtype) for view in statistics)
    epsilon = call.attribute("epsilon", float, 1e-5)
    scale = graph.apply("div", gain, graph.apply("sqrt", graph.apply("add", variance, epsilon)))
    shift = graph.apply("sub", bias, graph.apply("mul", mean, scale))
    column = [channels] + [1] * (x.rank - 2)
    return graph.apply("fma", x, scale.reshaped(column), shift.reshaped(column))
