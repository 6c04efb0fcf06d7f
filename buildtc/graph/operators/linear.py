"""Matrix products."""

from __future__ import annotations

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph
from buildtc.graph.views import Shape, View, whole
from buildtc.kernels.nest import Axis, Reduction


def matrix_product(graph: Graph, left: View, right: View, bias: View | None = None) -> View:
    graph.require(same(left.shape[-1], right.shape[-2]), f"inner sizes {left.shape[-1]} and {right.shape[-2]} differ")
    batch = graph.broadcast_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    *outer, row, column = whole(shape)
    inner = Axis("r0", left.shape[-1])
    factors = (
        left.broadcast(batch + left.shape[-2:]).at([*outer, row, inner.index]),
        right.broadcast(batch + right.shape[-2:]).at([*outer, inner.index, column]),
    )
    initial = bias.broadcast(shape).access if bias else None
    return graph.reduce(shape, left.dtype, Reduction("add", (inner,), factors, (), initial), channel=len(shape) - 1)


@operator("MatMul")
def matmul(call: Call) -> View:
    return _matmul(call, call.numbers(0), call.input(1))


def centred(call: Call, x: View, zero: View | None, dim: int | None) -> View:
    """Quantised integers as int32, less their zero point. A list of zero points runs along `dim`."""
    call.require(x.dtype in ("int8", "uint8") and x.rank, "the inputs must be tensors of int8 or uint8")
    x = call.graph.cast(x, "int32")
    if zero is None:
        return x
    if zero.size == 1 or dim is None:
        call.require(zero.size == 1, "the input's zero point must be one number")
        zero = zero.reshaped([])
    elif zero.rank == 1:
        zero = zero.reshaped([*zero.shape, *[1] * (x.rank - 1 - dim % x.rank)])
    _require_broadcast(call, zero, x.shape, "a zero point")
    return call.graph.apply("sub", x, call.graph.cast(zero, "int32"))


def _require_broadcast(call: Call, view: View, shape: Shape, name: str) -> None:
    fits = (size == 1 or same(size, wanted) for size, wanted in zip(view.shape[::-1], shape[::-1], strict=False))
    for holds in (view.rank <= len(shape), *fits):
        call.require(holds, f"{name} must broadcast to {list(shape)}")


@operator("MatMulInteger")
def matmul_integer(call: Call) -> View:
    left, right = centred(call, call.input(0), call.optional(2), -2), centred(call, call.input(1), call.optional(3), -1)
    return _matmul(call, left, right)


def _matmul(call: Call, left: View, right: View) -> View:
    call.require(left.rank and right.rank, "the inputs must not be scalars")
    result = matrix_product(
        call.graph,
        left.reshaped([1, *left.shape]) if left.rank == 1 else left,
        right.reshaped([*right.shape, 1]) if right.rank == 1 else right,
    )
    *batch, rows, columns = result.shape
    return result.reshaped(batch + [rows] * (left.rank > 1) + [columns] * (right.rank > 1))


@operator("Gemm")
def gemm(call: Call) -> View:
    graph, left, right, bias = call.graph, call.numbers(0), call.input(1), call.optional(2)
    call.require(left.rank >= 1 and right.rank == 2, "B must be a matrix, and A no scalar")
    call.require(left.rank == 2 or call.opset >= 29, "the inputs must be matrices")
    if call.attribute("transA", int, 0) and left.rank > 1:
        left = left.transposed([*range(left.rank - 2), left.rank - 1, left.rank - 2])
    right = right.transposed([1, 0]) if call.attribute("transB", int, 0) else right
    alpha, beta = call.attribute("alpha", float, 1.0), call.attribute("beta", float, 1.0)
    call.require(is_float(left.dtype) or alpha % 1 == beta % 1 == 0, "for integers, alpha and beta must be whole")
    shape = (*left.shape[:-1], right.shape[1])
    left = left.reshaped([1, *left.shape]) if left.rank == 1 else left
    if bias:
        _require_broadcast(call, bias, shape, "C")
    if bias and beta != 1:
        bias = graph.apply("mul", bias, beta) if beta else None
    if alpha == 1:
        return matrix_product(graph, left, right, bias).reshaped(shape)
    scaled = graph.apply("mul", matrix_product(graph, left, right), alpha)
    return (graph.apply("add", scaled, bias) if bias else scaled).reshaped(shape)
