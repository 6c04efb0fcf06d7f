"""The norms that take their statistics from the input. A variance is the mean square of the centred values."""

from __future__ import annotations

from collections.abc import Sequence

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import ZERO, Dim, same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.elementwise import power
from buildtc.graph.operators.reduction import REDUCTIONS, mean
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Axis, Guard, Reduction

_WIDEST_LRN = 4096


def _stashed(call: Call) -> tuple[View, str]:
    """The input in a type at least as wide as `stash_type`, and that type."""
    x, dtype = call.floats(), call.dtype("stash_type", "float32")
    call.require(is_float(dtype), "stash_type must be a float type")
    return call.graph.cast(x, dtype) if dtype == "float64" else x, dtype


def _inverse_root(call: Call, squares: View, dims: Sequence[int]) -> View:
    graph, epsilon = call.graph, call.attribute("epsilon", float, 9.999999747378752e-06)
    return graph.apply("div", 1, graph.apply("sqrt", graph.apply("add", mean(graph, squares, dims), epsilon)))


def _scaled(call: Call, x: View, inverse: View, scale: View, bias: View | None) -> View:
    graph = call.graph
    shape = graph.broadcast_shape(x.shape, scale.shape, bias.shape if bias else ())
    call.require(len(shape) == x.rank, "the scale and the bias must broadcast to the input")
    for ours, theirs in zip(x.shape, shape, strict=True):
        call.require(same(ours, theirs), "the scale and the bias must broadcast to the input")
    normal = graph.cast(graph.apply("mul", x, inverse), scale.dtype)
    return graph.apply("fma", normal, scale, bias) if bias else graph.apply("mul", normal, scale)


def _last_dims(call: Call) -> range:
    rank = call.input().rank
    return range(call.dim(call.attribute("axis", int, -1), rank), rank)


@operator("LayerNormalization")
def layer_normalization(call: Call) -> list[View]:
    graph, (x, stash), dims = call.graph, _stashed(call), _last_dims(call)
    centre = mean(graph, x, dims)
    centred = graph.apply("sub", x, centre)
    inverse = _inverse_root(call, graph.apply("mul", centred, centred), dims)
    y = _scaled(call, centred, inverse, call.floats(1), call.optional(2))
    return [y, graph.cast(centre, stash), graph.cast(inverse, stash)]


@operator("RMSNormalization")
def rms_normalization(call: Call) -> View:
    x, _ = _stashed(call)
    return _scaled(call, x, _inverse_root(call, call.graph.apply("mul", x, x), _last_dims(call)), call.floats(1), None)


def _per_channel(x: View, view: View, each: Dim) -> View:
    """A view of shape [batch, groups, ...] as one that broadcasts to `x`. A group has `each` channels."""
    shape = [view.shape[0], x.shape[1], *[1] * (x.rank - 2)]
    batch, channel, *_ = whole(shape)
    return view.mapped(shape, [batch, channel // each, *[ZERO] * (view.rank - 2)])


@operator("GroupNormalization", "InstanceNormalization")
def group_normalization(call: Call) -> View:
    graph, (x, _), grouped = call.graph, _stashed(call), call.operation.op_type == "GroupNormalization"
    call.require(x.rank >= 2, "the input must have a batch and channels")
    batch, channels, *space = x.shape
    groups = call.attribute("num_groups", int) if grouped else channels
    call.require(groups > 0, "there must be a group")
    each = channels // groups if grouped and channels != 0 else 1
    call.require(same(groups * each, channels), f"{channels} channels do not make {groups} groups")
    count, span = (groups, each) if grouped and call.opset < 21 else (channels, 1)
    terms = [call.floats(1), call.floats(2)]
    call.require({term.shape for term in terms} == {(count,)}, f"the scale and the bias must have shape [{count}]")
    scale, bias = (_per_channel(x, term.reshaped([1, count]), span) for term in terms)
    shape, dims = [batch, groups, each, *space], range(2, x.rank + 1)
    centred = graph.apply("sub", x, _per_channel(x, mean(graph, x.reshaped(shape), dims), each))
    inverse = _inverse_root(call, graph.apply("mul", centred, centred).reshaped(shape), dims)
    return _scaled(call, centred, _per_channel(x, inverse, each), scale, bias)


@operator("LpNormalization")
def lp_normalization(call: Call) -> View:
    graph, x, order = call.graph, call.floats(), call.attribute("p", int, 2)
    call.require(order in (1, 2), "p must be 1 or 2")
    norm = REDUCTIONS[f"L{order}"](graph, x, [call.dim(call.attribute("axis", int, -1), x.rank)])
    return graph.apply("select", graph.apply("equal", norm, 0), 0, graph.apply("div", x, norm))


def _neighbours(graph: Graph, x: View, size: int) -> View:
    """The sum over `size` channels around each."""
    (batch, channel, *space), channels = whole(x.shape), x.shape[1]
    offset = Axis("r0", size)
    source = channel + offset.index - (size - 1) // 2
    return graph.reduce(
        x.shape, x.dtype, Reduction("add", (offset,), (x.at([batch, source, *space]),), (Guard(source, channels),))
    )


@operator("LRN")
def local_response_normalization(call: Call) -> View:
    graph, x, size = call.graph, call.floats(), call.attribute("size", int)
    call.require(x.rank >= 2, "the input must have a batch and channels")
    call.require(0 < size <= _WIDEST_LRN, f"size must be from 1 to {_WIDEST_LRN}")
    alpha, beta = call.attribute("alpha", float, 9.999999747378752e-05), call.attribute("beta", float, 0.75)
    squares = _neighbours(graph, graph.apply("mul", x, x), size)
    base = graph.apply("fma", squares, alpha / size, call.attribute("bias", float, 1.0))
    return graph.apply("div", x, power(graph, base, beta))
