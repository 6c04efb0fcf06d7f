"""Emits a `Staging`: a matrix product through two alternating stages of shared memory, with register blocking.

A convolution is such a product, whose rows are output pixels and whose depth is the window. While one stage is
multiplied, the next is loaded: by the threads that compute, or by extra planes that only load. The branch on a
thread's role is inside a step and the barrier outside it, which is legal in OpenCL 1.2 and on every sm.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import ZERO, Dim, Expr, as_expr, bound, ceil_div, symbol, unravel
from buildtc.kernels import vectors
from buildtc.kernels.builder import Builder
from buildtc.kernels.gpu.prologue import emit_prologue
from buildtc.kernels.gpu.reduction import place_of
from buildtc.kernels.ir import GROUP, SHARED, SHARED_AS, THREAD, Var
from buildtc.kernels.loops import left_overs
from buildtc.kernels.nest import Access, Axis, Guard, Nest, volume
from buildtc.kernels.spec import ELEMENT_BYTES, Staging
from buildtc.kernels.tile import Point, Tile

VECTOR = 4  # Elements in the widest load that every GPU has.
FRAGMENT = 8  # The side of the matrices that a warp reads for its tensor cores. A row of one is 16 bytes.

_MOST_HELD = 16  # Registers of a thread that hold one operand on its way to shared memory.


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


class Stages(NamedTuple):
    """How a block lies in shared memory. Lines are padded, so that those read together fall in different banks."""

    left_pitch: int
    right_pitch: int
    right_start: int
    size: int  # Of one stage, in its own elements.
    sums_pitch: int  # Of the partial sums that reuse the stages at the end, or 0 if they stay in registers.
    words: int  # In all.

    @staticmethod
    def of(staging: Staging, total_depth: int) -> Stages:
        rows, columns, depth, padding = staging.rows, staging.columns, staging.depth, FRAGMENT * bool(staging.mma)
        left_pitch = depth + (padding or VECTOR)
        right_lines, right_pitch = (columns, left_pitch) if staging.transposed else (depth, columns + padding)
        size = rows * left_pitch + right_lines * right_pitch
        sums_pitch = columns + padding if staging.slices > 1 or staging.mma else 0
        words = size * (1 + (total_depth > depth)) * ITEM_BYTES[staging.dtype] // ELEMENT_BYTES
        words = max(words, staging.slices * rows * sums_pitch)
        return Stages(left_pitch, right_pitch, rows * left_pitch, size, sums_pitch, words)


class _Piece(NamedTuple):
    """One load of a stage. It is zeros where the guards fail."""

    target: Expr
    tensor: int
    source: Expr
    width: int
    guards: tuple[Guard, ...]


class Contraction:
    def __init__(self, ir: Builder, nest: Nest, staging: Staging, prologue: Nest | None) -> None:
        assert nest.reduction
        self._prologue = prologue
        self._ir, self._nest, self._reduction, self._staging = ir, nest, nest.reduction, staging
        self._product = product = Product.of(nest)
        blocks = product.blocks(staging)
        group = symbol(GROUP, blocks[0] * blocks[1] * blocks[2])
        batch, row_block, column_block = map(ir.let, unravel(group, blocks), blocks)
        self._batch = place_of(product.batch, batch)
        self._first_row, self._first_column = row_block * staging.rows, column_block * staging.columns
        self._thread = symbol(THREAD, staging.loaders + staging.workers)
        self._steps = ceil_div(volume(product.depth), staging.depth)
        self._stages, self._stage = Stages.of(staging, bound(volume(product.depth))), SHARED_AS[staging.dtype]

    def emit(self) -> None:
        ir, staging, totals, pitch = self._ir, self._staging, self._zeros(), self._stages.sums_pitch
        working = partial(ir.within, self._thread - staging.loaders, staging.workers)
        self._load_only(ZERO)
        with working() as worker:
            self._start_loads(worker, ZERO)()
        with ir.loop(self._steps) as step:
            if self._is_asynchronous(0) or self._is_asynchronous(1):
                ir.wait_for_copies()
            ir.barrier()
            self._load_only(step + 1)
            with working() as worker:
                finish_loads = self._start_loads(worker, step + 1)
                self._multiply(worker, step % 2 * self._stages.size, totals)
                finish_loads()
        if not pitch:
            with working() as worker:
                for total, row, column in self._owned(worker, totals):
                    self._finish(total, row, column)
            return
        block = staging.rows * pitch
        ir.barrier()
        with working() as worker:
            for total, row, column in self._owned(worker, totals):
                ir.store(SHARED, self._roles(worker)[0] * block + row * pitch + column, total, total.lanes)
        ir.barrier()
        count = staging.rows * staging.columns // VECTOR
        with working() as worker, ir.share(count, worker, staging.workers) as number:
            row, column = unravel(number * VECTOR, (staging.rows, staging.columns))
            total = ir.load(SHARED, row * pitch + column, VECTOR, VECTOR)
            for other in range(1, staging.slices):
                ir.update(total, "add", total, ir.load(SHARED, other * block + row * pitch + column, VECTOR, VECTOR))
            self._finish(total, row, column)

    def _zeros(self) -> list[list[Var]]:
        rows, columns = self._staging.tile
        return [[self._ir.constant(0.0, VECTOR) for _ in range(0, columns, VECTOR)] for _ in range(rows)]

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
        ir, staging, stages = self._ir, self._staging, self._stages
        share = staging.depth // staging.slices
        owned = self._owned(worker, totals)
        with ir.loop(share // VECTOR) as quad:
            k = self._roles(worker)[0] * share + quad * VECTOR
            line = stage + stages.right_start + k * stages.right_pitch
            right = {
                column: [
                    ir.load(SHARED, line + lane * stages.right_pitch + column, VECTOR, VECTOR) for lane in range(VECTOR)
                ]
                for column in dict.fromkeys(column for _, _, column in owned)
            }
            for row in dict.fromkeys(row for _, row, _ in owned):
                left = ir.load(SHARED, stage + row * stages.left_pitch + k, VECTOR, VECTOR)
                for lane in range(VECTOR):
                    factor = ir.shuffle(left, [lane] * VECTOR)
                    for total, _, column in (entry for entry in owned if entry[1] == row):
                        ir.update(total, "fma", factor, right[column][lane], total)

    def _piece(self, operand: int, step: Expr, number: Expr) -> _Piece:
        staging, product, width = self._staging, self._product, self._staging.widths[operand]
        lane, stages = symbol(vectors.LANE, width), self._stages
        if operand == 0:
            strip, k = unravel(number * width, (staging.rows // staging.strip, staging.depth))
            row = strip * staging.strip
            target, row, k = row * stages.left_pitch + k, self._first_row + row, step * staging.depth + k
            place = self._batch | place_of(product.rows, row) | place_of(product.depth, k + lane)
            guards = [Guard(row, volume(product.rows)), *(guard.substitute(place) for guard in self._reduction.guards)]
        else:
            flip = -1 if staging.transposed else 1
            line, along = unravel(number * width, (staging.depth, staging.columns)[::flip])
            target = stages.right_start + line * stages.right_pitch + along
            (k, column), (k_lane, column_lane) = (line, along)[::flip], (ZERO, lane)[::flip]
            column, k = self._first_column + column, step * staging.depth + k
            place = self._batch | {product.columns.name: column + column_lane} | place_of(product.depth, k + k_lane)
            guards = [Guard(column, product.columns.extent)]
        source = self._reduction.factors[operand].substitute(place)
        guards = [guard for guard in (Guard(k, volume(product.depth)), *guards) if not guard.always]
        return _Piece(step % 2 * stages.size + target, source.tensor, source.offset, width, tuple(guards))

    def _is_asynchronous(self, operand: int) -> bool:
        """Such a copy converts nothing, and moves whole words."""
        staging = self._staging
        size = staging.widths[operand] * ITEM_BYTES[staging.dtype]
        return staging.asynchronous and not staging.converted[operand] and size >= ELEMENT_BYTES

    def _held_as(self, operand: int) -> str:
        return "float32" if self._staging.converted[operand] or self._staging.dtype == "float32" else "uint16"

    def _fetch(self, operand: int, piece: _Piece, *guards: Guard) -> Var:
        ir, width = self._ir, piece.width
        value = ir.constant(0, width, self._held_as(operand))
        with ir.when(*guards, *piece.guards):
            if value.dtype == "float32":
                loaded = vectors.load(ir, piece.tensor, piece.source, width, width, 0.0)
            else:
                loaded = ir.load_bits(
                    piece.tensor, piece.source.substitute({vectors.LANE: ZERO}), "uint16", width, width
                )
            ir.update(value, "copy", loaded)
        return value

    def _copy(self, operand: int, step: Expr, thread: Expr, threads: int) -> None:
        ir = self._ir
        with ir.within(step, self._steps) as step, ir.share(self._staging.pieces(operand), thread, threads) as number:
            piece = self._piece(operand, step, number)
            if operand == 0 and self._prologue:
                self._compute(self._prologue, piece)
            elif self._is_asynchronous(operand):
                ir.copy_async(
                    piece.target, piece.tensor, piece.source.substitute({vectors.LANE: ZERO}), piece.width, piece.guards
                )
            else:
                ir.store(self._stage, piece.target, self._fetch(operand, piece), piece.width)

    def _compute(self, prologue: Nest, piece: _Piece) -> None:
        ir, pitch = self._ir, self._stages.left_pitch
        strip, element = axes = Axis("strip", self._staging.strip), Axis("element", piece.width)
        for row in range(strip.most if piece.guards else 0):
            ir.store(self._stage, piece.target + row * pitch, ir.constant(0.0, piece.width), piece.width)
        with ir.when(*piece.guards):
            target = Access(self._stage, (piece.target + strip.index * pitch + element.index,))
            emit_prologue(ir, prologue, piece.source.substitute({vectors.LANE: ZERO}), axes, target)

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
        order = (1, 0) if self._prologue else (0, 1)  # The weights are on their way while it computes.
        for operand in (n for n in order if not staging.specialised[n] and step.low < bound(self._steps)):
            pieces = self._staging.pieces(operand)
            registers = -(-staging.widths[operand] * ITEM_BYTES[self._held_as(operand)] // ELEMENT_BYTES)
            direct = self._is_asynchronous(operand) or (operand == 0 and self._prologue)
            if direct or pieces * registers > _MOST_HELD * staging.workers:
                self._copy(operand, step, worker, staging.workers)
                continue
            for first in range(0, pieces, staging.workers):
                guards = (Guard(step, self._steps), Guard(worker + first, pieces))
                piece = self._piece(operand, step, worker + first)
                held.append((piece, self._fetch(operand, piece, *guards), guards))

        def finish() -> None:
            for piece, value, guards in held:
                with ir.when(*guards):
                    ir.store(self._stage, piece.target, value, piece.width)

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
