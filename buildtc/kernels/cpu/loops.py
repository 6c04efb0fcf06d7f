"""The loops around the tiles of a CPU kernel. Every output is computed once, by one thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from buildtc.artifacts.expressions import Expr
from buildtc.kernels.cpu.tile import Span, Tile
from buildtc.kernels.cpu.tiling import Scheduled
from buildtc.kernels.ir import Builder, Statement
from buildtc.kernels.nest import Guard


class _Run(NamedTuple):
    """Consecutive tiles along one axis that use the same code."""

    first: int
    length: int
    size: int


def emit(spec: Sequence[Scheduled]) -> list[Statement]:
    ir = Builder()
    for scheduled in spec:
        nest, tiling = scheduled.nest, scheduled.tiling
        counts = {a: -(-nest.axes[a].extent // tiling.tile[a]) for a in tiling.order[: tiling.shared]}
        with ir.loop(prod(counts.values()), shared=True) as task:
            numbers = {}
            for axis, count in reversed(counts.items()):
                numbers[axis] = ir.let(task % count, count)
                task //= count
            _tiles(ir, scheduled, numbers, {})
    return ir.body


def _tiles(ir: Builder, scheduled: Scheduled, numbers: dict[int, Expr], spans: dict[int, Span]) -> None:
    """Place the tile along the next axis: where the task says, or else by a loop."""
    tiling = scheduled.tiling
    if len(spans) == len(tiling.order):
        Tile(ir, scheduled, [spans[axis] for axis in sorted(spans)]).emit()
        return
    axis = tiling.order[len(spans)]

    def inside(run: _Run, number: Expr) -> None:
        _tiles(ir, scheduled, numbers, spans | {axis: Span((number + run.first) * tiling.tile[axis], run.size)})

    for run in _runs(scheduled, axis):
        if axis in numbers:
            with ir.when(Guard(numbers[axis] - run.first, run.length)):
                inside(run, ir.let(numbers[axis] - run.first, run.length))
        else:
            with ir.loop(run.length) as number:
                inside(run, number)


def _runs(scheduled: Scheduled, position: int) -> Iterator[_Run]:
    """The whole tiles, and what is left over. Along the width of a padded window, the tiles at the edges
    get code of their own, so that no guard is left to test between neighbouring taps."""
    nest, tiling = scheduled.nest, scheduled.tiling
    axis, size = nest.axes[position], tiling.tile[position]
    whole, left_over = divmod(axis.extent, size)
    cuts = {0, whole}
    if whole and tiling.unrolled and position == len(nest.axes) - 2 and nest.reduction:
        for guard in nest.reduction.guards:
            if guard.value.uses(axis.name) and guard.value.low < 0:
                cuts.add(1)
            if guard.value.uses(axis.name) and guard.value.high >= guard.limit and not left_over:
                cuts.add(whole - 1)
    for first, end in pairwise(sorted(cuts)):
        yield _Run(first, end - first, size)
    if left_over:
        yield _Run(whole, 1, left_over)
