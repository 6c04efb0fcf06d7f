"""Chooses how a nest runs on a GPU, from its shape and the target's limits alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

from buildtc.artifacts.dtypes import stored_as
from buildtc.artifacts.expressions import Dim, as_dim, bound, ceil_div, maximum
from buildtc.artifacts.expressions import product as multiplied
from buildtc.kernels.gpu.blocks import best_staging
from buildtc.kernels.gpu.contraction import VECTOR, Product, Stages
from buildtc.kernels.gpu.device import CORE_THREADS, Device, powers
from buildtc.kernels.gpu.reduction import split_groups
from buildtc.kernels.nest import Nest, Reduction, volume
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
_SHORTEST_SPLIT = 32  # A shorter reduction is done before its threads could meet.
_WIDEST_WINDOW_TILE = 4


class Grid(NamedTuple):
    groups: Dim
    shared: int  # Elements.


@dataclass(frozen=True)
class Gpu(Device):
    mixes_nests = False
    copies_to_pad = False  # A test is cheap beside a load, and a launch is not.

    def narrows(self, nest: Nest) -> Narrowing:
        """Every product of two tensors, since memory is what a GPU lacks. But a window's weights are too few for
        their errors to average out, and in bfloat16 those would be most of a model's."""
        reduction = nest.reduction
        if not reduction or not reduction.axes or len({factor.tensor for factor in reduction.factors}) < 2:
            return Narrowing(False, False)
        dense = bool(nest.axes) and is_outer_product(nest, reduction)
        return Narrowing(dense or self.precision == "float16", True, on_loading=True)

    def schedule(self, nest: Nest, whole_vectors: bool, factors: tuple[str, ...]) -> Scheduled:
        if nest.row:
            return Scheduled(nest, _rows(nest, self, whole_vectors))
        if any(stored_as(dtype) != "float32" for dtype in factors):  # Shared memory holds nothing else.
            nest = with_lane_axis(nest, across=False)
            return Scheduled(nest, _tiling(nest, self))
        return _schedule(nest, self, whole_vectors, factors)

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
    return Grid(multiplied(axes.blocks(choice)), Stages.of(choice, bound(volume(axes.depth))).words)


@cache
def _schedule(nest: Nest, gpu: Gpu, whole_vectors: bool, factors: tuple[str, ...]) -> Scheduled:
    reduction, plain = nest.reduction, with_lane_axis(nest, across=False)
    staged = bool(reduction and reduction.axes and is_outer_product(plain, reduction) and plain.axes[-1].most > 1)
    if reduction and better_across(nest) and not whole_vectors and not (staged and gpu.mma):
        across = with_lane_axis(nest, across=True)
        if splitting := _splitting(across, reduction, gpu, across=True):
            return Scheduled(across, splitting)
    nest = plain
    choice: Staging | Splitting | None = best_staging(nest, gpu, factors) if staged else None
    if reduction and not choice and not reduction.guards and not (whole_vectors and nest.axes[-1].extent % VECTOR != 0):
        choice = _splitting(nest, reduction, gpu, across=False)
    return Scheduled(nest, choice or _tiling(nest, gpu))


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
    return Rows(lanes, powers(threads)[-1])


def _splitting(nest: Nest, reduction: Reduction, gpu: Gpu, across: bool) -> Splitting | None:
    lanes = 1 if (reduction.axes if across else nest.axes)[-1].extent % VECTOR != 0 else VECTOR
    width = 1 if across else lanes
    tasks, count = bound(volume(nest.axes)) // width, bound(volume(reduction.axes)) * width // lanes
    threads = min(CORE_THREADS, gpu.max_threads, gpu.shared_bytes // (width * ELEMENT_BYTES))
    if bound(volume(reduction.axes)) < _SHORTEST_SPLIT or threads < 2:
        return None
    # Across, a whole plane reads adjacent elements. Otherwise split only as far as fills the device.
    wanted = max(gpu.busy_threads // tasks, gpu.plane * across, 1)
    splits = powers(min(wanted, count // 2, threads))[-1]
    points = min(max(1, min(_GROUP, threads) // splits), tasks)
    return Splitting(lanes, points, splits, across) if splits > 1 else None
