"""Operators that depend on the order along one dimension: running totals, and the k best."""

from __future__ import annotations

from math import isqrt

from buildtc.artifacts.dtypes import ITEM_BYTES, is_float, stored_as, value_range
from buildtc.artifacts.expressions import Dim, Expr, bound, ceil_div, maximum, minimum
from buildtc.graph.formula import Formula, Value
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.places import replaced
from buildtc.graph.operators.reduction import reduced
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View
from buildtc.kernels.scalar import identity

# Below these, choosing blocks first saves less than its extra kernels cost.
_SMALLEST_BLOCK, _SHORTEST_BLOCKED = 4, 1024


@operator("CumSum", "CumProd")
def cumulative(call: Call) -> View:
    graph, x, axis = call.graph, call.numbers(), call.known_ints(1)
    call.require(len(axis) == 1, "the axis must be one number")
    dim, combine = call.dim(axis[0], x.rank), "add" if call.operation.op_type == "CumSum" else "mul"
    exclusive, backwards = (bool(call.attribute(name, int, 0)) for name in ("exclusive", "reverse"))
    size, result, f = x.shape[dim], graph.tensor(x.shape, x.dtype), Formula(x.shape)

    def back(steps: int) -> tuple[Expr, ...]:
        position = maximum(f.index[dim] - steps, 0)
        return replaced(f.index, dim, size - 1 - position if backwards else position)

    term = f.read(x, back(exclusive))
    first = f.constant(identity(combine, x.dtype), x.dtype) if exclusive else term
    is_first = f.apply("equal", f.position(f.index[dim]), 0)
    total = f.apply("select", is_first, first, f.apply(combine, f.read(result, back(1)), term))
    return graph.in_order(result, [f.nest(total, result.at(back(0)))])


def _keys(graph: Graph, x: View, largest: bool) -> View:
    """Integers that are smallest for the best elements. NaN counts as the largest value. After each row comes one
    more key, which no other loses to, and which every index past the end reads."""
    size = x.shape[-1]
    f = Formula([*x.shape[:-1], size + 1])
    key = value = f.read(x, [*f.index[:-1], minimum(f.index[-1], size - 1)])
    dtype = f"int{8 * ITEM_BYTES[stored_as(x.dtype)]}" if is_float(x.dtype) else x.dtype
    least, greatest = value_range(dtype)
    if is_float(x.dtype):
        size_bits = f.apply("bitcast", f.apply("abs", value), dtype=dtype)
        key = f.apply("select", f.apply("less", value, 0), f.apply("sub", 0, size_bits), size_bits)
        key = f.apply("select", f.apply("equal", value, value), key, greatest)
    if largest:
        key = f.apply("xor", key, least + greatest)
    return graph.compute(
        f, f.apply("select", f.apply("less", f.position(f.index[-1]), f.position(size)), key, greatest)
    )


def _merged(graph: Graph, keys: View, lists: View, count: Dim, length: int) -> View:
    """Merges sorted lists of indices in pairs, and keeps the first `length` of each. Every element of the result
    finds by bisection how many of those before it come from the left list. Ties go to the left."""
    f = Formula([*lists.shape[:-2], count, length])
    *outer, pair, place = f.index
    have = int(lists.shape[-1])

    def entry(side: int, position: Value) -> tuple[Value, Value]:
        row = minimum(2 * pair + side, lists.shape[-2] - 1)
        index = f.read(lists, [*outer, row, f.index_from(position, have, checked=False)])
        return index, f.read(keys, [*outer, f.index_from(index, keys.shape[-1], checked=False)])

    here, left, most = f.position(place), f.position(maximum(place - have, 0)), f.position(minimum(place, have))
    for bit in reversed(range(min(have, length - 1).bit_length())):
        more = f.apply("add", left, 1 << bit)
        (_, ours), (_, theirs) = entry(0, f.apply("sub", more, 1)), entry(1, f.apply("sub", here, more))
        fits = f.apply("and", f.apply("less_equal", more, most), f.apply("less_equal", ours, theirs))
        left = f.apply("select", fits, more, left)
    right = f.apply("sub", here, left)
    (first, ours), (second, theirs) = entry(0, left), entry(1, right)
    wins = f.apply("or", f.apply("less_equal", have, right), f.apply("less_equal", ours, theirs))
    return graph.compute(f, f.apply("select", f.apply("and", f.apply("less", left, have), wins), first, second))


