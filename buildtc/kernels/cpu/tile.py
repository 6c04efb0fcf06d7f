"""One register tile of a CPU kernel: reduce into accumulators, apply the fused formula, store.

The same code serves every primitive and vector width. Points of a tile that read the same elements share
one load, and that alone makes a contraction an outer product and a window slide.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

from buildtc.artifacts.expressions import ZERO, Expr, as_expr, dot, symbol
from buildtc.kernels import scalar
from buildtc.kernels.cpu import vectors
from buildtc.kernels.cpu.tiling import ELEMENT_BYTES, LINE_BYTES, Scheduled
from buildtc.kernels.ir import Builder, Var
from buildtc.kernels.nest import Access, Apply, Guard, Reduction, volume

Place = Mapping[str, Expr]  # A value for each axis.


class Span(NamedTuple):
    """Where a tile lies along one axis."""

    start: Expr
    size: int


class _Point(NamedTuple):
    """One vector of outputs."""

    place: Place
    active: int


class _Term(NamedTuple):
    """One product, and the number of the point whose total it goes into."""

    offsets: list[Expr]
    point: int
    active: int


class Tile:
    def __init__(self, ir: Builder, scheduled: Scheduled, spans: Sequence[Span]) -> None:
        self._ir, self._nest, self._tiling, self._spans = ir, scheduled.nest, scheduled.tiling, spans
        # The narrowest vector that covers the tile, since masked moves are slow on some cores.
        self._lanes = min(self._tiling.lanes, 1 << (spans[-1].size - 1).bit_length())
        *rows, columns = spans
        names = [axis.name for axis in self._nest.axes]
        self._points = []
        for *steps, column in product(*(range(row.size) for row in rows), range(0, columns.size, self._lanes)):
            active = min(self._lanes, columns.size - column)
            place = [row.start + step for row, step in zip(rows, steps, strict=True)]
            place.append(columns.start + column + symbol(vectors.LANE, active))
            self._points.append(_Point(dict(zip(names, place, strict=True)), active))
        self._loaded: dict[tuple[int, Expr, int, int], Var] = {}

    def emit(self) -> None:
        reduction = self._nest.reduction
        totals = self._reduce(reduction) if reduction else []
        # Column by column, so that few of the values shared down a column are live at once.
        for number, point in sorted(enumerate(self._points), key=lambda p: p[1].place[self._nest.axes[-1].name]):
            values: list[Var] = []
            for step in self._nest.steps:
                if isinstance(step, Reduction):
                    values.append(totals[number])
                elif isinstance(step, Access):
                    values.append(self._read(step, point))
                elif isinstance(step, Apply):
                    values.append(scalar.apply(self._ir, step.op, [values[arg] for arg in step.args]))
                else:
                    values.append(self._ir.constant(step, self._lanes))
            store = self._nest.store.substitute(point.place)
            vectors.store(self._ir, store.tensor, store.offset, values[-1], point.active)

    def _read(self, access: Access, point: _Point) -> Var:
        return self._load(access.tensor, access.offset.substitute(point.place), self._lanes, point.active)

    def _load(self, operand: int, offset: Expr, lanes: int, active: int, fill: float = 0.0) -> Var:
        if not self._tiling.across and not offset.uses(vectors.LANE):
            active = lanes  # One broadcast serves whole and partial vectors alike.
        key = (operand, offset, lanes, active)
        if key not in self._loaded:
            self._loaded[key] = vectors.load(self._ir, operand, offset, lanes, active, fill)
        return self._loaded[key]

    def _reduce(self, reduction: Reduction) -> list[Var]:
        ir, tiling = self._ir, self._tiling
        identity = scalar.IDENTITY[reduction.combine]
        if reduction.initial and not tiling.across:
            totals = [ir.compute("copy", self._read(reduction.initial, point)) for point in self._points]
        else:
            totals = [ir.constant(identity, tiling.lanes if tiling.across else self._lanes) for _ in self._points]
        looped = len(reduction.axes) - (1 if tiling.across else tiling.unrolled)
        with ExitStack() as loops:
            outer = {axis.name: loops.enter_context(ir.loop(axis.extent)) for axis in reduction.axes[:looped]}
            if tiling.across:
                self._accumulate_across(reduction, totals, outer)
            else:
                inner = reduction.axes[looped:]
                names = [axis.name for axis in inner]
                taps = product(*([as_expr(tap) for tap in range(axis.extent)] for axis in inner))
                self._accumulate(reduction, totals, [outer | dict(zip(names, t, strict=True)) for t in taps])
                if tiling.prefetch:
                    self._prefetch(reduction, outer)
        if tiling.across:
            totals = [ir.reduce(reduction.combine, total) for total in totals]
            for total, point in zip(totals, self._points, strict=True):
                if reduction.initial:
                    ir.update(total, reduction.combine, total, self._read(reduction.initial, point))
        return totals

    def _accumulate_across(self, reduction: Reduction, totals: list[Var], outer: dict[str, Expr]) -> None:
        axis, lanes = reduction.axes[-1], self._tiling.lanes
        whole, left_over = divmod(axis.extent, lanes)
        for start, count, active in ((0, whole, lanes), (whole * lanes, 1, left_over)):
            if count and active:
                with self._ir.loop(count) as step:
                    position = step * lanes + start + symbol(vectors.LANE, active)
                    self._accumulate(reduction, totals, [outer | {axis.name: position}], active)

    def _accumulate(self, reduction: Reduction, totals: list[Var], taps: list[Place], active: int = 0) -> None:
        """Add the given taps to every total. Terms with the same open guards share one branch."""
        branches: dict[tuple[Guard, ...], list[_Term]] = {}
        for number, point in enumerate(self._points):
            offsets = [factor.offset.substitute(point.place) for factor in reduction.factors]
            guards = [Guard(guard.value.substitute(point.place), guard.limit) for guard in reduction.guards]
            guards = [guard for guard in guards if not guard.always]
            for tap in taps:
                tests = [Guard(guard.value.substitute(tap), guard.limit) for guard in guards]
                if not any(test.never for test in tests):
                    term = _Term([offset.substitute(tap) for offset in offsets], number, active or point.active)
                    branches.setdefault(tuple(test for test in tests if not test.always), []).append(term)
        identity = scalar.IDENTITY[reduction.combine]
        for open_guards, terms in branches.items():
            self._loaded = {}
            with self._ir.when(*open_guards):
                # In the order of the first factor, each of its values is loaded, used up and dropped.
                for term in sorted(terms, key=lambda term: term.offsets[0].constant):
                    total = totals[term.point]
                    factors = [
                        self._load(factor.tensor, offset, total.lanes, term.active, identity)
                        for factor, offset in zip(reduction.factors, term.offsets, strict=True)
                    ]
                    self._ir.update(total, "fma" if len(factors) == 2 else reduction.combine, *factors, total)
        self._loaded = {}

    def _prefetch(self, reduction: Reduction, step: Place) -> None:
        """The tiles that share a block of packed weights each fetch their part of the block after it."""
        weights, block = reduction.factors[1], self._tiling.tile[-1]
        sharing, number = 1, ZERO
        for axis, span, size in zip(self._nest.axes, self._spans, self._tiling.tile, strict=True):
            if not weights.uses(axis):
                count = -(-axis.extent // size)
                sharing, number = sharing * count, number * count + span.start // size
        depth = volume(reduction.axes)
        strides = [volume(reduction.axes[position + 1 :]) for position in range(len(reduction.axes))]
        done = dot((step[axis.name] for axis in reduction.axes), strides)
        origin = {**self._points[0].place, **dict.fromkeys(step, ZERO)}
        start = weights.offset.substitute(origin).substitute({vectors.LANE: ZERO})
        part = -(-block // sharing)
        for line in range(0, part, LINE_BYTES // ELEMENT_BYTES):
            self._ir.prefetch(weights.tensor, start + depth * block + (number * depth + done) * part + line)
