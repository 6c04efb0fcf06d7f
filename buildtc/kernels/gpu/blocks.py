"""Chooses the block of a staged contraction: the one with the least estimated time that the target allows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from math import gcd
from operator import attrgetter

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


def best_staging(nest: Nest, gpu: Device, factors: tuple[str, ...]) -> Staging | None:
    """None if the target's limits allow no block."""
    sizes, loading = _sizes(nest), _loading(nest, gpu, factors)
    timed = sorted(
        (_time(sizes, loading.widths, gpu, block, share, strip), block, share, strip)
        for block in (_warp_blocks if gpu.mma else _thread_blocks)(*sizes[1:], gpu)
        for share in ((16, 32, 64) if gpu.mma else (4, 8, 16, 32))
        for strip in powers(min(block[0][0] * block[1][0], 1 << max(0, len(gpu.prologue_costs) - 1)))
    )

    def fitting() -> Iterator[Staging]:
        for _, (tile, threads, slices), share, strip in timed:
            staging = replace(loading, tile=tile, threads=threads, slices=slices, depth=share * slices, strip=strip)
            if Stages.of(staging, sizes[-1]).words * ELEMENT_BYTES <= gpu.shared_bytes:
                yield staging

    # Load-only planes may not fit beside the best block. One that sums in the same order gives the same bits.
    order = attrgetter("slices", "depth", "strip")
    best = order(next(fitting(), loading))
    same_order = (other for other in fitting() if order(other) == best)
    candidates = (_with_loaders(staging, gpu) for staging in chain(same_order, fitting()))
    return next((staging for staging in candidates if staging.loaders + staging.workers <= gpu.max_threads), None)


def staging_time(nest: Nest, staging: Staging, gpu: Device) -> float:
    block = (staging.tile, staging.threads, staging.slices)
    return _time(_sizes(nest), staging.widths, gpu, block, staging.depth // staging.slices, staging.strip)


def _sizes(nest: Nest) -> tuple[int, int, int, int]:
    axes = Product.of(nest)
    return bound(volume(axes.batch)), bound(volume(axes.rows)), axes.columns.most, bound(volume(axes.depth))


def _time(
    sizes: tuple[int, int, int, int], widths: tuple[int, int], gpu: Device, block: _Block, share: int, strip: int
) -> float:
    """`share` is the depth of each slice's part of a stage."""
    (batch, rows, columns, depth), ((high, wide), (down, across), slices) = sizes, block
    height, width, workers, stage = high * down, wide * across, down * across * slices, share * slices
    steps, meets = -(-depth // stage), slices > 1 or bool(gpu.mma)
    lefts, rights = -(-height * stage // (strip * widths[0] * workers)), -(-width * stage // (widths[1] * workers))
    if gpu.mma:
        step = share / SQUARE * (high * wide / 4 * MMA_COST + (high / 2 + wide / 4) * SHARED_LOAD_COST)
    else:
        step = share * (high * wide + (high + wide) / VECTOR * SHARED_LOAD_COST)
    step += (lefts + rights) * GLOBAL_LOAD_COST
    ending = high * wide / VECTOR * (GLOBAL_LOAD_COST + meets * 2 * SHARED_LOAD_COST)
    crowding = gpu.crowding(batch * -(-rows // height) * -(-columns // width), workers)
    time = (steps * step + ending) * crowding + (steps + 2 * meets) * STEP_LATENCY
    if gpu.prologue_costs:  # It waits for its own loads, unless other groups have work meanwhile.
        cost, piece = gpu.prologue_costs[strip.bit_length() - 1], strip * widths[0]
        whole, left_over = divmod(depth, stage)
        turns = whole * lefts - (-min(height, rows) * left_over // (piece * workers))
        time += turns * max(cost * crowding, cost + STEP_LATENCY)
    return time


def _loading(nest: Nest, gpu: Device, factors: tuple[str, ...]) -> Staging:
    """A staging with no block yet: how its operands get to shared memory."""
    assert nest.reduction
    axes, (left, right) = Product.of(nest), nest.reduction.factors
    dtype = gpu.precision if gpu.mma and gpu.precision else "float32"
    converted = (factors[0] != dtype or bool(gpu.prologue_costs), factors[1] != dtype)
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
    """Each that is not twice too large. A warp has whole squares, and slices leave room for load-only warps."""
    most = min(CORE_THREADS, gpu.max_threads) // gpu.plane
    most_down, most_across = (max(1, (2 * extent - 1) // SQUARE) for extent in (rows, columns))
    for high, wide in product(powers(min(4, most_down)), powers(min(4, most_across))):
        for down, across in product(powers(min(most, most_down // high)), powers(min(most, most_across // wide))):
            for slices in powers(min(most // 2, most // (down * across), max(1, depth // SQUARE))):
                if 2 * high * wide <= _MOST_TILES:
                    yield (2 * high, 4 * wide), (WARP[0] * down, WARP[1] * across), slices
