"""Chooses the block of a staged contraction: the one with the least estimated time that the target allows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from math import gcd, inf, prod

from buildtc.artifacts.expressions import ZERO, Expr, bound
from buildtc.kernels.gpu.contraction import FRAGMENT, VECTOR, Product, Stages
from buildtc.kernels.gpu.device import (
    CORE_THREADS,
    GLOBAL_LOAD_COST,
    MMA_COST,
    SHARED_LOAD_COST,
    STEP_LATENCY,
    Device,
    powers,
)
from buildtc.kernels.gpu.tensor_cores import SQUARE, WARP
from buildtc.kernels.nest import Axis, Nest, volume
from buildtc.kernels.spec import ELEMENT_BYTES, Staging

_MOST_TILES = 16  # Of a warp's tensor cores. Their sums take 64 of a thread's registers.

_Block = tuple[tuple[int, int], tuple[int, int], int]  # A staging's tile, threads and slices.


def best_staging(nest: Nest, gpu: Device, factors: tuple[str, ...]) -> tuple[float, Staging | None]:
    """With its time. None if the target's limits allow no block."""
    axes, loading = Product.of(nest), _loading(nest, gpu, factors)
    batch, rows, columns, depth = (bound(volume(part)) for part in (axes.batch, axes.rows, [axes.columns], axes.depth))
    timed = []
    for tile, threads, slices in (_warp_blocks if gpu.mma else _thread_blocks)(rows, columns, depth, gpu):
        height, width, workers = tile[0] * threads[0], tile[1] * threads[1], prod(threads) * slices
        crowding = gpu.crowding(batch * -(-rows // height) * -(-columns // width), workers)
        meets = slices > 1 or bool(gpu.mma)
        ending = prod(tile) / VECTOR * (GLOBAL_LOAD_COST + meets * 2 * SHARED_LOAD_COST)
        if gpu.mma:
            each = (prod(tile) / 4 * MMA_COST + (tile[0] / 2 + tile[1] / 4) * SHARED_LOAD_COST) / SQUARE
        else:
            each = prod(tile) + sum(tile) / VECTOR * SHARED_LOAD_COST
        for share in (16, 32, 64) if gpu.mma else (4, 8, 16, 32):
            stage, steps = share * slices, -(-depth // (share * slices))
            lefts, rights = (
                -(-n * stage // (w * workers)) for n, w in zip((height, width), loading.widths, strict=True)
            )
            step = share * each + (lefts + rights) * GLOBAL_LOAD_COST
            time = (steps * step + ending) * crowding + (steps + 2 * meets) * STEP_LATENCY
            timed.append((time, tile, threads, slices, stage))

    def fitting(
        entries: Iterator[tuple[float, tuple[int, int], tuple[int, int], int, int]],
    ) -> Iterator[tuple[float, Staging]]:
        for time, tile, threads, slices, stage in entries:
            staging = replace(loading, tile=tile, threads=threads, slices=slices, depth=stage)
            if Stages.of(staging, depth).words * ELEMENT_BYTES <= gpu.shared_bytes:
                yield time, staging

    timed.sort()
    # Load-only planes may not fit beside the best block. One that sums in the same order gives the same bits.
    _, best = next(fitting(iter(timed)), (inf, loading))
    same_order = (entry for entry in timed if entry[3:] == (best.slices, best.depth))
    for time, staging in fitting(chain(same_order, timed)):
        staging = _with_loaders(staging, gpu)
        if staging.loaders + staging.workers <= gpu.max_threads:
            return time, staging
    return inf, None


def _loading(nest: Nest, gpu: Device, factors: tuple[str, ...]) -> Staging:
    """A staging with no block yet: how its operands get to shared memory."""
    assert nest.reduction
    axes, (left, right) = Product.of(nest), nest.reduction.factors
    dtype = gpu.precision if gpu.mma and gpu.precision else "float32"
    converted = (factors[0] != dtype, factors[1] != dtype)
    options = [(FRAGMENT, 4, 2)[other:] if gpu.mma else (VECTOR,) for other in converted]
    guarded = any(guard.value.uses(axes.depth[-1].name) for guard in nest.reduction.guards)
    by_row, by_column = (_load_width(right.offset, along, options[1]) for along in (axes.columns, axes.depth[-1]))
    transposed = bool(gpu.mma) and by_column > by_row
    widths = (
        1 if guarded else _load_width(left.offset, axes.depth[-1], options[0]),
        by_column if transposed else by_row,
    )
    return Staging(
        (0, 0), (0, 0), 0, 0, widths, gpu.specialised, 0, gpu.asynchronous, converted, dtype, gpu.mma, transposed
    )


def _load_width(offset: Expr, along: Axis, options: tuple[int, ...]) -> int:
    """The widest vector that is always adjacent, aligned, and in range or out of it as one."""
    start = offset.substitute({along.name: ZERO})
    aligned = (width for width in options if start.is_multiple_of(width) and along.extent % width == 0)
    return next(aligned, 1) if offset.stride(along.name) == 1 else 1


def load_only_planes(useful: int, compute_planes: int) -> int:
    """The divisor of the planes that an operand can keep busy that is nearest the compute planes, ties going up."""
    divisors = [planes for planes in range(1, useful + 1) if useful % planes == 0]
    return min(divisors, key=lambda planes: (abs(planes - compute_planes), -planes))


def _with_loaders(staging: Staging, gpu: Device) -> Staging:
    useful = [-(-staging.pieces(operand) // gpu.plane) for operand in (0, 1) if staging.specialised[operand]]
    planes = load_only_planes(gcd(*useful), staging.workers // gpu.plane) if useful else 0
    return replace(staging, loaders=planes * gpu.plane)


def _thread_blocks(rows: int, columns: int, depth: int, gpu: Device) -> Iterator[_Block]:
    """Each that makes whole planes, and is not twice too large."""
    most = min(CORE_THREADS, gpu.max_threads)
    for tile in product(powers(min(8, 2 * rows - 1)), (VECTOR, 2 * VECTOR)[: 1 + (columns > VECTOR)]):
        for across in powers(min(16, most, max(1, (2 * columns - 1) // tile[1]))):
            for slices in powers(min(32, most // across, max(1, depth // VECTOR))):
                for workers in (count for count in powers(most) if count >= max(gpu.plane, across * slices)):
                    down = workers // (across * slices)
                    if down * tile[0] < 2 * rows or (workers == gpu.plane and tile[0] == 1):
                        yield tile, (down, across), slices


def _warp_blocks(rows: int, columns: int, depth: int, gpu: Device) -> Iterator[_Block]:
    """Each that is not twice too large. A warp has whole squares, and leaves room for as many warps that only load."""
    most = min(CORE_THREADS, gpu.max_threads) // gpu.plane // 2
    most_down, most_across = (max(1, (2 * extent - 1) // SQUARE) for extent in (rows, columns))
    for high, wide in product(powers(min(4, most_down)), powers(min(4, most_across))):
        for down, across in product(powers(min(most, most_down // high)), powers(min(most, most_across // wide))):
            for slices in powers(min(most // (down * across), max(1, depth // SQUARE))):
                if 2 * high * wide <= _MOST_TILES:
                    yield (2 * high, 4 * wide), (WARP[0] * down, WARP[1] * across), slices
