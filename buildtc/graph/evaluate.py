"""Evaluates nests without a reduction in numpy: shape arithmetic while planning, and weights while packing.

Only operations that IEEE 754 rounds exactly are here, and the kernels' own functions are made of them, so the bytes
are the same on every machine. An array of objects holds integers of which some are expressions of run-time dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.artifacts.dtypes import ITEM_BYTES, is_float, value_range
from buildtc.artifacts.expressions import Dim, Expr, Undecided, as_dim, as_expr, dot, maximum, minimum, same
from buildtc.graph.views import is_fixed, row_major
from buildtc.kernels import scalar
from buildtc.kernels.ir import COMPARISONS
from buildtc.kernels.nest import Access, Apply, Axis, Constant, Nest, Position
from buildtc.kernels.spec import PAGE_BYTES

Array = NDArray[Any]

_CACHED_ELEMENTS = 1 << 16  # Several passes over this many stay in the cache.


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
    "shl": np.left_shift,
    "shr": np.right_shift,
    "round": np.rint,
    "fma": lambda a, b, c: a * b + c,
    "pick": lambda a, b, less, otherwise: np.where(a < b, less, otherwise),
}


def _cast(value: Array, dtype: str) -> Array:
    if value.dtype.kind != "f" or is_float(dtype):
        return value.astype(dtype, copy=False)
    least, most = np.array(value_range(dtype), dtype)
    inside = np.where(np.isnan(value), 0, value).astype(dtype)
    return np.where(value >= float(most), most, np.where(value <= float(least), least, inside))


class _Numpy:
    """Does at once what `Builder` would emit."""

    def compute(self, op: str, *args: Any, dtype: str = "") -> Array:
        if op in ("cast", "bitcast"):
            return _cast(args[0], dtype) if op == "cast" else np.asarray(args[0].view(dtype))
        typical = next((arg.dtype for arg in args[op == "select" :] if isinstance(arg, np.ndarray)), dtype)
        result = _OPERATIONS[op](*(arg if isinstance(arg, np.ndarray) else np.array(arg, typical) for arg in args))
        return np.asarray(result, "uint8" if op in COMPARISONS else typical)


def _remainder_of_sizes(left: Expr, right: Expr) -> Expr:
    if not right > 0:
        raise Undecided
    return left % right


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
    "mod": _remainder_of_sizes,
    "fmod": lambda left, right: left - _divide_sizes(left, right) * right,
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


def narrowed(array: Array, precision: str) -> Array:
    """The bits of the nearest 16-bit floats to float32s."""
    with np.errstate(all="ignore"):
        if precision == "float16":
            return array.astype(np.float16).view(np.uint16)
        flat, bits = array.reshape(-1), np.empty(array.size, np.uint16)
        for start in range(0, flat.size, _CACHED_ELEMENTS):
            piece = slice(start, start + _CACHED_ELEMENTS)
            bits[piece] = scalar.apply(_Numpy(), "to_bfloat", [flat[piece]], "uint16")
    return bits.reshape(array.shape)


def can_evaluate(nest: Nest) -> bool:
    fixed = is_fixed([axis.extent for axis in nest.axes]) and all(value.is_static for value in nest.expressions())
    return fixed and nest.reduction is None and not nest.is_indirect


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
                places = positions(dot(nest.store.index, row_major(shape)), nest.axes)
                result.reshape(-1)[places.reshape(-1)] = np.broadcast_to(values[-1], places.shape).reshape(-1)
            else:
                assign(read(result, nest.store.index, nest.axes), values[-1])
    return plain(result, dtype)


def assign(target: Array, source: Array) -> None:
    """`target[...] = source`. A large transposition goes a few columns at a time, or their lines evict each other."""
    large = source.shape == target.shape and source.size >= _CACHED_ELEMENTS
    if not large or not source.strides[-1] or source.strides[-1] % (PAGE_BYTES // 8):
        target[...] = source
        return
    width = 16 if source.strides[-1] % PAGE_BYTES else 8
    for start in range(0, source.shape[-1], width):
        target[..., start : start + width] = source[..., start : start + width]


def plain(array: Array, dtype: str) -> Array:
    """An array of numbers, unless an element is an expression."""
    if array.dtype != object or any(isinstance(x, Expr) and x.terms for x in array.flat):
        return array
    return np.array([int(x) if isinstance(x, Expr) else x for x in array.flat]).astype(dtype).reshape(array.shape)


def _apply(step: Apply, args: list[Array]) -> Array:
    narrow = ITEM_BYTES[step.dtype] == 4 and step.op != "cast"  # An array of objects holds int32s or int64s.
    args = [plain(arg, "int32" if narrow else "int64") for arg in args]
    if all(arg.dtype != object for arg in args):
        return np.asarray(scalar.apply(_Numpy(), step.op, args, step.dtype), step.dtype)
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
