"""Reductions over whole dimensions, and softmax."""

from __future__ import annotations

from collections.abc import Sequence

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import Dim, as_dim, bound, ceil_div, minimum, product
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Reduction, axes_of

# A running float32 sum drifts as it grows, so a longer one is taken as a sum of sums.
_LONGEST_SUM = 4096


def reduced(graph: Graph, combine: str, x: View, dims: Sequence[int]) -> View:
    """The reduced dimensions stay, with one element."""
    dims = [dim for dim in dims if x.shape[dim] != 1]
    if not dims:
        return x
    shape = [1 if dim in dims else extent for dim, extent in enumerate(x.shape)]
    if combine == "add" and is_float(x.dtype) and bound(product(x.shape[dim] for dim in dims)) > _LONGEST_SUM:
        if len(dims) == 1:
            return _sum_in_blocks(graph, x, dims[0], shape)
        return reduced(graph, combine, reduced(graph, combine, x, dims[:1]), dims[1:])
    axes = dict(zip(dims, axes_of([x.shape[dim] for dim in dims], "r"), strict=True))
    index = [axes[dim].index if dim in axes else i for dim, i in enumerate(whole(shape))]
    return graph.reduce(shape, x.dtype, Reduction(combine, tuple(axes.values()), (x.at(index),)))


def _sum_in_blocks(graph: Graph, x: View, dim: int, shape: Sequence[Dim]) -> View:
    size = x.shape[dim]
    if size % _LONGEST_SUM != 0:  # Zeros fill the last block.
        f = Formula([ceil_div(n, _LONGEST_SUM) * _LONGEST_SUM if d == dim else n for d, n in enumerate(x.shape)])
        inside = f.read(x, [minimum(i, size - 1) if d == dim else i for d, i in enumerate(f.index)])
        x = graph.compute(f, f.apply("select", f.apply("less", f.position(f.index[dim]), f.position(size)), inside, 0))
    blocks = x.reshaped([*x.shape[:dim], x.shape[dim] // _LONGEST_SUM, _LONGEST_SUM, *x.shape[dim + 1 :]])
    return reduced(graph, "add", reduced(graph, "add", blocks, [dim + 1]), [dim]).reshaped(shape)


def mean(graph: Graph, x: View, dims: Sequence[int]) -> View:
    total = reduced(graph, "add", x, dims)
    f, count = Formula(total.shape), as_dim(product(x.shape[dim] for dim in dims))
    return graph.compute(
        f, f.apply("div", f.read(total), count if isinstance(count, int) else f.cast(f.position(count), x.dtype))
    )


@operator("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def reduce(call: Call) -> View:
    x, kind = call.input(), call.operation.op_type.removeprefix("Reduce").lower()
    axes = call.moved_ints("axes", 13 if kind == "sum" else 18, 1, default=[])
    if not call.attribute("noop_with_empty_axes", int, 0) and not axes:
        axes = tuple(range(x.rank))
    dims = sorted(call.dims(axes, x.rank))
    if kind == "mean":
        result = mean(call.graph, x, dims)
    else:
        result = reduced(call.graph, "add" if kind == "sum" else kind, x, dims)
    if call.attribute("keepdims", int, 1):
        return result
    return result.reshaped([extent for dim, extent in enumerate(x.shape) if dim not in dims])


@operator("GlobalAveragePool")
def global_average_pool(call: Call) -> View:
    return mean(call.graph, call.input(), range(2, call.input().rank))


@operator("GlobalMaxPool")
def global_max_pool(call: Call) -> View:
    return reduced(call.graph, "max", call.input(), range(2, call.input().rank))


@operator("Softmax")
def softmax(call: Call) -> View:
    graph, x = call.graph, call.input()
    dim = call.dim(call.attribute("axis", int, -1 if call.opset >= 13 else 1), x.rank)
    dims = [dim] if call.opset >= 13 else range(dim, x.rank)  # Older opsets flatten from the axis on.
    powers = graph.apply("exp", graph.apply("sub", x, reduced(graph, "max", x, dims)))
    return graph.apply("div", powers, reduced(graph, "add", powers, dims))
