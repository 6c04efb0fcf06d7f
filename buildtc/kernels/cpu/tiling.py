"""Chooses how a nest runs on a CPU, from its shape and the target's vectors, registers and caches alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import prod

from buildtc.kernels.nest import Axis, Nest, Reduction, volume

ELEMENT_BYTES = 4
LINE_BYTES = 64
_PAGE_BYTES = 4096

# What recent x86 cores have in common.
_FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
_L1_WAYS = 8
_L2_BYTES_PER_CYCLE = 32
_L3_BYTES_PER_CYCLE = 12

_TILE_OVERHEAD_CYCLES = 12  # Finding a tile's addresses, and leaving its loop.
_MAX_UNROLLED_TAPS = 11  # Longer windows stay loops, which bounds code size and compile time.
_CYCLES_PER_PART = 4000  # Less work than this costs more to hand to another thread than to do.
_ENOUGH_TASKS = 48  # With this many, threads stay balanced whatever their number.


@dataclass(frozen=True)
class Machine:
    lanes: int
    registers: int
    l1_bytes: int
    l2_bytes: int


@dataclass(frozen=True)
class Tiling:
    """A tile is the block of outputs that is held in registers. Vectors run along the last axis."""

    lanes: int
    tile: tuple[int, ...]  # Elements along each axis.
    order: tuple[int, ...]  # The loops over tiles, outermost first.
    shared: int  # How many of those loops are flattened into the tasks that threads share.
    unrolled: int = 0  # How many of the innermost reduced axes are unrolled.
    across: bool = False  # Vectors run along the last reduced axis instead.
    prefetch: bool = False  # Fetch the next block of packed weights while working on this one.


@dataclass(frozen=True)
class Scheduled:
    """A kernel spec is a tuple of these. It holds no names, so equal layers have equal specs."""

    nest: Nest
    tiling: Tiling


@cache
def schedule(nest: Nest, machine: Machine) -> Scheduled:
    """`nest` has flat offsets and canonical axes."""
    reduction = nest.reduction
    across = reduction is not None and _better_across(nest, reduction)
    guarded = reduction and nest.axes and any(g.value.uses(nest.axes[-1].name) for g in reduction.guards)
    if across or guarded or not nest.axes:
        # All lanes of a vector must pass the same guards. An axis of one element gives them one to run along.
        nest = replace(nest, axes=(*nest.axes, Axis("lane", 1)))
    if reduction is None or across or not reduction.axes:
        tiling = _streaming(nest, machine, across)
    elif len(reduction.factors) == 2 and not reduction.guards and not reduction.factors[0].uses(nest.axes[-1]):
        tiling = _contraction(nest, reduction, machine)
    else:
        tiling = _window(nest, reduction, machine)
    return Scheduled(nest, tiling)


def useful_parts(spec: Sequence[Scheduled]) -> int:
    """The most parts that are worth sharing among threads."""
    vectors = sum((s.nest.work + 4 * volume(s.nest.axes)) / min(s.tiling.lanes, _along(s).extent) for s in spec)
    return max(1, int(vectors / _FMAS_PER_CYCLE / _CYCLES_PER_PART))


def _along(scheduled: Scheduled) -> Axis:
    nest = scheduled.nest
    return nest.reduction.axes[-1] if nest.reduction and scheduled.tiling.across else nest.axes[-1]


def _better_across(nest: Nest, reduction: Reduction) -> bool:
    """Whether the factors are adjacent along the last reduced axis, and not along the output."""

    def adjacent(axes: tuple[Axis, ...]) -> bool:
        return bool(axes) and all(f.offset.stride(axes[-1].name) in (0, 1) for f in reduction.factors)

    if reduction.guards or adjacent(nest.axes) or not adjacent(reduction.axes):
        return False
    return all(factor.uses(reduction.axes[-1]) for factor in reduction.factors) and (
        not nest.axes or reduction.axes[-1].extent >= 8
    )


def _tiling(nest: Nest, machine: Machine, tile: tuple[int, ...], order: list[int] | None = None) -> Tiling:
    """`tile` covers the last axes. The innermost loop stays within a task if that leaves enough tasks."""
    tile = (*[1] * len(nest.axes), *tile)[-len(nest.axes) :]
    order = order or list(range(len(tile)))
    counts = [-(-nest.axes[axis].extent // tile[axis]) for axis in order]
    shared = len(order) - (prod(counts[:-1]) >= _ENOUGH_TASKS)
    return Tiling(machine.lanes, tile, tuple(order), shared)


def _streaming(nest: Nest, machine: Machine, across: bool) -> Tiling:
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


def _contraction(nest: Nest, reduction: Reduction, machine: Machine) -> Tiling:
    """Rows of broadcast values times vectors of weights, in the tile that takes the fewest cycles."""
    data, weights = reduction.factors
    *outer, columns = nest.axes
    depth = volume(reduction.axes)
    # Rows are the innermost outer axes along which the weights stay the same.
    free = 0
    while free < min(2, len(outer)) and not weights.uses(outer[-1 - free]):
        free += 1
    height, width = ([1, 1] + [axis.extent for axis in outer[len(outer) - free :]])[-2:]
    row_bytes = abs(data.offset.stride(outer[-1].name) or 0) * ELEMENT_BYTES if free else 0
    vector_bytes = machine.lanes * ELEMENT_BYTES
    all_vectors = -(-columns.extent // machine.lanes)

    def tile_cycles(rows: int, vectors: int) -> float:
        panel = depth * vectors * vector_bytes
        bandwidth = _L2_BYTES_PER_CYCLE if panel <= machine.l2_bytes * 0.6 else _L3_BYTES_PER_CYCLE
        loads = (rows + vectors) / _LOADS_PER_CYCLE
        if row_bytes % _PAGE_BYTES == 0 and rows > _L1_WAYS:  # The rows evict each other from L1.
            loads *= 2
        step = max(rows * vectors / _FMAS_PER_CYCLE, loads, _FMA_LATENCY, vectors * vector_bytes / bandwidth)
        # Loads that fit beside the arithmetic still cost a little, and so does the loop itself.
        return depth * (step + loads / 10 + 0.25) + rows * vectors + _TILE_OVERHEAD_CYCLES

    def cycles(tile: tuple[int, int, int]) -> float:
        shapes = product(_pieces(height, tile[0]), _pieces(width, tile[1]), _pieces(all_vectors, tile[2]))
        return sum(ny * nx * nv * tile_cycles(y * x, v) for (y, ny), (x, nx), (v, nv) in shapes)

    def candidates() -> Iterator[tuple[int, int, int]]:
        for vectors in range(1, min(all_vectors, machine.registers // 3) + 1):
            rows = (machine.registers - 1 - vectors) // vectors  # One register holds the broadcast.
            yield from ((1, x, vectors) for x in range(1, min(rows, width) + 1))
            yield from ((y, width, vectors) for y in range(2, min(rows // width, height) + 1))

    y, x, vectors = min(candidates(), key=cycles)
    tile = (y, x, vectors * machine.lanes)
    if depth * all_vectors * vector_bytes <= machine.l1_bytes:
        return _tiling(nest, machine, tile)
    # The weights are large: finish with each block of them before going on to the next.
    varying = [position for position, axis in enumerate(nest.axes) if weights.uses(axis)]
    order = varying + [position for position in range(len(nest.axes)) if position not in varying]
    return replace(_tiling(nest, machine, tile, order), prefetch=height * width > y * x)


def _window(nest: Nest, reduction: Reduction, machine: Machine) -> Tiling:
    """Depthwise convolution and pooling: neighbouring outputs share the inputs that they load."""
    *outer, _ = nest.axes
    taps = [axis.extent for axis in reduction.axes]
    if not outer or taps[-1] > _MAX_UNROLLED_TAPS:
        return _tiling(nest, machine, (machine.lanes * _FMA_LATENCY,))
    unrolled = 2 if len(taps) > 1 and prod(taps[-2:]) <= _MAX_UNROLLED_TAPS else 1
    rows = 2 if unrolled == 2 and len(outer) > 1 and machine.registers >= 32 else 1
    spare = machine.registers - 2 - rows * taps[-1]
    widest = max(1, min(2 * _FMA_LATENCY, spare // rows))
    # Equal tiles, as wide as the registers allow.
    width = -(-outer[-1].extent // -(-outer[-1].extent // widest))
    return replace(_tiling(nest, machine, (rows, width, machine.lanes)), unrolled=unrolled)
