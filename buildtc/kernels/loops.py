"""Emits a `Tiling`: the loops around tiles, and within them. Every output is computed once, by one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise, product
from typing import NamedTuple

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import ZERO, Dim, Expr, as_dim, as_expr, ceil_div, dot, symbol, unravel
from buildtc.artifacts.expressions import product as multiplied
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import Var
from buildtc.kernels.nest import Axis, Guard, Nest, Reduction, volume
from buildtc.kernels.spec import LINE_BYTES, Tiling
from buildtc.kernels.tile import Place, Point, Tile
from buildtc.kernels.transform import transformed
from buildtc.kernels.vectors import LANE

_NARROWEST_DOT = 4  # Lanes.


class _Run(NamedTuple):
    """Consecutive tiles along one axis that use the same code."""

    first: Dim
    length: Dim


class _Span(NamedTuple):
    """Where a tile lies along one axis."""

    start: Expr
    size: int


def left_overs(ir: Builder, extent: Dim, size: int, exact: bool = False) -> Iterator[tuple[Expr, int]]:
    """The start and the size of the pieces that cover what whole tiles leave of an extent. While the caller holds
    one, it emits under the test for it. A run-time remainder is one piece of its `exact` size, or powers of two."""
    left_over, extent = as_dim(extent % size), as_expr(extent)
    if isinstance(left_over, int):
        yield from [(extent - left_over, left_over)] * bool(left_over)
        return
    unit = next(unit for unit in range(size, 0, -1) if size % unit == 0 and left_over.is_multiple_of(unit))
    units = ir.let(left_over // unit, size // unit)
    counts = range(1, size // unit) if exact else [1 << n for n in range((size // unit - 1).bit_length())][::-1]
    tiled = extent // size * size if extent.high > size else ZERO  # Within one tile, a remainder is all there is.
    for count in counts:
        with ir.when(Guard(units - count if exact else 1 - units // count % 2, 1)):
            yield tiled if exact else extent - units % (2 * count) * unit, count * unit


def vector_steps(ir: Builder, extent: Dim, lanes: int) -> Iterator[tuple[Expr, int]]:
    """The position of each lane along an extent, and how many lanes are active, in a loop and then in its tail."""
    if as_dim(extent // lanes) != 0:
        with ir.loop(extent // lanes) as step:
            yield step * lanes + symbol(LANE, lanes), lanes
    for start, active in left_overs(ir, extent, lanes):
        yield start + symbol(LANE, active), active


def emit_tiled(ir: Builder, nest: Nest, tiling: Tiling) -> None:
    counts = tiling.tasks(nest)
    with ir.loop(multiplied(counts.values()), shared=True) as task:
        numbers = map(ir.let, unravel(task, list(counts.values())), counts.values())
        _Loops(ir, nest, tiling, dict(zip(counts, numbers, strict=True))).place({})


def emit_alone(ir: Builder, nest: Nest, tiling: Tiling) -> None:
    """All of the nest, in whichever thread comes here."""
    _Loops(ir, nest, tiling, {}).place({})


class _Loops:
    def __init__(self, ir: Builder, nest: Nest, tiling: Tiling, numbers: dict[int, Expr]) -> None:
        self._ir, self._nest, self._tiling, self._numbers = ir, nest, tiling, numbers

    def place(self, spans: dict[int, _Span]) -> None:
        """Place the tile along the next axis: where the task says, or else by a loop."""
        ir, tiling = self._ir, self._tiling
        if len(spans) == len(tiling.order):
            self._tile([spans[axis] for axis in sorted(spans)])
            return
        axis = tiling.order[len(spans)]
        extent, size, task = self._nest.axes[axis].extent, tiling.tile[axis], self._numbers.get(axis)
        for run in self._runs(axis):
            with ir.loop(run.length) if task is None else ir.within(task - run.first, run.length) as number:
                self.place(spans | {axis: _Span((number + run.first) * size, size)})
        if as_dim(extent % size) != 0:
            # A piece of each size is the fastest. It is also the most code, so only the rows of a product get it.
            others = (other.extent for other in self._nest.axes[axis + 1 :])
            exact = axis == len(tiling.tile) - 2 and not tiling.unrolled and all(isinstance(n, int) for n in others)
            # A transform's piece must start where a tile does, for its rows of the matrices to be known.
            exact |= bool(self._nest.reduction and self._nest.reduction.mixes) and axis < len(tiling.tile) - 1
            with ir.when(*[] if task is None else [Guard(task - extent // size, 1)]):
                for start, count in left_overs(ir, extent, size, exact):
                    self.place(spans | {axis: _Span(start, count)})

    def _runs(self, position: int) -> Iterator[_Run]:
        """The whole tiles. Along the width of a padded window, the tiles at the edges
        get code of their own, so that no guard is left to test between neighbouring taps."""
        nest, tiling = self._nest, self._tiling
        axis, size = nest.axes[position], tiling.tile[position]
        if not isinstance(axis.extent, int):
            yield from [_Run(0, axis.extent // size)] * (axis.most >= size)
            return
        whole, left_over = divmod(axis.extent, size)
        cuts = {0, whole}
        if whole and tiling.unrolled and position == len(nest.axes) - 2 and nest.reduction:
            for guard in nest.reduction.guards:
                if guard.value.uses(axis.name) and guard.value.low < 0:
                    cuts.add(1)
                if guard.value.uses(axis.name) and guard.value.high >= as_expr(guard.limit).low and not left_over:
                    cuts.add(whole - 1)
        for first, end in pairwise(sorted(cuts)):
            yield _Run(first, end - first)

    def _tile(self, spans: Sequence[_Span]) -> None:
        ir, tiling, reduction = self._ir, self._tiling, self._nest.reduction
        *rows, columns = spans
        # The narrowest vector that covers the tile, since masked moves are slow on some cores.
        lanes = min(tiling.lanes, 1 << (columns.size - 1).bit_length())
        lanes = max(lanes, _NARROWEST_DOT * tiling.pairs)
        names, points = [axis.name for axis in self._nest.axes], []
        for *steps, column in product(*(range(row.size) for row in rows), range(0, columns.size, lanes)):
            active = min(lanes, columns.size - column)
            place = [row.start + step for row, step in zip(rows, steps, strict=True)]
            place.append(columns.start + column + symbol(LANE, active))
            points.append(Point(dict(zip(names, place, strict=True)), active))
        tile = Tile(ir, self._nest, lanes, points)
        if reduction is None:
            tile.finish([])
        elif reduction.mixes:
            tile.finish_partial(reduction, transformed(ir, reduction, lanes, points))
        elif tiling.across:
            totals = [tile.empty(reduction, tiling.lanes) for _ in points]
            self._reduce_across(tile, reduction, totals)
            tile.finish_partial(reduction, [ir.reduce(reduction.combine, total) for total in totals])
        else:
            totals = tile.start(reduction)
            prefetch = self._prefetcher(reduction, spans) if tiling.prefetch else lambda step: None
            (self._reduce_in_pairs if tiling.pairs else self._reduce)(tile, reduction, totals, prefetch)
            tile.finish(totals)

    def _reduce(self, tile: Tile, reduction: Reduction, totals: list[Var], prefetch: Callable[[Place], None]) -> None:
        looped = len(reduction.axes) - self._tiling.unrolled
        with self._over(reduction.axes[:looped]) as step:
            taps = product(*([(a.name, as_expr(n)) for n in range(a.extent)] for a in reduction.axes[looped:]))
            tile.accumulate(reduction, totals, [step | dict(tap) for tap in taps])
            prefetch(step)

    def _reduce_in_pairs(
        self, tile: Tile, reduction: Reduction, totals: list[Var], prefetch: Callable[[Place], None]
    ) -> None:
        *outer, last = reduction.axes
        with self._over(outer) as place:
            with self._ir.loop(last.extent // 2) as pair:
                first, second = (place | {last.name: pair * 2 + half} for half in (0, 1))
                tile.accumulate_pairs(reduction, totals, first, second)
                prefetch(first)
            for _ in left_overs(self._ir, last.extent, 2):
                odd_one = place | {last.name: as_expr(last.extent // 2 * 2)}
                if isinstance(last.extent, int):
                    tile.accumulate_pairs(
                        reduction, totals, odd_one, place | {last.name: as_expr(last.extent - 2)}, True
                    )
                else:  # It may be the only one.
                    tile.accumulate(reduction, totals, [odd_one])

    @contextmanager
    def _over(self, axes: Sequence[Axis]) -> Iterator[dict[str, Expr]]:
        with ExitStack() as loops:
            yield {axis.name: loops.enter_context(self._ir.loop(axis.extent)) for axis in axes}

    def _reduce_across(self, tile: Tile, reduction: Reduction, totals: list[Var]) -> None:
        ir, lanes = self._ir, self._tiling.lanes
        *outer, last = reduction.axes
        with self._over(outer) as place:
            for position, active in vector_steps(ir, last.extent, lanes):
                tile.accumulate(reduction, totals, [place | {last.name: position}], across=active)

    def _prefetcher(self, reduction: Reduction, spans: Sequence[_Span]) -> Callable[[Place], None]:
        """The tiles that share a block of packed weights each fetch their part of the block after it."""
        ir, weights, block = self._ir, reduction.factors[1], self._tiling.columns
        sharing, number, origin = as_expr(1), ZERO, {axis.name: ZERO for axis in reduction.axes}
        for axis, span, size in zip(self._nest.axes, spans, self._tiling.tile, strict=True):
            origin[axis.name] = span.start
            if not weights.uses(axis):
                count = ceil_div(axis.extent, size)
                sharing, number = sharing * count, number * count + span.start // size
        rows = [
            (a, s.size < n)
            for a, s, n in zip(self._nest.axes, spans, self._tiling.tile, strict=True)
            if not weights.uses(a)
        ]
        if all(partial and not isinstance(axis.extent, int) for axis, partial in rows):
            return lambda step: None  # It may be the only tile, and then the processor's own prefetching does better.
        # Named here, so that no division is left inside the loop.
        depth, part = volume(reduction.axes), ir.let(as_expr(ceil_div(block, sharing)), block + 1)
        start = weights.offset.substitute(origin) + (number * part + block) * depth
        start = ir.let(start, start.high + 1)
        strides = [volume(reduction.axes[position + 1 :]) for position in range(len(reduction.axes))]

        def prefetch(step: Place) -> None:
            done = dot((step[axis.name] for axis in reduction.axes), strides)
            for line in range(
                0, max(1, part.low) << self._tiling.pairs, LINE_BYTES // ITEM_BYTES[ir.stored[weights.tensor]]
            ):
                ir.prefetch(weights.tensor, start + done * part + line)

        return prefetch
