"""Operators that write at indices which are data. Updates apply in order, and an index out of range fails the call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import Expr, product
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.gathering import element_index, tuple_index, tuple_shape
from buildtc.graph.operators.places import clamped, replaced, require_shape, strict_index
from buildtc.graph.operators.window import steps
from buildtc.graph.primitives import Graph, check_size
from buildtc.graph.views import View
from buildtc.kernels.nest import Nest, axes_of

_Target = Callable[[Formula], Sequence[Expr]]  # Where the update at a formula's index goes.
_ON_BOOLS = {"add": "or", "mul": "and"}


def _scattered(graph: Graph, data: View, updates: View, target: _Target, combine: str = "none") -> View:
    graph.require(data.dtype == updates.dtype, "the data and the updates must have one element type")
    result, f = graph.tensor(data.shape, data.dtype), Formula(updates.shape)
    index, value = target(f), f.read(updates)
    if combine != "none":
        op = _ON_BOOLS.get(combine, combine) if data.dtype == "bool" else combine
        value = f.apply(op, f.read(result, index), value)
    copy = Nest(axes_of(data.shape), result.access, (data.access,))
    return graph.in_order(result, [copy, f.nest(value, result.at(index))])


def _reduced(call: Call, data: View, updates: View, target: _Target) -> View:
    graph, combine = call.graph, call.attribute("reduction", str, "none")
    call.require(combine in ("none", "add", "mul", "max", "min", "mean"), f"reduction {combine!r} is unknown")
    if combine != "mean":
        return _scattered(graph, data, updates, target, combine)
    call.require(data.dtype != "bool", "bools have no mean")
    if is_float(data.dtype):
        return _means(graph, data, updates, target)
    # Sums may overflow where means do not, so each value is split by its group's count first.
    wide = "uint64" if data.dtype == "uint64" else "int64"
    counts = _counts(graph, data, updates, target, wide)
    f = Formula(updates.shape)
    theirs = graph.compute(f, f.read(counts, target(f)))
    parts = [_divided(graph, graph.cast(data, wide), counts), _divided(graph, graph.cast(updates, wide), theirs)]
    quotients, rests = (_scattered(graph, ours, others, target, "add") for ours, others in zip(*parts, strict=True))
    return graph.cast(graph.apply("add", quotients, graph.apply("div", rests, counts)), data.dtype)


def _counts(graph: Graph, data: View, updates: View, target: _Target, dtype: str) -> View:
    one = graph.literal(1, dtype)
    return _scattered(graph, one.broadcast(data.shape), one.broadcast(updates.shape), target, "add")


def _means(graph: Graph, data: View, updates: View, target: _Target) -> View:
    return graph.apply(
        "div", _scattered(graph, data, updates, target, "add"), _counts(graph, data, updates, target, data.dtype)
    )


def _divided(graph: Graph, x: View, count: View) -> tuple[View, View]:
    """The quotient, rounded down, and the remainder."""
    quotient = graph.apply("div", x, count)
    quotient = graph.apply("pick", x, graph.apply("mul", quotient, count), graph.apply("sub", quotient, 1), quotient)
    return quotient, graph.apply("sub", x, graph.apply("mul", quotient, count))


@operator("Scatter", "ScatterElements")
def scatter_elements(call: Call) -> View:
    data, wanted, updates = call.input(0), call.input(1), call.input(2)
    require_shape(call, updates, wanted.shape, "updates")
    return _reduced(call, data, updates, lambda f: element_index(call, f, data, wanted))


@operator("ScatterND")
def scatter_nd(call: Call) -> View:
    data, wanted, updates = call.input(0), call.input(1), call.input(2)
    require_shape(call, updates, tuple_shape(call, data, wanted, 0), "updates")
    return _reduced(call, data, updates, lambda f: tuple_index(f, data, wanted, 0))


@operator("TensorScatter")
def tensor_scatter(call: Call) -> View:
    """Each element of the cache looks for its own update, so all are written at once."""
    graph, cache, updates = call.graph, call.input(0), call.input(1)
    dim, mode = call.dim(call.attribute("axis", int, -2), cache.rank), call.attribute("mode", str, "linear")
    call.require(dim > 0 and updates.rank == cache.rank, "the axis must not be the batch, and the ranks must agree")
    call.require(mode in ("linear", "circular"), f"mode {mode!r} is unknown")
    size, count = cache.shape[dim], updates.shape[dim]
    starts = call.optional(2) or graph.literal(0, "int64").broadcast(cache.shape[:1])
    require_shape(call, updates, replaced(cache.shape, dim, count), "update")
    require_shape(call, starts, cache.shape[:1], "write indices")
    call.require(count <= size, "the update is longer than the cache")
    if 0 in updates.shape:
        return cache
    f = Formula(cache.shape)
    start = f.cast(f.read(starts, f.index[:1]), "int64")
    if mode == "linear":
        offset = f.index[dim] - strict_index(f, start, size - count + 1)
    else:
        laps = f.apply("mul", f.apply("div", start, f.position(size)), f.position(size))
        offset = (f.index[dim] + size - f.index_from(f.apply("sub", start, laps), size)) % size
    source = clamped(offset, count)
    written = f.apply("equal", f.position(offset), f.position(source))
    return graph.compute(f, f.apply("select", written, f.read(updates, replaced(f.index, dim, source)), f.read(cache)))


@operator("MaxUnpool")
def max_unpool(call: Call) -> View:
    x, wanted, kernel = call.input(0), call.input(1), call.ints("kernel_shape")
    call.require(x.rank >= 3, "the input needs 3 or more dimensions")
    require_shape(call, wanted, x.shape, "indices")
    strides, _, pads, _ = steps(call, x.rank - 2, kernel)
    sides = zip(x.shape[2:], strides, kernel, pads, pads[len(kernel) :], strict=False)
    shape = [
        *x.shape[:2],
        *((size - 1) * stride + taps - before - after for size, stride, taps, before, after in sides),
    ]
    shape = list(call.known_sizes(2)) if call.optional(2) else shape
    check_size(shape)
    for holds in (len(shape) == x.rank, *(size >= 0 for size in shape)):
        call.require(holds, f"{shape} is not a shape of {x.rank} dimensions")
    zeros = call.graph.literal(0, x.dtype).broadcast([product(shape)])
    flat = _scattered(
        call.graph, zeros, x, lambda f: f.index[:1] if 0 in x.shape else [strict_index(f, f.read(wanted), zeros.size)]
    )
    return flat.reshaped(shape)
