"""Chooses how a nest runs on a CPU, from its shape and the target's vectors, registers and caches alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import prod

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import bound
from buildtc.kernels.nest import Axis, Nest, Reduction, volume
from buildtc.kernels.spec import (
    ELEMENT_BYTES,
    PAGE_BYTES,
    Narrowing,
    Rows,
    Scheduled,
    Spec,
    Tiling,
    Turns,
    better_across,
    even_size,
    is_outer_product,
    unrolled_axes,
    with_lane_axis,
)

# What recent x86 cores have in common.
FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
_DOT_LATENCY = 6
_L1_WAYS = 8
_L2_BYTES_PER_CYCLE = 32
_L3_BYTES_PER_CYCLE = 12

_TILE_OVERHEAD_CYCLES = 12  # Finding a tile's addresses, and leaving its loop.
_PRICE_OF_A_SHAPE = 0.01  # Each shape of tile is code to compile, so it must save this share of the time.
_SHORT_LOOP = 3  # Rounds. It costs more to enter and leave than to run.
CYCLES_PER_PART = 4000  # Less work than this costs more to hand to another thread than to do.
_MOST_RUN_TIME_ROWS = 8  # Every smaller number needs code of its own, for the last tile.
_ENOUGH_TASKS = 48  # With this many, threads stay balanced whatever their number.


@dataclass(frozen=True)
class Cpu:
    lanes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    precision: str | None
    pairs: bool  # Whether it multiplies pairs of bfloat16, at twice the rate of float32.

    mixes_nests = True
    copies_to_pad = True  # Each input is used many times over, so one copy costs less than the tests.

    def narrows(self, nest: Nest) -> Narrowing:
        """Only where it is faster. A window's weights are few, and an activation that must be widened gains nothing."""
        reduction = nest.reduction
        if not reduction or not nest.axes or not reduction.axes or not is_outer_product(nest, reduction):
            return Narrowing(False, False)
        weights = reduction.factors[1]
        rows = bound(volume([axis for axis in nest.axes if not weights.uses(axis)]))
        return Narrowing(True, self.pairs and rows > 1 and _has_pairs(reduction))

    def schedule(self, nest: Nest, whole_vectors: bool, factors: tuple[str, ...]) -> Scheduled:
        return _schedule(nest, self, factors)

    def threads(self, nests: tuple[Scheduled, ...]) -> int:
        return 0


def useful_parts(spec: Spec) -> int:
    """The most parts that are worth sharing among threads."""
    vectors, bands = 0.0, bound(volume(spec.bands))
    for scheduled in spec.nests:
        nest, tiling = scheduled.nest, scheduled.choice
        runs = bound(volume(spec.bands[:-1])) * bound(scheduled.turns.limit) if scheduled.turns else 1
        if not isinstance(tiling, Tiling):
            vectors += runs * nest.work * len(nest.steps) / tiling.columns
        elif tiling.shared or spec.bands:
            along = nest.reduction.axes[-1] if nest.reduction and tiling.across else nest.axes[-1]
            work = 8 * bound(volume(nest.axes)) if nest.reduction and nest.reduction.mixes else nest.work
            vectors += runs * (work + 4 * bound(volume(nest.axes))) / min(tiling.lanes, along.most)
    parts = max(1, int(vectors / FMAS_PER_CYCLE / CYCLES_PER_PART))
    return min(parts, bands) if spec.bands else parts


def in_band(scheduled: Scheduled, turns: Turns, around: Sequence[Axis]) -> Scheduled:
    """One thread runs all its loops. Weights are worth prefetching only if they differ from one band to the next."""
    nest, choice = scheduled.nest, scheduled.choice
    if isinstance(choice, Tiling):
        reduction, prefetch = nest.reduction, False
        if reduction and is_outer_product(nest, reduction) and not choice.across and not choice.unrolled:
            prefetch = reduction.factors[1].uses(around[-1])
        choice = replace(choice, shared=0, prefetch=prefetch)
    return Scheduled(nest, choice, turns)


