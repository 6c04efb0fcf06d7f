"""Computes a contraction's left factor where it would be loaded, by the nest that would have written it.

A thread computes one vector, or for a window a strip of them from neighbouring rows, which share their loads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildtc.artifacts.expressions import ZERO, Expr, bound, unravel
from buildtc.kernels import scalar
from buildtc.kernels.builder import Builder
from buildtc.kernels.gpu.device import GLOBAL_LOAD_COST, SHARED_LOAD_COST
from buildtc.kernels.loops import emit_alone
from buildtc.kernels.nest import Access, Apply, Axis, Nest, volume
from buildtc.kernels.spec import Tiling, unrolled_axes

_FUNCTION_COST = 16  # Operations in an exponential or the like.


def is_dense(offset: Expr, axes: Sequence[Axis]) -> bool:
    return offset == sum((axis.index * volume(axes[n + 1 :]) for n, axis in enumerate(axes)), ZERO)


def can_be_prologue(nest: Nest, width: int) -> bool:
    """Whether an offset in its result names one of its points, and vectors of that width lie along its last axis."""
    return is_dense(nest.store.offset, nest.axes) and nest.axes[-1].extent % width == 0 and not nest.is_indirect


def _stride(access: Access, axis: Axis) -> int:
    """With every run-time dimension at its bound, and 0 if it varies."""
    stride = access.offset.stride(axis.name)
    return stride if isinstance(stride, int) else 0 if stride is None else bound(stride)


def strip_cost(nest: Nest, strip: int, width: int) -> int:
    """Beyond that of moving one vector. Neighbours read much the same, so adjacent elements come from the cache."""
    last, element = nest.axes[-1], Axis("element", width)
    place = {last.name: Axis("vector", last.most).index * width + element.index}

    def loads(access: Access, taps: Sequence[Axis] = ()) -> int:
        adjacent = access.offset.substitute(place).stride(element.name) in (0, 1)
        down = _stride(access, nest.axes[-2]) if strip > 1 else 0
        along, count = (_stride(access, taps[-1]) or 1, taps[-1].most) if taps else (1, 1)
        distinct = len({down * row + along * tap for row in range(strip) for tap in range(count)})
        return distinct * bound(volume(taps[:-1])) * (SHARED_LOAD_COST if adjacent else width * GLOBAL_LOAD_COST)

    operations = sum(_FUNCTION_COST if scalar.is_function(s.op) else 1 for s in nest.steps if isinstance(s, Apply))
    cost = sum(loads(step) for step in nest.steps if isinstance(step, Access)) + (strip - 1) * SHARED_LOAD_COST
    if reduction := nest.reduction:
        operations += bound(volume(reduction.axes))
        cost += sum(loads(factor, reduction.axes) for factor in reduction.factors)
        cost += bound(volume(reduction.axes)) * len(reduction.guards)
    return cost + operations * strip * width


def emit_prologue(ir: Builder, nest: Nest, start: Expr, axes: tuple[Axis, Axis], target: Access) -> None:
    """From `start` in the nest's result. `axes` are the strip and the vector, by which `target` is indexed."""
    sizes = [*[1] * len(nest.axes), *(axis.most for axis in axes)][-len(nest.axes) :]
    within = [*[ZERO] * len(nest.axes), *(axis.index for axis in axes)][-len(nest.axes) :]
    width, extents = sizes[-1], [axis.extent for axis in nest.axes]
    index = unravel(ir.let(start // width, volume(nest.axes) // width), [*extents[:-1], extents[-1] // width])
    index[-1] *= width
    place = {
        axis.name: ir.let(position // size, axis.extent // size) * size + inner
        for axis, position, size, inner in zip(nest.axes, index, sizes, within, strict=True)
    }
    tiling = Tiling(width, (axes[0].most, width), (0, 1), 0, unrolled_axes(nest.reduction) if nest.reduction else 0)
    emit_alone(ir, replace(nest.substitute(place), axes=axes, store=target), tiling)
