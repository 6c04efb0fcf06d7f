"""Chooses how a nest runs on a GPU, from its shape and the target's limits alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import chain, product
from math import gcd, prod
from typing import NamedTuple

from buildtc.artifacts.dtypes import stored_as
from buildtc.artifacts.expressions import ZERO, Dim, Expr, as_dim, bound, ceil_div, maximum
from buildtc.artifacts.expressions import product as multiplied
from buildtc.kernels.gpu.contraction import VECTOR, Product, shared_size
from buildtc.kernels.gpu.reduction import split_groups
from buildtc.kernels.nest import Axis, Nest, Reduction, volume
from buildtc.kernels.rows import row_tasks
from buildtc.kernels.spec import (
    ELEMENT_BYTES,
    Narrowing,
    Rows,
    Scheduled,
    Spec,
    Splitting,
    Staging,
    Tiling,
    better_across,
    even_size,
    is_outer_product,
    unrolled_axes,
    with_lane_axis,
)

_GROUP = 128  # Threads in a group that needs no particular number: several groups fit one core.
_CORE_THREADS = 256  # About how many threads keep one core of a GPU busy.
_SHORTEST_SPLIT = 32  # A shorter reduction is done before its threads could meet.
_WIDEST_WINDOW_TILE = 4

# In multiply-adds of one thread.
_SHARED_LOAD_COST = 6
_GLOBAL_LOAD_COST = 24  # With its address, its guards and its store to shared memory.
_STEP_LATENCY = 200  # A barrier, and what is left of a load's latency.


class Grid(NamedTuple):
    groups: Dim
    shared: int  # Elements.


@dataclass(frozen=True)
class Gpu:
    plane: int
    max_threads: int
    shared_bytes: int
    busy_threads: int
    asynchronous: bool
    specialised: tuple[bool, bool]
    precision: str | None

    mixes_nests = False
    copies_to_pad = False  # A test is cheap beside a load, and a launch is not.

    def narrows(self, nest: Nest) -> Narrowing:
        return Narrowing(False, False)

    def schedule(self, nest: Nest, whole_vectors: bool, factors: tuple[str, ...]) -> Scheduled:
        if nest.row:
            return Scheduled(nest, _rows(nest, self, whole_vectors))
        if any(stored_as(dtype) != "float32" for dtype in factors):  # Shared memory holds nothing else.
            nest = with_lane_axis(nest, across=False)
            return Scheduled(nest, _tiling(nest, self))
        return _schedule(nest, self, whole_vectors)

    def threads(self, nests: tuple[Scheduled, ...]) -> int:
        choice = nests[0].choice  # Only a tiling shares its kernel with other nests.
        if isinstance(choice, Rows) and choice.threads > 1:
            return choice.threads
        if isinstance(choice, Tiling | Rows):
            return min(_GROUP, self.max_threads)
        return choice.loaders + choice.workers if isinstance(choice, Staging) else choice.points * choice.splits


def grid(spec: Spec) -> Grid:
    grids = [_grid(scheduled, spec.threads) for scheduled in spec.nests]
    return Grid(as_dim(reduce(maximum, (groups for groups, _ in grids))), max(shared for _, shared in grids))


def _grid(scheduled: Scheduled, threads: int) -> Grid:
    nest, choice = scheduled.nest, scheduled.choice
    if isinstance(choice, Tiling):
        return Grid(ceil_div(multiplied(choice.tasks(nest).values()), threads), 0)
    if isinstance(choice, Rows):
        tasks = multiplied(row_tasks(nest, choice).values())
        return Grid(tasks, threads + 1) if choice.threads > 1 else Grid(ceil_div(tasks, threads), 0)
    if isinstance(choice, Splitting):
        return Grid(split_groups(nest, choice), threads * choice.columns)
    axes = Product.of(nest)
    shared = shared_size(choice.rows, choice.columns, choice.depth, choice.slices, bound(volume(axes.depth)))
    return Grid(multiplied(axes.blocks(choice)), shared)


@cache
def _schedule(nest: Nest, gpu: Gpu, whole_vectors: bool) -> Scheduled:
    reduction = nest.reduction
    if reduction and better_across(nest) and not whole_vectors:
        across = with_lane_axis(nest, across=True)
        if splitting := _splitting(across, reduction, gpu, across=True):
            return Scheduled(across, splitting)
    nest = with_lane_axis(nest, across=False)
    choice: Staging | Splitting | None = None
    if reduction and reduction.axes and is_outer_product(nest, reduction) and nest.axes[-1].most > 1:
        choice = _staging(nest, reduction, gpu)
    if reduction and not choice and not reduction.guards and not (whole_vectors and nest.axes[-1].extent % VECTOR != 0):
        choice = _splitting(nest, reduction, gpu, across=False)
    return Scheduled(nest, choice or _tiling(nest, gpu))


def _powers(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _tiling(nest: Nest, gpu: Gpu) -> Tiling:
    """A vector for each thread, or for a window a row of vectors that share their loads."""
    rank = len(nest.axes)
    unrolled = unrolled_axes(nest.reduction) if nest.reduction else 0
    width = 1
    if unrolled and rank > 1:
        plenty = bound(volume(nest.axes)) // (VECTOR * gpu.busy_threads)
        width = even_size(nest.axes[-2].most, min(max(plenty, 2), _WIDEST_WINDOW_TILE))
    return Tiling(VECTOR, (*[1] * rank, width, VECTOR)[-rank:], tuple(range(rank)), rank, unrolled)


def _rows(nest: Nest, gpu: Gpu, whole_vectors: bool) -> Rows:
    last = nest.axes[-1]
    lanes = 1 if last.extent % VECTOR != 0 else VECTOR
    threads = min(_GROUP, gpu.max_threads, gpu.shared_bytes // ELEMENT_BYTES - 1, last.most // lanes)
    if last != nest.row or last.most < _SHORTEST_SPLIT or threads < 2 or (whole_vectors and lanes == 1):
        return Rows(VECTOR)
    return Rows(lanes, _powers(threads)[-1])


def _splitting(nest: Nest, reduction: Reduction, gpu: Gpu, across: bool) -> Splitting | None:
    lanes = 1 if (reduction.axes if across else nest.axes)[-1].extent % VECTOR != 0 else VECTOR
    width = 1 if across else lanes
    tasks, count = bound(volume(nest.axes)) // width, bound(volume(reduction.axes)) * width // lanes
    threads = min(_CORE_THREADS, gpu.max_threads, gpu.shared_bytes // (width * ELEMENT_BYTES))
    if bound(volume(reduction.axes)) < _SHORTEST_SPLIT or threads < 2:
        return None
    # Across, a whole plane reads adjacent elements. Otherwise split only as far as fills the device.
    wanted = max(gpu.busy_threads // tasks, gpu.plane * across, 1)
    splits = _powers(min(wanted, count // 2, threads))[-1]
    points = min(max(1, min(_GROUP, threads) // splits), tasks)
    return Splitting(lanes, points, splits, across) if splits > 1 else None


def load_only_planes(useful: int, compute_planes: int) -> int:
    """The divisor of the planes that an operand can keep busy that is nearest the compute planes, ties going up."""
    divisors = [planes for planes in range(1, useful + 1) if useful % planes == 0]
    return min(divisors, key=lambda planes: (abs(planes - compute_planes), -planes))


def _load_width(offset: Expr, along: Axis, guards: bool) -> int:
    """A whole vector, if it is always adjacent, aligned, and in range or out of it as one."""
    aligned = offset.substitute({along.name: ZERO}).is_multiple_of(VECTOR) and along.extent % VECTOR == 0
    return VECTOR if aligned and offset.stride(along.name) == 1 and not guards else 1


def _staging(nest: Nest, reduction: Reduction, gpu: Gpu) -> Staging | None:
    """The block with the least estimated time, or None if the target's limits allow none."""
    axes, (left, right) = Product.of(nest), reduction.factors
    batch, rows, columns, depth = (bound(volume(part)) for part in (axes.batch, axes.rows, [axes.columns], axes.depth))
    guarded = any(guard.value.uses(axes.depth[-1].name) for guard in reduction.guards)
    widths = (_load_width(left.offset, axes.depth[-1], guarded), _load_width(right.offset, axes.columns, False))

    cores = max(1, gpu.busy_threads // _CORE_THREADS)
    timed = []
    for tile, threads, slices in _blocks(rows, columns, depth, gpu):
        height, width, workers = tile[0] * threads[0], tile[1] * threads[1], prod(threads) * slices
        groups = batch * -(-rows // height) * -(-columns // width)
        crowding = max(1.0, -(-groups // cores) * workers / _CORE_THREADS)
        ending = prod(tile) / VECTOR * (_GLOBAL_LOAD_COST + (slices > 1) * 2 * _SHARED_LOAD_COST)
        for stage in (share * slices for share in (4, 8, 16, 32)):
            if shared_size(height, width, stage, slices, depth) * ELEMENT_BYTES > gpu.shared_bytes:
                break
            loads = -(-height * stage // (widths[0] * workers)) - (-width * stage // (widths[1] * workers))
            step = stage // slices * (prod(tile) + sum(tile) / VECTOR * _SHARED_LOAD_COST) + loads * _GLOBAL_LOAD_COST
            steps = -(-depth // stage)
            time = (steps * step + ending) * crowding + (steps + 2 * (slices > 1)) * _STEP_LATENCY
            timed.append((time, tile, threads, slices, stage))
    timed.sort()
    # Load-only planes may not fit beside the best block. One that sums in the same order gives the same bits.
    same_order = (entry for entry in timed if entry[3:] == timed[0][3:])
    for _, tile, threads, slices, stage in chain(same_order, timed):
        staging = _with_loaders(
            Staging(tile, threads, slices, stage, widths, gpu.specialised, 0, gpu.asynchronous), gpu
        )
        if staging.loaders + staging.workers <= gpu.max_threads:
            return staging
    return None


def _with_loaders(staging: Staging, gpu: Gpu) -> Staging:
    useful = [-(-staging.pieces(operand) // gpu.plane) for operand in (0, 1) if staging.specialised[operand]]
    planes = load_only_planes(gcd(*useful), staging.workers // gpu.plane) if useful else 0
    return replace(staging, loaders=planes * gpu.plane)


def _blocks(rows: int, columns: int, depth: int, gpu: Gpu) -> Iterator[tuple[tuple[int, int], tuple[int, int], int]]:
    """Each tile, arrangement of threads and number of slices that makes whole planes, and is not twice too large."""
    most = min(_CORE_THREADS, gpu.max_threads)
    for tile in product(_powers(min(8, 2 * rows - 1)), (VECTOR, 2 * VECTOR)[: 1 + (columns > VECTOR)]):
        for across in _powers(min(16, most, max(1, (2 * columns - 1) // tile[1]))):
            for slices in _powers(min(32, most // across, max(1, depth // VECTOR))):
                for workers in (count for count in _powers(most) if count >= max(gpu.plane, across * slices)):
                    down = workers // (across * slices)
                    if down * tile[0] < 2 * rows or (workers == gpu.plane and tile[0] == 1):
                        yield tile, (down, across), slices
