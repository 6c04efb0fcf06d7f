"""Reductions over whole dimensions, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import Dim, as_dim, bound, ceil_div, maximum, minimum, product
from buildtc.graph.float_sizes import producer
from buildtc.graph.formula import Formula
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Access, Reduction, axes_of

# A running float32 sum drifts as it grows, so a longer one is taken as a sum of sums.
_LONGEST_SUM = 4096
_ON_NUMBERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_ON_SIZES = _ON_NUMBERS | {"max": np.frompyfunc(maximum, 2, 1), "min": np.frompyfunc(minimum, 2, 1)}


def reduced(graph: Graph, combine: str, x: View, dims: Sequence[int]) -> View:
    """The reduced dimensions stay, with one element."""
    dims = [dim for dim in dims if x.shape[dim] != 1]
    if not dims:
        return x
    shape = [1 if dim in dims else extent for dim, extent in enumerate(x.shape)]
    if not is_float(x.dtype) and x.size != 0 and (known := graph.value(x)) is not None:  # Arithmetic on shapes.
        combined = (_ON_SIZES if known.dtype == object else _ON_NUMBERS)[combine]
        for dim in dims:
            known = combined.reduce(known, dim, known.dtype, keepdims=True)
        return graph.literal(known, x.dtype)
    if combine == "add" and is_float(x.dtype) and bound(product(x.shape[dim] for dim in dims)) > _LONGEST_SUM:
        if len(dims) == 1:
            return _sum_in_blocks(graph, x, dims[0], shape)
        return reduced(graph, combine, reduced(graph, combine, x, dims[:1]), dims[1:])
    return graph.reduce(shape, x.dtype, _over(combine, x, dims))


def _over(combine: str, x: View, dims: Sequence[int]) -> Reduction:
    axes = dict(zip(dims, axes_of([x.shape[dim] for dim in dims], "r"), strict=True))
    index = [axes[dim].index if dim in axes else i for dim, i in enumerate(whole(x.shape))]
    return Reduction(combine, tuple(axes.values()), (x.at(index),))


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
    divisor = count if isinstance(count, int) else f.apply("cast", f.position(count), dtype=x.dtype)
    return graph.compute(f, f.apply("div", f.read(total), divisor))


def _shifted(graph: Graph, x: View, dims: Sequence[int]) -> View:
    """With its greatest element at 0, so that no exponential overflows."""
    return graph.apply("sub", x, reduced(graph, "max", x, dims))


def _log_of_sum(graph: Graph, x: View, dims: Sequence[int]) -> View:
    """Terms of exactly 1, such as the greatest of a softmax, are counted apart. They would swallow small ones."""
    is_one = graph.apply("equal", x, 1)
    ones = reduced(graph, "add", graph.apply("select", is_one, x, 0), dims)
    others = reduced(graph, "add", graph.apply("select", is_one, 0, x), dims)
    excess = graph.apply("add", others, graph.apply("sub", ones, 1))
    return graph.apply("pick", ones, 1, graph.apply("log", others), graph.apply("log1p", excess))


@operator("Log")
def log(call: Call) -> View:
    """A log-softmax that is written out is as accurate as the operator."""
    graph, x = call.graph, call.floats()
    node = producer(graph, x.access.tensor)
    if node and (reduction := node.nests[0].reduction):
        source, kept = reduction.factors[0].tensor, graph.tensors[node.output].shape
        shape = graph.tensors[source].shape
        terms = View(shape, x.dtype, Access(source, whole(shape)))
        dims = [dim for dim, (before, after) in enumerate(zip(shape, kept, strict=False)) if before != after]
        if kept == tuple(1 if d in dims else n for d, n in enumerate(shape)) and reduction == _over("add", terms, dims):
            return _log_of_sum(graph, terms, dims).mapped(x.shape, x.access.index)
    return graph.apply("log", x)


def _log_sum_exp(graph: Graph, x: View, dims: Sequence[int]) -> View:
    peak = reduced(graph, "max", x, dims)
    peak = graph.apply("pick", graph.apply("abs", peak), math.inf, peak, 0)
    return graph.apply("add", _log_of_sum(graph, graph.apply("exp", graph.apply("sub", x, peak)), dims), peak)


def _sum_of_squares(graph: Graph, x: View, dims: Sequence[int]) -> View:
    return reduced(graph, "add", graph.apply("mul", x, x), dims)


REDUCTIONS: dict[str, Callable[[Graph, View, Sequence[int]], View]] = {
    "Sum": lambda graph, x, dims: reduced(graph, "add", x, dims),
    "Prod": lambda graph, x, dims: reduced(graph, "mul", x, dims),
    "Max": lambda graph, x, dims: reduced(graph, "max", x, dims),
    "Min": lambda graph, x, dims: reduced(graph, "min", x, dims),
    "Mean": mean,
    "SumSquare": _sum_of_squares,
    "L1": lambda graph, x, dims: reduced(graph, "add", graph.apply("abs", x), dims),
    "L2": lambda graph, x, dims: graph.apply("sqrt", _sum_of_squares(graph, x, dims)),
    "LogSum": _log_of_sum,
    "LogSumExp": _log_sum_exp,
}
_INTEGERS_AS = {"Mean": "int64", "L2": "float64", "LogSum": "float64", "LogSumExp": "float64"}


def _kept(call: Call, result: View, dims: Sequence[int]) -> View:
    if call.attribute("keepdims", int, 1):
        return result
    return result.reshaped([extent for dim, extent in enumerate(result.shape) if dim not in dims])


@operator(*(f"Reduce{kind}" for kind in REDUCTIONS))
def reduce(call: Call) -> View:
    graph, kind = call.graph, call.operation.op_type.removeprefix("Reduce")
    x = call.input() if kind in ("Max", "Min") else call.numbers()
    axes = call.moved_ints("axes", 13 if kind == "Sum" else 18, 1, default=[])
    if not call.attribute("noop_with_empty_axes", int, 0) and not axes:
        axes = tuple(range(x.rank))
    dims = sorted(call.dims(axes, x.rank))
    wide = x.dtype if is_float(x.dtype) or (kind, x.dtype) == ("Mean", "uint64") else _INTEGERS_AS.get(kind, x.dtype)
    return _kept(call, graph.cast(REDUCTIONS[kind](graph, graph.cast(x, wide), dims), x.dtype), dims)


def _place_of_best(call: Call, combine: str, x: View, dim: int, last: bool) -> View:
    """As an int32. NaN counts as the best."""
    call.require(x.shape[dim] > 0, "the axis must not be empty")
    f = Formula(x.shape)
    value = f.read(x)
    found = f.apply("equal", value, f.read(reduced(call.graph, combine, x, [dim])))
    if is_float(x.dtype):
        found = f.apply("or", found, f.apply("xor", f.apply("equal", value, value), 1))
    places = f.apply("select", found, f.cast(f.position(f.index[dim]), "int32"), 0 if last else 2**31 - 1)
    return reduced(call.graph, "max" if last else "min", call.graph.compute(f, places), [dim])


@operator("ArgMax", "ArgMin")
def arg_best(call: Call) -> View:
    x, last = call.numbers(), bool(call.attribute("select_last_index", int, 0))
    dim = call.dim(call.attribute("axis", int, 0), x.rank)
    place = _place_of_best(call, call.operation.op_type.removeprefix("Arg").lower(), x, dim, last)
    return _kept(call, call.graph.cast(place, "int64"), [dim])


@operator("GlobalAveragePool")
def global_average_pool(call: Call) -> View:
    return mean(call.graph, call.floats(), range(2, call.input().rank))


@operator("GlobalMaxPool")
def global_max_pool(call: Call) -> View:
    return reduced(call.graph, "max", call.input(), range(2, call.input().rank))


def _softmax_dims(call: Call) -> Sequence[int]:
    """Older opsets flatten from the axis on."""
    rank = call.floats().rank
    dim = call.dim(call.attribute("axis", int, -1 if call.opset >= 13 else 1), rank)
    return [dim] if call.opset >= 13 else range(dim, rank)


@operator("Softmax")
def softmax(call: Call) -> View:
    graph, dims = call.graph, _softmax_dims(call)
    powers = graph.apply("exp", _shifted(graph, call.input(), dims))
    return graph.apply("div", powers, reduced(graph, "add", powers, dims))


@operator("LogSoftmax")
def log_softmax(call: Call) -> View:
    graph, dims = call.graph, _softmax_dims(call)
    shifted = _shifted(graph, call.input(), dims)
    return graph.apply("sub", shifted, _log_of_sum(graph, graph.apply("exp", shifted), dims))


@operator("Hardmax")
def hardmax(call: Call) -> View:
    x, (dim, *others) = call.input(), _softmax_dims(call)
    if x.size == 0:
        return x
    rows = call.graph.affine(x).reshaped([*x.shape[:dim], product(x.shape[dim:])]) if others else x
    f = Formula(rows.shape)
    best = f.cast(f.read(_place_of_best(call, "max", rows, dim, last=False)), "int64")
    return call.graph.compute(f, f.cast(f.apply("equal", best, f.position(f.index[dim])), x.dtype)).reshaped(x.shape)
