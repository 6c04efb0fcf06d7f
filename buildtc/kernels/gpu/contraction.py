"""Emits a `Staging`: a matrix product through two alternating stages of shared memory, with register blocking.

A convolution is such a product, whose rows are output pixels and whose depth is the window. While one stage is
multiplied, the next is loaded: by the threads that compute, or by extra planes that only load. The branch on a
thread's role is inside a step and the barrier outside it, which is legal in OpenCL 1.2 and on every sm.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from buildtc.artifacts.expressions import ZERO, Dim, Expr, as_expr, bound, ceil_div, symbol, unravel
from buildtc.kernels import vectors
from buildtc.kernels.gpu.reduction import place_of
from buildtc.kernels.ir import GROUP, SHARED, THREAD, Builder, Var
from buildtc.kernels.loops import left_overs
from buildtc.kernels.nest import Axis, Guard, Nest, volume
from buildtc.kernels.spec import Staging
from buildtc.kernels.tile import Point, Tile

VECTOR = 4  # Elements in the widest load that every GPU has.

_MOST_HELD = 16  # Elements of one operand that a thread keeps in registers on their way to shared memory.


class Product(NamedTuple):
    """A contraction's axes, by their part in a batch of matrix products."""

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: Axis
    depth: tuple[Axis, ...]

    @staticmethod
    def of(nest: Nest) -> Product:
        assert nest.reduction
        *outer, columns = nest.axes
        batch = tuple(filter(nest.reduction.factors[1].uses, outer))
        return Product(batch, tuple(axis for axis in outer if axis not in batch), columns, nest.reduction.axes)

    def blocks(self, staging: Staging) -> tuple[Dim, Dim, Dim]:
        rows, columns = ceil_div(volume(self.rows), staging.rows), ceil_div(self.columns.extent, staging.columns)
        return volume(self.batch), rows, columns


def stage_size(rows: int, columns: int, depth: int) -> int:
    """Each row of the left operand is padded, so that neighbouring rows fall in different banks."""
    return rows * (depth + VECTOR) + depth * columns


def shared_size(rows: int, columns: int, depth: int, slices: int, total_depth: int) -> int:
    """In elements. The slices' partial sums reuse the stages."""
    return max(stage_size(rows, columns, depth) * (1 + (total_depth > depth)), (slices > 1) * slices * rows * columns)


class _Piece(NamedTuple):
    """One load of a stage. It is zeros where the guards fail."""

    target: Expr
    tensor: int
    source: Expr
    width: int
    guards: tuple[Guard, ...]


def emit_staged(ir: Builder, nest: Nest, staging: Staging) -> None:
    _Contraction(ir, nest, staging).emit()


