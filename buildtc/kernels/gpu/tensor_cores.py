"""Emits a `Staging` whose 16-bit stages are multiplied by tensor cores, into float32 sums.

A warp holds a grid of 16 x 8 tiles. In each, its thread `t` has columns `t % 4 * 2` and the next, of rows `t // 4`
and the one 8 below. The sums leave through shared memory, so that neighbouring threads store adjacent vectors.
"""

from __future__ import annotations

from buildtc.artifacts.expressions import Expr, unravel
from buildtc.kernels.gpu.contraction import FRAGMENT, Contraction
from buildtc.kernels.ir import LoadFragments, Var

WARP = (8, 4)  # Its threads, along the rows and the columns of a tile.
SQUARE = 2 * FRAGMENT  # The side of the four matrices that one load reads.


class TensorContraction(Contraction):
    def _zeros(self) -> list[list[Var]]:
        rows, columns = self._staging.tile
        return [[self._ir.constant(0.0, 4) for _ in range(columns // 2)] for _ in range(rows // 2)]

    def _roles(self, worker: Expr) -> list[Expr]:
        """A worker's slice, its warp's first row and column, and its place in the warp."""
        staging = self._staging
        warps = [threads // side for threads, side in zip(staging.threads, WARP, strict=True)]
        part, down, across, lane = unravel(worker, (staging.slices, *warps, WARP[0] * WARP[1]))
        return [part, down * (staging.rows // warps[0]), across * (staging.columns // warps[1]), lane]

    def _owned(self, worker: Expr, totals: list[list[Var]]) -> list[tuple[Var, Expr, Expr]]:
        _, row, column, lane = self._roles(worker)
        row, column = row + lane // WARP[1], column + lane % WARP[1] * 2
        return [
            (self._ir.shuffle(total, [2 * half, 2 * half + 1]), row + (2 * i + half) * FRAGMENT, column + j * FRAGMENT)
            for i, line in enumerate(totals)
            for j, total in enumerate(line)
            for half in (0, 1)
        ]

    def _multiply(self, worker: Expr, stage: Expr, totals: list[list[Var]]) -> None:
        ir, staging, stages = self._ir, self._staging, self._stages
        part, row, column, lane = self._roles(worker)
        share, count = staging.depth // staging.slices, staging.mma // FRAGMENT
        # The left matrices go down the rows first, and the right ones along the depth first.
        second, first, line = unravel(lane, (2, 2, FRAGMENT))
        left_start = stage + (row + first * FRAGMENT + line) * stages.left_pitch + part * share + second * FRAGMENT
        along_k, along_columns = (1, stages.right_pitch) if staging.transposed else (stages.right_pitch, 1)
        right_start = stage + stages.right_start + line * stages.right_pitch
        right_start += (part * share + first * FRAGMENT) * along_k + (column + second * FRAGMENT) * along_columns
        for k in range(0, share, SQUARE):
            rights = [
                self._fragments(right_start + k * along_k + j * SQUARE * along_columns, not staging.transposed)
                for j in range(len(totals[0]) // 2)
            ]
            for i, tiles in enumerate(totals):
                lefts = self._fragments(left_start + i * SQUARE * stages.left_pitch + k, False)
                for start in range(0, 2, count):
                    left = ir.shuffle(lefts, range(2 * start, 2 * (start + count)))
                    for j, total in enumerate(tiles):
                        right = ir.shuffle(rights[j // 2], [j % 2 * 2 + start + n for n in range(count)])
                        ir.update(total, f"mma_{staging.dtype}", left, right, total)

    def _fragments(self, offset: Expr, transposed: bool) -> Var:
        target = self._ir.variable(4, "uint32")
        self._ir.body.append(LoadFragments(target, self._stage, offset, transposed))
        return target
