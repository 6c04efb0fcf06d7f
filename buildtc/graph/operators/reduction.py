"""Reductions over whole dimensions, and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Reduction, axes_of

# A running float32 sum drifts as it grows, so a longer one is taken as a sum of sums.
_LONGEST_SUM = 4096


def _reduce(graph: Graph, combine: str, x: View, dims: Sequence[int]) -> View:
    """The reduced dimensions stay, with one element."""
    dims = [dim for dim in dims if x.shape[dim] != 1]
    if not dims:
        return x
    shape = [1 if dim in dims else extent for dim, extent in enumerate(x.shape)]
    x = graph.affine(x)
    if combine == "add" and prod(x.shape[dim] for dim in dims) > _LONGEST_SUM:
        if len(dims) == 1:
            return _sum_in_blocks(graph, x, dims[0], shape)
        return _reduce(graph, combine, _reduce(graph, combine, x, dims[:1]), dims[1:])
    reduced = dict(zip(dims, axes_of([x.shape[dim] for dim in dims], "r"), strict=True))
    index = [reduced[dim].index if dim in reduced else i for dim, i in enumerate(whole(shape))]
    return graph.reduce(shape, Reduction(combine, tuple(reduced.values()), (x.at(index),)))


def _sum_in_blocks(graph: Graph, x: View, dim: int, shape: Sequence[int]) -> View:
    count, left_over = divmod(x.shape[dim], _LONGEST_SUM)
    split = [*x.shape[:dim], count, _LONGEST_SUM, *x.shape[dim + 1 :]]
    blocks = x.sliced(dim, 0, count * _LONGEST_SUM).reshaped(split)
    total = _reduce(graph, "add", _reduce(graph, "add", blocks, [dim + 1]), [dim]).reshaped(shape)
    if not left_over:
        return total
    return graph.apply("add", total, _reduce(graph, "add", x.sliced(dim, count * _LONGEST_SUM, left_over), [dim]))


def _mean(graph: Graph, x: View, dims: Sequence[int]) -> View:
    return graph.apply("div", _reduce(graph, "add", x, dims), prod(x.shape[dim] for dim in dims))


@operator("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def reduce(call: Call) -> View:
    x, kind = call.input(), call.operation.op_type.removeprefix("Reduce").lower()
    axes = call.moved_ints("axes", 13 if kind == "sum" else 18, 1, default=[])
    if not call.attribute("noop_with_empty_axes", int, 0) and not axes:
        axes = tuple(range(x.rank))
    dims = sorted(call.dims(axes, x.rank))
    if kind == "mean":
        result = _mean(call.graph, x, dims)
    else:
        result = _reduce(call.graph, "add" if kind == "sum" else kind, x, dims)
    if call.attribute("keepdims", int, 1):
        return result
    return result.reshaped([extent for dim, extent in enumerate(x.shape) if dim not in dims])


@operator("GlobalAveragePool")
def global_average_pool(call: Call) -> View:
    return _mean(call.graph, call.input(), range(2, call.input().rank))


@operator("GlobalMaxPool")
def global_max_pool(call: Call) -> View:
    return _reduce(call.graph, "max", call.input(), range(2, call.input().rank))


@operator("Softmax")
def softmax(call: Call) -> View:
    graph, x = call.graph, call.input()
    dim = call.dim(call.attribute("axis", int, -1 if call.opset >= 13 else 1), x.rank)
    dims = [dim] if call.opset >= 13 else range(dim, x.rank)  # Older opsets flatten from the axis on.
    powers = graph.apply("exp", graph.apply("sub", x, _reduce(graph, "max", x, dims)))
    return graph.apply("div", powers, _reduce(graph, "add", powers, dims))
