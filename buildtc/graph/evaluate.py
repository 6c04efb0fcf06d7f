"""Evaluates nests without a reduction in numpy: shape arithmetic while planning, and weights while packing.

Only operations that IEEE 754 rounds exactly are here, so the bytes are the same on every machine. An array of
objects holds integers of which some are expressions of run-time dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.artifacts.dtypes import is_float
from buildtc.artifacts.expressions import Dim, Expr, Undecided, as_dim, as_expr, dot, maximum, minimum, same
from buildtc.graph.views import is_fixed, row_major
from buildtc.kernels.nest import Access, Apply, Axis, Constant, Nest, Position

Array = NDArray[Any]


def _divide(left: Array, right: Array) -> Any:
    """ONNX rounds an integer quotient towards zero."""
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "select": np.where,
    "floor": np.floor,
    "ceil": np.ceil,
    "cast": lambda value: value,
    "to_half": lambda value: value.astype(np.float16).view(np.uint16),
    "from_half": lambda bits: bits.view(np.float16),
    "fma": lambda a, b, c: a * b + c,
    "pick": lambda a, b, less, otherwise: np.where(a < b, less, otherwise),
}


def _divide_sizes(left: Expr, right: Expr) -> Expr:
    if not right > 0:
        raise Undecided
    if (left >= 0).decide():
        return left // right
    return maximum(left, 0) // right - maximum(-left, 0) // right


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": Expr.__add__,
    "sub": Expr.__sub__,
    "mul": Expr.__mul__,
    "div": _divide_sizes,
    "abs": lambda value: maximum(value, -value),
    "max": maximum,
    "min": minimum,
    "less": lambda left, right: bool(left < right),
    "less_equal": lambda left, right: bool(left <= right),
    "equal": lambda left, right: bool(same(left, right)),
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "cast": lambda value: value,
    "pick": lambda a, b, less, otherwise: less if a < b else otherwise,
}


def can_evaluate(nest: Nest) -> bool:
    fixed = is_fixed([axis.extent for axis in nest.axes]) and all(value.is_static for value in nest.expressions())
    exact = all(step.op in _OPERATIONS for step in nest.steps if isinstance(step, Apply))
    return fixed and exact and nest.reduction is None and not nest.is_indirect


def evaluate(nests: Sequence[Nest], shape: Sequence[Dim], dtype: str, arrays: Mapping[int, Array]) -> Array:
    """Raises Undecided if the result depends on run-time dimensions, and is no expression of them."""
    symbolic = any(arrays[access.tensor].dtype == object for nest in nests for access in nest.reads())
    result = np.empty(tuple(map(int, shape)), object if symbolic else dtype)
    with np.errstate(all="ignore"):
        for nest in nests:
            values: list[Array] = []
            for step in nest.steps:
                if isinstance(step, Access):
                    values.append(read(arrays[step.tensor], step.index, nest.axes))
                elif isinstance(step, Apply):
                    values.append(_apply(step, [values[arg] for arg in step.args]))
                elif isinstance(step, Position):
                    values.append(positions(step.value, nest.axes))
                else:
                    assert isinstance(step, Constant)
                    values.append(np.array(step.value, step.dtype))
            if symbolic:
                result.reshape(-1)[positions(dot(nest.store.index, row_major(shape)), nest.axes)] = values[-1]
            else:
                read(result, nest.store.index, nest.axes)[...] = values[-1]
    return plain(result, dtype)


def plain(array: Array, dtype: str) -> Array:
    """An array of numbers, unless an element is an expression."""
    if array.dtype != object or any(isinstance(x, Expr) and x.terms for x in array.flat):
        return array
    return np.array([int(x) if isinstance(x, Expr) else x for x in array.flat]).astype(dtype).reshape(array.shape)


def _apply(step: Apply, args: list[Array]) -> Array:
    args = [plain(arg, "int64") for arg in args]
    if all(arg.dtype != object for arg in args):
        return np.asarray(_OPERATIONS[step.op](*args)).astype(step.dtype, copy=False)
    # Sizes fit in 32 bits, and in nothing smaller or inexact.
    if step.op not in _ON_SIZES or is_float(step.dtype) or (step.op == "cast" and step.dtype not in ("int32", "int64")):
        raise Undecided
    columns = [[x if isinstance(x, Expr) else as_expr(int(x)) for x in arg.flat] for arg in np.broadcast_arrays(*args)]
    results = np.array([as_dim(value) for value in map(_ON_SIZES[step.op], *columns)], object)
    return plain(results.reshape(np.broadcast_shapes(*(arg.shape for arg in args))), step.dtype)


def read(array: Array, index: Sequence[Expr], axes: Sequence[Axis]) -> Array:
    """The elements at `index`, with a dimension for each axis. It shares memory if the index is affine."""
    shape = [axis.most for axis in axes]
    if 0 in shape:
        return np.empty(shape, array.dtype)
    offset = dot(index, row_major(array.shape))
    if offset.is_affine and array.dtype != object:
        strides = [int(offset.stride(axis.name) or 0) * array.itemsize for axis in axes]
        return np.ndarray(shape, array.dtype, array.data, offset.constant * array.itemsize, strides)
    return array.reshape(-1)[positions(offset, axes).reshape(-1)].reshape(shape)


def positions(value: Expr, axes: Sequence[Axis]) -> Array:
    """The expression at every point of the axes."""
    shape = [axis.most for axis in axes]
    grids = dict(zip((axis.name for axis in axes), np.indices(shape, np.int64, sparse=True), strict=True))
    return np.broadcast_to(np.asarray(value.evaluate(grids, np.minimum), np.int64), shape)