class _Contraction:
    def __init__(self, ir: Builder, nest: Nest, staging: Staging) -> None:
        assert nest.reduction
        self._ir, self._nest, self._reduction, self._staging = ir, nest, nest.reduction, staging
        self._product = product = Product.of(nest)
        blocks = product.blocks(staging)
        group = symbol(GROUP, blocks[0] * blocks[1] * blocks[2])
        batch, row_block, column_block = map(ir.let, unravel(group, blocks), blocks)
        self._batch = place_of(product.batch, batch)
        self._first_row, self._first_column = row_block * staging.rows, column_block * staging.columns
        self._thread = symbol(THREAD, staging.loaders + staging.workers)
        self._steps = ceil_div(volume(product.depth), staging.depth)
        self._stage_size = stage_size(staging.rows, staging.columns, staging.depth)
        self._right_start = staging.rows * (staging.depth + VECTOR)

    def emit(self) -> None:
        ir, staging = self._ir, self._staging
        totals = [[ir.constant(0.0, VECTOR) for _ in range(0, staging.tile[1], VECTOR)] for _ in range(staging.tile[0])]
        working = partial(ir.within, self._thread - staging.loaders, staging.workers)
        self._load_only(ZERO)
        with working() as worker:
            self._start_loads(worker, ZERO)()
        with ir.loop(self._steps) as step:
            if staging.asynchronous:
                ir.wait_for_copies()
            ir.barrier()
            self._load_only(step + 1)
            with working() as worker:
                finish_loads = self._start_loads(worker, step + 1)
                self._multiply(worker, step % 2 * self._stage_size, totals)
                finish_loads()
        if staging.slices == 1:
            with working() as worker:
                for total, row, column in self._owned(worker, totals):
                    self._finish(total, row, column)
            return
        block = staging.rows * staging.columns
        ir.barrier()
        with working() as worker:
            for total, row, column in self._owned(worker, totals):
                ir.store(SHARED, self._roles(worker)[0] * block + row * staging.columns + column, total, VECTOR)
        ir.barrier()
        with working() as worker, ir.share(block // VECTOR, worker, staging.workers) as number:
            total = ir.load(SHARED, number * VECTOR, VECTOR, VECTOR)
            for other in range(1, staging.slices):
                ir.update(total, "add", total, ir.load(SHARED, number * VECTOR + other * block, VECTOR, VECTOR))
            self._finish(total, *unravel(number * VECTOR, (staging.rows, staging.columns)))

    def _roles(self, worker: Expr) -> list[Expr]:
        """A worker's slice, and its place along the rows and the columns."""
        return unravel(worker, (self._staging.slices, *self._staging.threads))

    def _owned(self, worker: Expr, totals: list[list[Var]]) -> list[tuple[Var, Expr, Expr]]:
        """Each total with its row and column in the block. Threads interleave, so neighbours stay adjacent."""
        (_, row, column), (down, across) = self._roles(worker), self._staging.threads
        return [
            (total, row + i * down, (column + j * across) * VECTOR)
            for i, line in enumerate(totals)
            for j, total in enumerate(line)
        ]

    def _multiply(self, worker: Expr, stage: Expr, totals: list[list[Var]]) -> None:
        ir, staging = self._ir, self._staging
        share = staging.depth // staging.slices
        owned = self._owned(worker, totals)
        with ir.loop(share // VECTOR) as quad:
            k = self._roles(worker)[0] * share + quad * VECTOR
            right = {
                column: [
                    ir.load(SHARED, stage + self._right_start + (k + lane) * staging.columns + column, VECTOR, VECTOR)
                    for lane in range(VECTOR)
                ]
                for column in dict.fromkeys(column for _, _, column in owned)
            }
            for row in dict.fromkeys(row for _, row, _ in owned):
                left = ir.load(SHARED, stage + row * (staging.depth + VECTOR) + k, VECTOR, VECTOR)
                for lane in range(VECTOR):
                    factor = ir.shuffle(left, [lane] * VECTOR)
                    for total, _, column in (entry for entry in owned if entry[1] == row):
                        ir.update(total, "fma", factor, right[column][lane], total)

    def _piece(self, operand: int, step: Expr, number: Expr) -> _Piece:
        staging, product, width = self._staging, self._product, self._staging.widths[operand]
        lane = symbol(vectors.LANE, width)
        if operand == 0:
            row, k = unravel(number * width, (staging.rows, staging.depth))
            target, row, k = row * (staging.depth + VECTOR) + k, self._first_row + row, step * staging.depth + k
            place = self._batch | place_of(product.rows, row) | place_of(product.depth, k + lane)
            guards = [Guard(row, volume(product.rows)), *(guard.substitute(place) for guard in self._reduction.guards)]
        else:
            k, column = unravel(number * width, (staging.depth, staging.columns))
            target, column, k = (
                number * width + self._right_start,
                self._first_column + column,
                step * staging.depth + k,
            )
            place = self._batch | {product.columns.name: column + lane} | place_of(product.depth, k)
            guards = [Guard(column, product.columns.extent)]
        source = self._reduction.factors[operand].substitute(place)
        guards = [guard for guard in (Guard(k, volume(product.depth)), *guards) if not guard.always]
        return _Piece(step % 2 * self._stage_size + target, source.tensor, source.offset, width, tuple(guards))

    def _fetch(self, piece: _Piece, *guards: Guard) -> Var:
        value = self._ir.constant(0.0, piece.width)
        with self._ir.when(*guards, *piece.guards):
            loaded = vectors.load(self._ir, piece.tensor, piece.source, piece.width, piece.width, 0.0)
            self._ir.update(value, "copy", loaded)
        return value

    def _copy(self, operand: int, step: Expr, thread: Expr, threads: int) -> None:
        ir = self._ir
        with ir.within(step, self._steps) as step, ir.share(self._staging.pieces(operand), thread, threads) as number:
            piece = self._piece(operand, step, number)
            if self._staging.asynchronous:
                ir.copy_async(
                    piece.target, piece.tensor, piece.source.substitute({vectors.LANE: ZERO}), piece.width, piece.guards
                )
            else:
                ir.store(SHARED, piece.target, self._fetch(piece), piece.width)

    def _load_only(self, step: Expr) -> None:
        staging = self._staging
        if staging.loaders and step.low < bound(self._steps):
            with self._ir.within(self._thread, staging.loaders) as loader:
                for operand in (operand for operand in (0, 1) if staging.specialised[operand]):
                    self._copy(operand, step, loader, staging.loaders)

    def _start_loads(self, worker: Expr, step: Expr) -> Callable[[], None]:
        """Start the workers' loads for a step, and return what completes them. Without asynchronous copies the
        values wait in registers, so that their latency passes during the arithmetic in between."""
        ir, staging = self._ir, self._staging
        held: list[tuple[_Piece, Var, tuple[Guard, ...]]] = []
        for operand in (
            operand for operand in (0, 1) if not staging.specialised[operand] and step.low < bound(self._steps)
        ):
            pieces = self._staging.pieces(operand)
            if staging.asynchronous or pieces * staging.widths[operand] > _MOST_HELD * staging.workers:
                self._copy(operand, step, worker, staging.workers)
                continue
            for first in range(0, pieces, staging.workers):
                guards = (Guard(step, self._steps), Guard(worker + first, pieces))
                piece = self._piece(operand, step, worker + first)
                held.append((piece, self._fetch(piece, *guards), guards))

        def finish() -> None:
            for piece, value, guards in held:
                with ir.when(*guards):
                    ir.store(SHARED, piece.target, value, piece.width)

        return finish

    def _finish(self, total: Var, row: Expr, column: Expr) -> None:
        ir, product = self._ir, self._product
        vector, whole = (self._first_column + column) // VECTOR, product.columns.extent // VECTOR

        def finish(start: Expr, active: int) -> None:
            column = {product.columns.name: start + symbol(vectors.LANE, active)}
            point = Point(self._batch | place_of(product.rows, m) | column, active)
            Tile(ir, self._nest, VECTOR, [point]).finish_partial(self._reduction, [total])

        with ir.within(self._first_row + row, volume(product.rows)) as m:
            if bound(whole):
                with ir.within(vector, whole) as number:
                    finish(number * VECTOR, VECTOR)
            for _, active in left_overs(ir, product.columns.extent, VECTOR, exact=True):
                with ir.when(Guard(vector - whole, 1)):
                    finish(as_expr(whole * VECTOR), active)