@cache
def _schedule(nest: Nest, machine: Cpu, factors: tuple[str, ...]) -> Scheduled:
    if nest.row:
        short = nest.row == nest.axes[-1] and nest.row.most * _FMA_LATENCY * ELEMENT_BYTES <= machine.l1_bytes
        several = len(nest.axes) > 1 and nest.axes[-2].most >= 2 * _FMA_LATENCY
        return Scheduled(nest, Rows(machine.lanes, together=_FMA_LATENCY if short and several else 1))
    if nest.reduction and nest.reduction.mixes:
        return _transform(nest, nest.reduction, machine)
    reduction, across = nest.reduction, better_across(nest)
    nest = with_lane_axis(nest, across)
    if reduction is None or across or not reduction.axes:
        return Scheduled(nest, _streaming(nest, machine, across))
    if is_outer_product(nest, reduction) and not reduction.guards:
        return Scheduled(nest, _contraction(nest, reduction, machine, factors))
    return Scheduled(nest, _window(nest, reduction, machine))


def _tiling(nest: Nest, machine: Cpu, tile: tuple[int, ...], order: list[int] | None = None) -> Tiling:
    """`tile` covers the last axes. The innermost loop stays within a task if that leaves enough tasks."""
    tile = (*[1] * len(nest.axes), *tile)[-len(nest.axes) :]
    order = order or list(range(len(tile)))
    counts = [-(-nest.axes[axis].most // tile[axis]) for axis in order]
    fixed = all(isinstance(nest.axes[axis].extent, int) for axis in order[:-1])
    shared = len(order) - (prod(counts[:-1]) >= _ENOUGH_TASKS or (not fixed and len(order) > 1))
    return Tiling(machine.lanes, tile, tuple(order), shared)


def _streaming(nest: Nest, machine: Cpu, across: bool) -> Tiling:
    if across:  # Independent sums hide the latency of each.
        return replace(_tiling(nest, machine, (_FMA_LATENCY, 1)), across=True)
    # A short formula on adjacent elements is unrolled to pay for its loop. Any other would only compile slower.
    adjacent = all(read.offset.stride(nest.axes[-1].name) in (0, 1) for read in nest.reads())
    return _tiling(nest, machine, (machine.lanes * (4 if adjacent and len(nest.steps) <= 8 else 1),))


def _pieces(extent: int, size: int) -> Iterator[tuple[int, int]]:
    """The (size, count) of the whole tiles along an axis, and of what is left over."""
    if extent >= size:
        yield size, extent // size
    if extent % size:
        yield extent % size, 1


def _has_pairs(reduction: Reduction) -> bool:
    last = reduction.axes[-1]
    return not reduction.guards and last.most > 1 and reduction.factors[0].offset.stride(last.name) == 1


def _contraction(nest: Nest, reduction: Reduction, machine: Cpu, factors: tuple[str, ...]) -> Tiling:
    """Rows of broadcast values times vectors of weights, in the tile that takes the fewest cycles."""
    data, weights = reduction.factors
    *outer, columns = nest.axes
    pairs = machine.pairs and factors == ("bfloat16", "bfloat16") and _has_pairs(reduction)
    depth = bound(volume(reduction.axes)) / (1 + pairs)
    # Rows are the innermost outer axes along which the weights stay the same.
    free = 0
    while free < min(2, len(outer)) and not weights.uses(outer[-1 - free]):
        free += 1
    height, width = ([1, 1] + [axis.most for axis in outer[len(outer) - free :]])[-2:]
    fixed = not free or isinstance(outer[-1].extent, int)
    row_stride = data.offset.stride(outer[-1].name) if free else None
    row_bytes = row_stride * ITEM_BYTES[factors[0]] if isinstance(row_stride, int) else ELEMENT_BYTES
    vector_bytes = machine.lanes * (ITEM_BYTES[factors[1]] << pairs)
    all_vectors = -(-columns.most // machine.lanes)

    def tile_cycles(rows: int, vectors: int) -> float:
        panel = depth * vectors * vector_bytes
        bandwidth = _L2_BYTES_PER_CYCLE if panel <= machine.l2_bytes * 0.6 else _L3_BYTES_PER_CYCLE
        loads = (rows + vectors) / _LOADS_PER_CYCLE
        if row_bytes % PAGE_BYTES == 0 and rows > _L1_WAYS:  # The rows evict each other from L1.
            loads *= 2
        step = max(
            rows * vectors / FMAS_PER_CYCLE,
            loads,
            _DOT_LATENCY if pairs else _FMA_LATENCY,
            vectors * vector_bytes / bandwidth,
        )
        # Loads that fit beside the arithmetic still cost a little, and so does the loop itself.
        streamed = vectors * (panel > machine.l1_bytes / 2)
        return depth * (step + (loads + streamed) / 10 + 0.25) + rows * vectors + _TILE_OVERHEAD_CYCLES

    def cycles_for(tile: tuple[int, int, int], width: int) -> float:
        shapes = product(_pieces(height, tile[0]), _pieces(width, tile[1]), _pieces(all_vectors, tile[2]))
        each = [ny * nx * nv * tile_cycles(y * x, v) for (y, ny), (x, nx), (v, nv) in shapes]
        return sum(each) * (1 + _PRICE_OF_A_SHAPE * len(each))

    def cycles(tile: tuple[int, int, int]) -> float:
        """For a run-time number of rows, the cycles per row of small and large numbers alike."""
        widths = [width] if fixed else [min(width, 3**power) for power in range(1, 8)]
        return sum(cycles_for(tile, rows) / rows for rows in widths)

    def candidates() -> Iterator[tuple[int, int, int]]:
        for vectors in range(1, min(all_vectors, machine.registers // 3) + 1):
            rows = (machine.registers - 1 - vectors) // vectors  # One register holds the broadcast.
            rows = rows if fixed else min(rows, _MOST_RUN_TIME_ROWS)
            yield from ((1, x, vectors) for x in range(1, min(rows, width) + 1))
            yield from ((y, width, vectors) for y in range(2, min(rows // width, height) + 1))

    y, x, vectors = min(candidates(), key=cycles)
    tile = (y, x, vectors * machine.lanes)
    last = reduction.axes[-1].extent  # A first layer's window is all short loops.
    unrolled = int(not pairs and len(reduction.axes) > 1 and isinstance(last, int) and last <= _SHORT_LOOP)
    weight_bytes, data_bytes = (
        depth * all_vectors * vector_bytes,
        height * width * (row_bytes + all_vectors * vector_bytes),
    )
    if weight_bytes <= max(machine.l1_bytes, min(machine.l2_bytes / 8, data_bytes / 2)):
        return replace(_tiling(nest, machine, tile), pairs=pairs, unrolled=unrolled)
    # The weights are large: finish with each block of them before going on to the next.
    varying = [position for position, axis in enumerate(nest.axes) if weights.uses(axis)]
    order = varying + [position for position in range(len(nest.axes)) if position not in varying]
    return replace(_tiling(nest, machine, tile, order), prefetch=height * width > y * x, pairs=pairs)


def _transform(nest: Nest, reduction: Reduction, machine: Cpu) -> Scheduled:
    """A tile has every row of each matrix, so the rows are known in the code, and share their loads."""
    nest = with_lane_axis(nest, across=any(mix.row.uses(nest.axes[-1].name) for mix in reduction.mixes))
    rows = {axis.name: len(mix.matrix) for mix in reduction.mixes for axis in nest.axes if mix.row.uses(axis.name)}
    tile = (*(rows.get(axis.name, 1) for axis in nest.axes[:-1]), machine.lanes)
    return Scheduled(nest, _tiling(nest, machine, tile))


def _window(nest: Nest, reduction: Reduction, machine: Cpu) -> Tiling:
    """Depthwise convolution and pooling: neighbouring outputs share the inputs that they load."""
    *outer, _ = nest.axes
    unrolled = unrolled_axes(reduction)
    if not outer or not unrolled:
        return _tiling(nest, machine, (machine.lanes * _FMA_LATENCY,))
    rows = 2 if unrolled == 2 and len(outer) > 1 and machine.registers >= 32 else 1
    spare = machine.registers - 2 - rows * reduction.axes[-1].most
    width = even_size(outer[-1].most, min(2 * _FMA_LATENCY, spare // rows))
    return replace(_tiling(nest, machine, (rows, width, machine.lanes)), unrolled=unrolled)
