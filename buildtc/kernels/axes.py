"""Puts the axes of a nest with flat offsets into a canonical form: in memory order, and as few as possible.

A 1x1 convolution thereby becomes a plain matrix product, and equal layers become equal specs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildtc.artifacts.expressions import ZERO, Expr, as_expr, bound
from buildtc.kernels.nest import Axis, Nest, axes_of


def in_memory_order(nest: Nest) -> Nest:
    """Drop axes of one element. Sort the output's by the store, and the reduced ones by the first factor."""
    nest = replace(nest, axes=_by_stride(nest.axes, nest.store.offset))
    if reduction := nest.reduction:
        if len(reduction.factors) == 2:  # Groups and batches go outside the rows that share their weights.
            outer = sorted(nest.axes[:-1], key=lambda axis: not reduction.factors[1].uses(axis))
            nest = replace(nest, axes=(*outer, *nest.axes[-1:]))
        reduced = _by_stride(reduction.axes, reduction.factors[0].offset)
        return nest.with_reduction(replace(reduction, axes=reduced))
    return nest


def _by_stride(axes: Sequence[Axis], offset: Expr) -> tuple[Axis, ...]:
    """Without the axes of one element, from the longest stride to the shortest. One of no element or one has
    no stride, and goes first."""
    kept = (axis for axis in axes if axis.extent != 1)
    return tuple(sorted(kept, key=lambda axis: (axis.most > 1, -average_stride(offset, axis, axes))))


def average_stride(offset: Expr, axis: Axis, axes: Sequence[Axis]) -> float:
    """How far an offset moves for each step along the axis, with every run-time dimension at its bound."""
    if (stride := offset.stride(axis.name)) is not None:
        return bound(stride)
    origin = {other.name: ZERO for other in axes}
    return bound(offset.substitute(origin | {axis.name: as_expr(axis.most - 1)}) - offset.substitute(origin)) / max(
        1, axis.most - 1
    )


def merged(nest: Nest) -> Nest:
    """Join neighbouring axes that every access walks as one, and name the axes by position."""
    reduction = nest.reduction
    offsets = list(nest.expressions())
    axes, values = _merge(nest.axes, offsets, "i")
    reduced, reduced_values = _merge(reduction.axes if reduction else (), offsets, "r")
    nest = replace(nest.substitute(values | reduced_values), axes=axes)
    return nest.with_reduction(replace(nest.reduction, axes=reduced)) if nest.reduction else nest


def _merge(axes: Sequence[Axis], offsets: list[Expr], prefix: str) -> tuple[tuple[Axis, ...], dict[str, Expr]]:
    def continues(outer: Axis, inner: Axis, offset: Expr) -> bool:
        stride = offset.stride(inner.name)
        return stride is not None and offset.stride(outer.name) == stride * inner.extent

    runs: list[Axis] = []  # Each run goes by the name of its innermost axis.
    for position, axis in enumerate(axes):
        if position and all(continues(axes[position - 1], axis, offset) for offset in offsets):
            runs[-1] = Axis(axis.name, runs[-1].extent * axis.extent)
        else:
            runs.append(axis)
    result = axes_of([run.extent for run in runs], prefix)
    values = {axis.name: ZERO for axis in axes}
    return result, values | {run.name: axis.index for run, axis in zip(runs, result, strict=True)}
