"""Emits a `Splitting`: threads share each long reduction, and combine their parts through shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from buildtc.artifacts.expressions import Dim, Expr, ceil_div, symbol, unravel
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import GROUP, SHARED, THREAD, Var
from buildtc.kernels.nest import Axis, Guard, Nest, volume
from buildtc.kernels.spec import Splitting
from buildtc.kernels.tile import Point, Tile
from buildtc.kernels.vectors import LANE

_RADIX = 8  # Parts that one thread combines between two barriers.


def split_groups(nest: Nest, splitting: Splitting) -> Dim:
    return ceil_div(volume(nest.axes), splitting.columns * splitting.points)


def place_of(axes: Sequence[Axis], position: Expr) -> dict[str, Expr]:
    """The point that is `position` elements into the axes."""
    return dict(zip((axis.name for axis in axes), unravel(position, [axis.extent for axis in axes]), strict=True))


def emit_split(ir: Builder, nest: Nest, splitting: Splitting) -> None:
    reduction, width, splits = nest.reduction, splitting.columns, splitting.splits
    assert reduction
    # Neighbouring threads read neighbouring elements.
    extents = (splitting.points, splits) if splitting.across else (splits, splitting.points)
    thread = symbol(THREAD, prod(extents))
    point, part = unravel(thread, extents)[:: 1 if splitting.across else -1]
    next_part = 1 if splitting.across else splitting.points
    task = symbol(GROUP, split_groups(nest, splitting)) * splitting.points + point
    valid = Guard(task, volume(nest.axes) // width)
    tile = Tile(ir, nest, width, [Point(place_of(nest.axes, task * width + symbol(LANE, width)), width)])

    total = tile.empty(reduction, splitting.lanes)
    stride = splitting.lanes // width
    count = volume(reduction.axes) // stride
    with ir.when(valid), ir.share(count, part, splits) as position:
        tap = place_of(reduction.axes, position * stride + symbol(LANE, stride))
        tile.accumulate(reduction, [total], [tap], across=stride * splitting.across)
    if stride > 1:
        total = ir.reduce(reduction.combine, total)

    combine_parts(ir, reduction.combine, total, thread, part, splits, next_part)
    with ir.when(valid, Guard(part, 1)):
        tile.finish_partial(reduction, [total])


def combine_parts(ir: Builder, combine: str, total: Var, thread: Expr, part: Expr, parts: int, distance: int) -> None:
    """Leaves the whole in the total of part 0. The threads of one total's parts are `distance` apart."""
    width = total.lanes
    while parts > 1:
        with ir.when(Guard(part, parts)):
            ir.store(SHARED, thread * width, total, width)
        ir.barrier()
        remaining = max(1, parts // _RADIX)
        with ir.when(Guard(part, remaining)):
            for other in range(remaining, parts, remaining):
                ir.update(total, combine, total, ir.load(SHARED, (thread + other * distance) * width, width, width))
        parts = remaining
