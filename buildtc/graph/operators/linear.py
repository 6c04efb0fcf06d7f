"""Matrix products."""

from __future__ import annotations

from buildtc.artifacts.expressions import same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Axis, Reduction


def _product(call: Call, left: View, right: View, bias: View | None = None) -> View:
    call.require(same(left.shape[-1], right.shape[-2]), f"inner sizes {left.shape[-1]} and {right.shape[-2]} differ")
    batch = call.graph.broadcast_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    *outer, row, column = whole(shape)
    inner = Axis("r0", left.shape[-1])
    factors = (
        left.broadcast(batch + left.shape[-2:]).at([*outer, row, inner.index]),
        right.broadcast(batch + right.shape[-2:]).at([*outer, inner.index, column]),
    )
    initial = bias.broadcast(shape).access if bias else None
    return call.graph.reduce(
        shape, left.dtype, Reduction("add", (inner,), factors, (), initial), channel=len(shape) - 1
    )


@operator("MatMul")
def matmul(call: Call) -> View:
    left, right = call.input(0), call.input(1)
    call.require(left.rank and right.rank, "the inputs must not be scalars")
    result = _product(
        call,
        left.reshaped([1, *left.shape]) if left.rank == 1 else left,
        right.reshaped([*right.shape, 1]) if right.rank == 1 else right,
    )
    *batch, rows, columns = result.shape
    return result.reshaped(batch + [rows] * (left.rank > 1) + [columns] * (right.rank > 1))


@operator("Gemm")
def gemm(call: Call) -> View:
    graph, left, right, bias = call.graph, call.input(0), call.input(1), call.optional(2)
    call.require(left.rank == right.rank == 2, "the inputs must be matrices")
    left = left.transposed([1, 0]) if call.attribute("transA", int, 0) else left
    right = right.transposed([1, 0]) if call.attribute("transB", int, 0) else right
    alpha, beta = call.attribute("alpha", float, 1.0), call.attribute("beta", float, 1.0)
    shape = (left.shape[0], right.shape[1])
    call.require(
        not bias or call.graph.broadcast_shape(bias.shape, shape) == shape, f"C must broadcast to {list(shape)}"
    )
    if bias and beta != 1:
        bias = graph.apply("mul", bias, beta) if beta else None
    if alpha == 1:
        return _product(call, left, right, bias)
    scaled = graph.apply("mul", _product(call, left, right), alpha)
    return graph.apply("add", scaled, bias) if bias else scaled
