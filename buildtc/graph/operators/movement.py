"""Operators that only move elements. Most are views, and cost no kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from buildtc.artifacts.expressions import Dim, Expr, as_dim, ceil_div, maximum, minimum, product, same
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.places import clamped, replaced
from buildtc.graph.primitives import Graph, check_size
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Guard

_DEEPEST_VIEW = 1  # Levels of division in an index map. A deeper one costs more than a copy.
_LONGEST_SIGNED = 40  # Characters of a run-time position and its size, up to which both signs are served.
_MOST_JOINED = 64  # Tensors that one kernel concatenates. An OpenCL kernel may have only 128 parameters.


@operator("Identity")
def identity(call: Call) -> View:
    return call.input()


def _reshape(call: Call, shape: Sequence[Dim]) -> View:
    x = call.input()
    check_size(shape)
    message = f"{x.size} elements do not make the shape {list(shape)}"
    for extent in shape:
        call.require(extent >= 0, message)
    call.require(same(product(shape), x.size), message)
    reshaped = x.reshaped(shape)
    return reshaped if reshaped.depth <= _DEEPEST_VIEW or not x.depth else call.graph.copy(x).reshaped(shape)


@operator("Reshape")
def reshape(call: Call) -> View:
    x, shape = call.input(), list(call.known_sizes(1))
    check_size(shape)
    if not call.attribute("allowzero", int, 0):
        shape = [x.shape[dim] if extent == 0 and dim < x.rank else extent for dim, extent in enumerate(shape)]
    for dim, extent in enumerate(shape):  # What 0 and -1 mean must be settled now.
        settled = isinstance(extent, int) or (x.shape[dim : dim + 1] == (extent,) and -1 not in shape)
        call.require(settled or extent > 0, "a size that is known only at run time must be positive")
    if shape.count(-1) == 1 and all(not isinstance(extent, int) or extent > 0 or extent == -1 for extent in shape):
        ours, theirs = list(x.shape), [extent for extent in shape if extent != -1]
        for extent in [extent for extent in theirs if isinstance(extent, Expr)]:
            if extent in ours:
                ours.remove(extent)
                theirs.remove(extent)
        rest = as_dim(product(ours) // product(theirs))
        shape[shape.index(-1)] = rest if isinstance(rest, Expr) or rest * product(theirs) == product(ours) else -1
    return _reshape(call, shape)


@operator("Flatten")
def flatten(call: Call) -> View:
    shape, axis = call.input().shape, call.attribute("axis", int, 1)
    call.require(abs(axis) <= len(shape), f"axis {axis} is out of range for {len(shape)} dimensions")
    return _reshape(call, [product(shape[:axis]), product(shape[axis:])])


@operator("Squeeze")
def squeeze(call: Call) -> View:
    shape = call.input().shape
    dims = call.dims(call.moved_ints("axes", 13, 1, default=[]), len(shape))
    for extent in (extent for extent in shape if not dims and isinstance(extent, Expr)):
        call.require(extent > 1, "with no axes given, a run-time size of 1 would change the rank. Give the axes")
    dims = dims or [dim for dim, extent in enumerate(shape) if extent == 1]
    for dim in dims:
        call.require(same(shape[dim], 1), "only dimensions of size 1 can be squeezed")
    return _reshape(call, [extent for dim, extent in enumerate(shape) if dim not in dims])


@operator("Unsqueeze")
def unsqueeze(call: Call) -> View:
    shape, axes = list(call.input().shape), call.moved_ints("axes", 13, 1)
    for dim in sorted(call.dims(axes, len(shape) + len(axes))):
        shape.insert(dim, 1)
    return _reshape(call, shape)


@operator("Transpose")
def transpose(call: Call) -> View:
    x = call.input()
    order = call.ints("perm", range(x.rank)[::-1])
    call.require(sorted(order) == list(range(x.rank)), f"perm {list(order)} is no permutation of the dimensions")
    return x.transposed(order)


@operator("Expand")
def expand(call: Call) -> View:
    x, wanted = call.input(), call.known_sizes(1)
    check_size(wanted)
    for extent in wanted:
        call.require(extent >= 0, "the shape must not be negative")
    return x.broadcast(call.graph.broadcast_shape(x.shape, wanted))


@operator("Slice")
def slice_(call: Call) -> View:
    x, starts, ends = call.input(), call.moved_sizes("starts", 10, 1), call.moved_sizes("ends", 10, 2)
    dims = call.dims(call.moved_ints("axes", 10, 3, default=range(len(starts))), x.rank)
    steps = call.moved_ints("steps", 10, 4, default=[1] * len(starts))
    call.require(len(starts) == len(ends) == len(dims) == len(steps), "starts, ends, axes and steps differ in length")
    call.require(all(steps), "a step must not be 0")
    for dim, start, end, step in zip(dims, starts, ends, steps, strict=True):
        size, sizes = x.shape[dim], call.graph.sizes
        start, end = _from_start(call, start, size), _from_start(call, end, size)
        for known in (end, size):
            sizes.prefer(known)
        if step > 0:  # Each size appears as seldom as it can, since the next slice nests this one's count.
            first, span = maximum(start, 0), reduce(minimum, (end - start, size, end, size - start))
        else:
            first = minimum(maximum(start, 0), size - 1)
            span = minimum(first - end, first + 1)
        count = sizes.simplest(maximum(ceil_div(span, abs(step)), 0))
        x = x.sliced(dim, first if count != 0 else 0, count, step if abs(step) < 2**31 else 1)
    return x


def _from_start(call: Call, position: Dim, size: Dim) -> Dim:
    """A negative position counts from the end."""
    negative = minimum(maximum(-position, 0), 1)
    if negative.terms and len(repr((position, size))) > _LONGEST_SIGNED:
        call.require(position >= 0, "a position that is known only at run time must not be negative")
        return position
    return as_dim(position + negative * size)


@operator("Split")
def split(call: Call) -> list[View]:
    x, count = call.input(), len(call.operation.outputs)
    dim = call.dim(call.attribute("axis", int, 0), x.rank)
    call.require(call.attribute("num_outputs", int, count) == count, "num_outputs is not the number of outputs")
    each = ceil_div(x.shape[dim], count)
    sizes = call.moved_sizes("split", 13, 1, default=[each] * (count - 1) + [x.shape[dim] - each * (count - 1)])
    for holds in (len(sizes) == count, same(sum(sizes), x.shape[dim]), *(size >= 0 for size in sizes)):
        call.require(holds, f"{list(sizes)} does not split {x.shape[dim]} elements into {count} outputs")
    return [x.sliced(dim, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]


@operator("Gather")
def gather(call: Call) -> View:
    graph, x, wanted = call.graph, call.input(), call.input(1)
    dim = call.dim(call.attribute("axis", int, 0), x.rank)
    size, shape = x.shape[dim], (*x.shape[:dim], *wanted.shape, *x.shape[dim + 1 :])
    check_size(shape)
    call.require(wanted.dtype.startswith("int"), "the indices must be integers")
    if (known := graph.value(wanted)) is not None:
        picks = [_from_start(call, as_dim(pick), size) for pick in known.reshape(-1).tolist()]
        for pick in dict.fromkeys(picks):
            for holds in (pick >= 0, pick < size):
                call.require(holds, "an index is out of range")
        if (value := graph.value(x)) is not None and known.dtype != object:
            return graph.literal(value.take(known, dim), x.dtype)
        step = as_dim(picks[1] - picks[0]) if len(picks) > 1 else 1
        if isinstance(step, int) and all(pick == picks[0] + step * n for n, pick in enumerate(picks)):
            return graph.affine(x).sliced(dim, picks[0] if picks else 0, len(picks), step).reshaped(shape)
    f = Formula(shape)
    row = f.index_from(f.read(wanted, f.index[dim : dim + wanted.rank]), size)
    return graph.compute(f, f.read(x, [*f.index[:dim], row, *f.index[dim + wanted.rank :]]))


@operator("Concat")
def concat(call: Call) -> View:
    views = call.inputs()
    dim = call.dim(call.attribute("axis", int), views[0].rank)
    call.require(len({view.rank for view in views}) == 1, "the inputs must have the same number of dimensions")
    for other in (other for other in range(views[0].rank) if other != dim):
        sizes = list(dict.fromkeys(view.shape[other] for view in views))
        for size in sizes[1:]:
            call.require(same(size, sizes[0]), f"the shapes must be equal outside dimension {dim}")
    return joined(call.graph, views, dim)


def joined(graph: Graph, views: Sequence[View], dim: int) -> View:
    if len(views) > _MOST_JOINED:
        views = [view for view in views if view.shape[dim] != 0] or views[:1]
        parts = [joined(graph, views[n : n + _MOST_JOINED], dim) for n in range(0, len(views), _MOST_JOINED)]
        return joined(graph, parts, dim)
    pieces = []
    size: Dim = 0
    for view in views:
        pieces.append(([size * (other == dim) for other in range(view.rank)], view))
        size += view.shape[dim]
    return graph.assemble(replaced(views[0].shape, dim, graph.sizes.simplest(size)), pieces)


def padded(graph: Graph, x: View, before: Sequence[Dim], after: Sequence[Dim], fill: View) -> View:
    """The input, and around it a slab of `fill` for each side of each dimension."""
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    pieces: list[tuple[Sequence[Dim], View]] = [(before, x)]
    for dim in range(x.rank):
        for start, size in ((0, before[dim]), (before[dim] + x.shape[dim], after[dim])):
            corner = [*before[:dim], start] + [0] * (x.rank - dim - 1)
            pieces.append((corner, fill.broadcast([*x.shape[:dim], size, *shape[dim + 1 :]])))
    return graph.assemble(shape, pieces)


@operator("Pad")
def pad(call: Call) -> View:
    graph, x, pads = call.graph, call.input(), call.moved_sizes("pads", 11, 1)
    dims = call.dims(call.known_ints(3) if call.optional(3) else range(x.rank), x.rank)
    call.require(len(pads) == 2 * len(dims), f"pads must have {2 * len(dims)} entries")
    mode = call.attribute("mode", str, "constant")
    call.require(mode in ("constant", "edge", "reflect", "wrap"), f"mode {mode!r} is unknown")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for dim, first, last in zip(dims, pads, pads[len(dims) :], strict=False):
        kept = x.shape[dim] + minimum(first, 0) + minimum(last, 0)  # A negative pad crops.
        if mode == "constant" and (kept < 0).decide():  # It crops the other side's padding too.
            before[dim] = x.shape[dim] + first + last
            call.require(before[dim] >= 0, "the pads make a size negative")
            x = x.sliced(dim, 0, 0)
            continue
        call.require(kept >= int(mode != "constant" and (first, last) != (0, 0)), "the pads leave nothing of the input")
        x = x.sliced(dim, maximum(-first, 0), kept)
        before[dim], after[dim] = as_dim(maximum(first, 0)), as_dim(maximum(last, 0))
    fill = call.optional(2) or graph.literal(call.attribute("value", float, 0.0), x.dtype)
    call.require(set(fill.shape) <= {1}, "the value must be a scalar")
    if all(size == 0 for size in before + after):
        return x
    if mode == "constant":
        return padded(graph, x, before, after, fill.reshaped([]))
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    if 0 in shape:
        return graph.tensor(shape, x.dtype)
    sources = zip(whole(shape), before, x.shape, strict=True)
    return graph.affine(x).mapped(shape, [_source(mode, i - start, size) for i, start, size in sources])


def _source(mode: str, position: Expr, size: Dim) -> Expr:
    """The element that a position outside `range(size)` repeats."""
    if mode == "wrap":
        return position % size
    if mode == "edge" or size == 1 or Guard(position, size).always:
        return clamped(position, size)
    period = maximum(2 * size - 2, 1)
    return minimum(position % period, period - position % period)
