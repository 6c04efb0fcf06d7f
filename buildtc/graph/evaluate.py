"""Evaluates nests without a reduction in numpy: shape arithmetic while planning, and weights while packing.

Only operations that IEEE 754 rounds exactly are here, so the bytes are the same on every machine.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.artifacts.expressions import Expr, dot
from buildtc.kernels.nest import Access, Apply, Axis, Nest, Reduction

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
    "fma": lambda a, b, c: a * b + c,
    "pick": lambda a, b, less, otherwise: np.where(a < b, less, otherwise),
}


def can_evaluate(nest: Nest) -> bool:
    return nest.reduction is None and all(s.op in _OPERATIONS for s in nest.steps if isinstance(s, Apply))


def evaluate(nests: Sequence[Nest], shape: Sequence[int], dtype: str, arrays: Mapping[int, Array]) -> Array:
    result = np.empty(shape, dtype)
    with np.errstate(all="ignore"):
        for nest in nests:
            values: list[Array] = []
            for step in nest.steps:
                assert not isinstance(step, Reduction)
                if isinstance(step, Access):
                    values.append(read(arrays[step.tensor], step.index, nest.axes))
                elif isinstance(step, Apply):
                    values.append(_OPERATIONS[step.op](*(values[arg] for arg in step.args)))
                else:
                    values.append(np.array(step).astype(dtype))
            read(result, nest.store.index, nest.axes)[...] = values[-1]
    return result


def read(array: Array, index: Sequence[Expr], axes: Sequence[Axis]) -> Array:
    """The elements at `index`, with a dimension for each axis. It shares memory if the index is affine."""
    shape = [axis.extent for axis in axes]
    if 0 in shape:
        return np.empty(shape, array.dtype)
    offset = dot(index, array.strides)
    if offset.is_affine:
        strides = [offset.stride(axis.name) or 0 for axis in axes]
        return np.ndarray(shape, array.dtype, array.data, offset.constant, strides)
    grids = dict(zip((axis.name for axis in axes), np.indices(shape, sparse=True), strict=True))
    return np.broadcast_to(array.reshape(-1)[_positions(offset, grids) // array.itemsize], shape)


def _positions(value: Expr, grids: Mapping[str, Array]) -> Any:
    total: Any = value.constant
    for atom, factor in value.terms:
        operation = {"floordiv": np.floor_divide, "product": np.multiply, "min": np.minimum}.get(atom.kind)
        term = operation(*(_positions(arg, grids) for arg in atom.args)) if operation else grids[atom.name]
        total = total + term * factor
    return total