def _sorted(graph: Graph, keys: View, k: int) -> View:
    """The indices of the k least keys: a stable merge sort that drops, in each round, all but the first k."""
    size, f = keys.shape[-1] - 1, Formula([keys.shape[-1], 1])
    lists, width = graph.compute(f, f.position(f.index[0])).broadcast([*keys.shape, 1]), 1
    while width < bound(size):
        width *= 2  # Until the last round, a list of indices past the end follows, as a partner for an odd one.
        lists = _merged(graph, keys, lists, ceil_div(size, width) + 1 if width < bound(size) else 1, min(width, k))
    return lists.sliced(lists.rank - 2, 0, 1).reshaped([*keys.shape[:-1], lists.shape[-1]])


def _best(graph: Graph, keys: View, k: int) -> View:
    """As `_sorted`. The k least keys lie in the k blocks with the least minima, so a long row sorts only those."""
    *outer, end = keys.shape
    block = isqrt(bound(end) // k)
    if block < _SMALLEST_BLOCK or bound(end) < _SHORTEST_BLOCKED:
        return _sorted(graph, keys, k)
    f = Formula([*outer, ceil_div(end - 1, block) * block])
    blocks = graph.compute(f, f.read(keys, [*f.index[:-1], minimum(f.index[-1], end - 1)]))
    minima = reduced(graph, "min", blocks.reshaped([*outer, f.shape[-1] // block, block]), [keys.rank])
    chosen = _sorted(graph, _keys(graph, minima.reshaped(minima.shape[:-1]), False), k)
    chosen = _picked(graph, chosen, _sorted(graph, _keys(graph, chosen, False), k))  # In order, for the ties.
    f = Formula([*outer, k * block])
    start = f.apply("mul", f.read(chosen, [*f.index[:-1], f.index[-1] // block]), block)
    places = graph.compute(f, f.apply("add", start, f.position(f.index[-1] % block)))
    return _picked(graph, places, _sorted(graph, _keys(graph, _picked(graph, keys, places), False), k))


def _picked(graph: Graph, x: View, places: View, dim: int = -1) -> View:
    f, dim = Formula(places.shape), dim % x.rank
    return graph.compute(
        f, f.read(x, replaced(f.index, dim, f.index_from(f.read(places), x.shape[dim], checked=False)))
    )


@operator("TopK")
def top_k(call: Call) -> list[View]:
    graph, x = call.graph, call.numbers()
    dim, largest = call.dim(call.attribute("axis", int, -1), x.rank), bool(call.attribute("largest", int, 1))
    call.attribute("sorted", int, 1)
    given = call.known_sizes(1) if call.opset >= 10 else (call.attribute("k", int),)
    call.require(len(given) == 1, "k must be one number")
    k, size = given[0], x.shape[dim]
    for holds in (k >= 0, k <= size):
        call.require(holds, f"k must be from 0 to {size}")
    f = Formula(replaced(x.shape, dim, k))
    if 0 in f.shape:
        return [graph.tensor(f.shape, dtype) for dtype in (x.dtype, "int64")]
    call.require(size > 0, "the axis must not be empty")
    keys = _keys(graph, x.transposed([*range(dim), *range(dim + 1, x.rank), dim]), largest)
    best = _best(graph, keys, bound(k)).mapped(f.shape, [*f.index[:dim], *f.index[dim + 1 :], f.index[dim]])
    return [_picked(graph, x, best, dim), best]
