"""Emits `Rows`: a formula that reduces along one axis and then uses the result, as softmax and the norms do.

Each reduction is a pass over the row, which is still in the cache for the next. The last pass stores. What does
not change along the row is computed once, and the rest again in each pass that needs it, but for a costly
function that the last reduction reads: that waits in the result's own memory.
"""

from __future__ import annotations

from collections.abc import Iterator

from buildtc.artifacts.expressions import Dim, Expr, as_dim, as_expr, ceil_div, product, symbol, unravel
from buildtc.kernels import scalar, vectors
from buildtc.kernels.builder import Builder
from buildtc.kernels.gpu.reduction import combine_parts
from buildtc.kernels.ir import GROUP, SHARED, THREAD, Var
from buildtc.kernels.loops import left_overs, vector_steps
from buildtc.kernels.nest import Along, Apply, Guard, Index, Nest, Reduction
from buildtc.kernels.spec import Rows
from buildtc.kernels.tile import Place, Point, Tile
from buildtc.kernels.vectors import LANE

_COSTLY = ("exp", "pow")


def row_tasks(nest: Nest, rows: Rows) -> dict[str, Dim]:
    """How many tasks there are along each axis but the row's. Vectors run along the last axis, whichever it is."""
    counts = {axis.name: axis.extent for axis in nest.axes[:-1]}
    counts[nest.axes[-1].name] = ceil_div(nest.axes[-1].extent, rows.lanes)
    if rows.together > 1:
        counts[nest.axes[-2].name] = ceil_div(nest.axes[-2].extent, rows.together)
    assert nest.row
    del counts[nest.row.name]
    return counts


def emit_rows(ir: Builder, nest: Nest, rows: Rows) -> None:
    counts, last, lanes = row_tasks(nest, rows), nest.axes[-1], rows.lanes
    total = product(counts.values())
    with ir.loop(total, shared=True) if rows.threads == 1 else ir.within(symbol(GROUP, total), total) as task:
        place = dict(zip(counts, map(ir.let, unravel(task, list(counts.values())), counts.values()), strict=True))
        if rows.together > 1:
            _emit_together(ir, nest, rows, place)
            return
        if last == nest.row:
            _Row(ir, nest, rows, place, lanes).emit()
            return
        vector, whole = place[last.name], last.extent // lanes
        if whole != 0:
            with ir.within(vector, whole) as number:
                _Row(ir, nest, rows, place | {last.name: number * lanes + symbol(LANE, lanes)}, lanes).emit()
        for start, active in left_overs(ir, last.extent, lanes):
            with ir.when(Guard(vector - whole, 1)):
                _Row(ir, nest, rows, place | {last.name: start + symbol(LANE, active)}, active).emit()


def _emit_together(ir: Builder, nest: Nest, rows: Rows, place: Place) -> None:
    axis, count = nest.axes[-2], rows.together
    task, whole = place[axis.name], axis.extent // count

    def row(position: Expr) -> _Row:
        return _Row(ir, nest, rows, {**place, axis.name: position}, rows.lanes)

    with ir.within(task, whole) as number:
        ir.interleave(row(number * count + step).emit for step in range(count))
    if as_dim(axis.extent % count) != 0:
        with ir.when(Guard(task - whole, 1)), ir.loop(axis.extent % count) as step:
            row(step + whole * count).emit()


class _Row:
    def __init__(self, ir: Builder, nest: Nest, rows: Rows, place: Place, active: int) -> None:
        assert nest.row
        self._ir, self._nest, self._rows, self._place, self._active = ir, nest, rows, place, active
        self._axis, self._across = nest.row, nest.row == nest.axes[-1]
        self._varying = nest.varying(nest.row)
        self._can_keep = ir.can_keep(nest.store.tensor)
        self._uniform: dict[int, Var] = {}

    def emit(self) -> None:
        ir, steps, point = self._ir, self._nest.steps, Point(self._place, self._active)
        last = max(number for number, step in enumerate(steps) if isinstance(step, Along))
        kept = None
        for number, step in enumerate(steps):
            if isinstance(step, Along):
                source = steps[step.arg]
                if number == last and self._can_keep and isinstance(source, Apply) and source.op in _COSTLY:
                    kept = step.arg
                self._uniform[number] = self._reduce(step, keep=kept is not None)
            elif not self._varying[number]:
                self._uniform[number] = self._value(number, point, dict(self._uniform))
        for point in self._points():
            values = dict(self._uniform)
            if kept is not None:
                values[kept] = Tile(ir, self._nest, self._rows.lanes, [point]).value(self._nest.store, {}, point)
            self._store(self._value(len(steps) - 1, point, values), point)

    def _store(self, value: Var, point: Point) -> None:
        store = self._nest.store.substitute(point.place)
        vectors.store(self._ir, store.tensor, store.offset, value, point.active)

    def _points(self) -> Iterator[Point]:
        """This thread's points of the row. While the caller holds one, it emits inside the loop over them."""
        ir, (lanes, threads), extent = self._ir, (self._rows.lanes, self._rows.threads), self._axis.extent

        def at(position: Expr, active: int) -> Point:
            return Point({**self._place, self._axis.name: position}, active)

        if not self._across:
            with ir.loop(extent) as position:
                yield at(position, self._active)
        elif threads == 1:
            yield from (at(*step) for step in vector_steps(ir, extent, lanes))
        else:
            with ir.share(extent // lanes, symbol(THREAD, threads), threads) as number:
                yield at(number * lanes + symbol(LANE, lanes), lanes)

    def _value(self, number: int, point: Point, values: dict[int, Var]) -> Var:
        if number not in values:
            step = self._nest.steps[number]
            assert not isinstance(step, Along | Index | Reduction)
            for arg in step.args if isinstance(step, Apply) else ():
                self._value(arg, point, values)
            values[number] = Tile(self._ir, self._nest, self._rows.lanes, [point]).value(step, values, point)
        return values[number]

    def _reduce(self, step: Along, keep: bool) -> Var:
        ir, lanes, threads = self._ir, self._rows.lanes, self._rows.threads
        nothing = scalar.identity(step.combine, "float32")
        total = ir.constant(nothing, lanes)
        for point in self._points():
            value = self._value(step.arg, point, dict(self._uniform))
            if keep:
                self._store(value, point)
            if self._across and point.active < lanes:
                active = ir.join([ir.constant(1, 1, "uint8")] * point.active, lanes, 0)
                value = ir.compute("select", active, value, nothing)
            ir.update(total, step.combine, total, value)
        if not self._across:
            return total
        total = ir.reduce(step.combine, total) if lanes > 1 else total
        if threads > 1:
            thread = symbol(THREAD, threads)
            combine_parts(ir, step.combine, total, thread, thread, threads, 1)
            with ir.when(Guard(thread, 1)):
                ir.store(SHARED, as_expr(threads), total, 1)
            ir.barrier()
            total = ir.load(SHARED, as_expr(threads))
        return ir.shuffle(total, [0] * lanes)
