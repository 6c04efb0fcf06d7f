"""Operators that only move elements. Most are views, and cost no kernel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from buildtc.artifacts.expressions import Expr, maximum, minimum
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph, broadcast_shape, check_size
from buildtc.graph.views import View, whole

_MOST_JOINED = 64  # Tensors that one kernel concatenates. An OpenCL kernel may have only 128 parameters.


@operator("Identity")
def identity(call: Call) -> View:
    return call.input()


@operator("Dropout")
def dropout(call: Call) -> View:
    call.attribute("ratio", float, 0.5)
    call.attribute("seed", int, 0)
    call.optional(1)
    training = call.optional(2) and call.known(2).any()
    call.require(not training, "training mode is not supported. Export the model in evaluation mode")
    return call.input()


def _reshape(call: Call, shape: Sequence[int]) -> View:
    x = call.input()
    check_size(shape)
    fits = prod(shape) == prod(x.shape) and all(extent >= 0 for extent in shape)
    call.require(fits, f"{prod(x.shape)} elements do not make the shape {list(shape)}")
    return call.graph.affine(x).reshaped(shape)


@operator("Reshape")
def reshape(call: Call) -> View:
    x, shape = call.input(), list(call.known_ints(1))
    check_size(shape)
    if not call.attribute("allowzero", int, 0):
        shape = [x.shape[dim] if extent == 0 and dim < x.rank else extent for dim, extent in enumerate(shape)]
    if shape.count(-1) == 1 and prod(shape) < 0 and prod(x.shape) % prod(shape) == 0:
        shape[shape.index(-1)] = prod(x.shape) // -prod(shape)
    return _reshape(call, shape)


@operator("Flatten")
def flatten(call: Call) -> View:
    shape, axis = call.input().shape, call.attribute("axis", int, 1)
    call.require(abs(axis) <= len(shape), f"axis {axis} is out of range for {len(shape)} dimensions")
    return _reshape(call, [prod(shape[:axis]), prod(shape[axis:])])


@operator("Squeeze")
def squeeze(call: Call) -> View:
    shape = call.input().shape
    ones = [dim for dim, extent in enumerate(shape) if extent == 1]
    dims = call.dims(call.moved_ints("axes", 13, 1, default=ones), len(shape))
    call.require(set(dims) <= set(ones), "only dimensions of size 1 can be squeezed")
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
    x, wanted = call.input(), call.known_ints(1)
    check_size(wanted)
    call.require(all(extent >= 0 for extent in wanted), "the shape must not be negative")
    return x.broadcast(broadcast_shape(x.shape, wanted))


@operator("Slice")
def slice_(call: Call) -> View:
    x, starts, ends = call.input(), call.moved_ints("starts", 10, 1), call.moved_ints("ends", 10, 2)
    dims = call.dims(call.moved_ints("axes", 10, 3, default=range(len(starts))), x.rank)
    steps = call.moved_ints("steps", 10, 4, default=[1] * len(starts))
    call.require(len(starts) == len(ends) == len(dims) == len(steps), "starts, ends, axes and steps differ in length")
    call.require(all(steps), "a step must not be 0")
    for dim, start, end, step in zip(dims, starts, ends, steps, strict=True):
        # Python's rule, but that a start before the beginning is the first element, whatever the direction.
        chosen = range(x.shape[dim])[max(start, -x.shape[dim]) : end : step]
        x = x.sliced(dim, chosen.start, len(chosen), step)
    return x


@operator("Split")
def split(call: Call) -> list[View]:
    x, count = call.input(), len(call.operation.outputs)
    dim = call.dim(call.attribute("axis", int, 0), x.rank)
    call.require(call.attribute("num_outputs", int, count) == count, "num_outputs is not the number of outputs")
    each = -(-x.shape[dim] // count)
    sizes = call.moved_ints("split", 13, 1, default=[each] * (count - 1) + [x.shape[dim] - each * (count - 1)])
    fits = len(sizes) == count and min(sizes) >= 0 and sum(sizes) == x.shape[dim]
    call.require(fits, f"{list(sizes)} does not split {x.shape[dim]} elements into {count} outputs")
    return [x.sliced(dim, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]


@operator("Gather")
def gather(call: Call) -> View:
    x, wanted = call.input(), call.known(1)
    dim = call.dim(call.attribute("axis", int, 0), x.rank)
    size, picks = x.shape[dim], wanted.reshape(-1).tolist()
    call.require(wanted.dtype.kind == "i" and all(-size <= p < size for p in picks), "an index is out of range")
    shape = (*x.shape[:dim], *wanted.shape, *x.shape[dim + 1 :])
    check_size(shape)
    if (value := call.graph.value(x)) is not None:
        return call.graph.literal(value.take(wanted, dim), x.dtype)
    picks = [pick % size for pick in picks] or [0]
    step = picks[1] - picks[0] if len(picks) > 1 else 1
    evenly_spaced = picks == [picks[0] + step * number for number in range(len(picks))]
    call.require(evenly_spaced, "only evenly spaced indices are supported")
    return call.graph.affine(x).sliced(dim, picks[0], wanted.size, step).reshaped(shape)


@operator("Concat")
def concat(call: Call) -> View:
    views = call.inputs()
    dim = call.dim(call.attribute("axis", int), views[0].rank)
    others = {(view.rank, view.shape[:dim], view.shape[dim + 1 :]) for view in views}
    call.require(len(others) == 1, f"the shapes must be equal outside dimension {dim}")
    return _joined(call.graph, views, dim)


def _joined(graph: Graph, views: Sequence[View], dim: int) -> View:
    if len(views) > _MOST_JOINED:
        views = [view for view in views if view.shape[dim]] or views[:1]
        parts = [_joined(graph, views[n : n + _MOST_JOINED], dim) for n in range(0, len(views), _MOST_JOINED)]
        return _joined(graph, parts, dim)
    pieces, size = [], 0
    for view in views:
        pieces.append(([size * (other == dim) for other in range(view.rank)], view))
        size += view.shape[dim]
    return graph.assemble([*views[0].shape[:dim], size, *views[0].shape[dim + 1 :]], pieces)


def padded(graph: Graph, x: View, before: Sequence[int], after: Sequence[int], fill: View) -> View:
    """The input, and around it a slab of `fill` for each side of each dimension."""
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    pieces: list[tuple[Sequence[int], View]] = [(before, x)]
    for dim in range(x.rank):
        for start, size in ((0, before[dim]), (before[dim] + x.shape[dim], after[dim])):
            corner = [*before[:dim], start] + [0] * (x.rank - dim - 1)
            pieces.append((corner, fill.broadcast([*x.shape[:dim], size, *shape[dim + 1 :]])))
    return graph.assemble(shape, pieces)


@operator("Pad")
def pad(call: Call) -> View:
    graph, x, pads = call.graph, call.input(), call.moved_ints("pads", 11, 1)
    dims = call.dims(call.known_ints(3) if call.optional(3) else range(x.rank), x.rank)
    call.require(len(pads) == 2 * len(dims), f"pads must have {2 * len(dims)} entries")
    before, after = [0] * x.rank, [0] * x.rank
    for dim, first, last in zip(dims, pads, pads[len(dims) :], strict=False):
        kept = x.shape[dim] + min(first, 0) + min(last, 0)  # A negative pad crops.
        call.require(kept > 0, "the pads leave nothing of the input")
        x, before[dim], after[dim] = x.sliced(dim, max(-first, 0), kept), max(first, 0), max(last, 0)
    mode = call.attribute("mode", str, "constant")
    call.require(mode in ("constant", "edge", "reflect", "wrap"), f"mode {mode!r} is unknown")
    fill = call.optional(2) or graph.literal(call.attribute("value", float, 0.0), x.dtype)
    call.require(set(fill.shape) <= {1}, "the value must be a scalar")
    if not any(before + after):
        return x
    if mode == "constant":
        return padded(graph, x, before, after, fill.reshaped([]))
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    sources = zip(whole(shape), before, x.shape, strict=True)
    return graph.affine(x).mapped(shape, [_source(mode, i - start, size) for i, start, size in sources])


def _source(mode: str, position: Expr, size: int) -> Expr:
    """The element that a position outside `range(size)` repeats."""
    if mode == "wrap":
        return position % size
    if mode == "edge" or size == 1 or (position.low >= 0 and position.high < size):
        return minimum(maximum(position, 0), size - 1)
    folded = position % (2 * size - 2)
    return minimum(folded, folded * -1 + (2 * size - 2))
