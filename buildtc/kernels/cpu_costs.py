"""Estimates of a CPU's time, in cycles, for the choices that planning makes between whole layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from buildtc.artifacts.cpu_abi import SCRATCH_BYTES
from buildtc.artifacts.expressions import Dim, bound
from buildtc.kernels.cpu import CYCLES_PER_PART, FMAS_PER_CYCLE, Cpu
from buildtc.kernels.nest import Nest, volume
from buildtc.kernels.spec import ELEMENT_BYTES, PAGE_BYTES
from buildtc.kernels.tile import is_long

# Measured on Zen 5.
_MEMORY_BYTES_PER_CYCLE = 11  # A large model's weights come from main memory in every run.
_SCATTERED_BYTES_PER_CYCLE = 2.5  # Of what a transform writes to main memory in many streams, and is read back.
_L3_BYTES = 16 << 20  # What one model can count on.
_L3_BYTES_PER_CYCLE = 24
_SPILL_BYTES_PER_CYCLE = 48  # Of a result that is written beyond L2 and read back. Arithmetic hides most of that.
_TRIP_BYTES_PER_CYCLE = 8  # Of one that goes from core to core.
_TRANSFORM_CYCLES = 4  # For each vector on the far side of a Winograd transform.
_STEP_CYCLES = 2000  # The threads' meeting after a kernel.
_TURN_CYCLES = 100  # Entering a nest's loops, and leaving them.
_EXPOSED = 0.1  # The share of a steady stream from L3 that arithmetic does not hide.
_FEW_ROWS = 0.5  # A product of n rows is slower by this over n,
_FEW_PIXELS = 2  # a window by this over n, since its outputs share their loads,
_FEW_COLUMNS = 0.2  # and a product of n vectors by this over n squared.

_THREADS = {1: 0.3, 2: 0.3, 4: 0.2, 8: 0.1, 16: 0.1}  # A build serves any number. This is how much each counts.
_PRICE_OF_A_NEST = 0.002  # One for a short last band is code to compile, so it must save this share of the time.
_MARGIN = 0.85  # Winograd makes the weights larger and the build longer, so it must win clearly.


def winograd_tile(
    cpu: Cpu, sides: Sequence[int], sizes: Sequence[Dim], channels: int, filters: int
) -> tuple[int, bool]:
    """The side of the fastest tile for a 3x3 convolution, or 0 for none, and whether its product may be in the
    CPU's 16-bit precision. Only the smallest tile may: a larger one multiplies the rounding errors too much.
    `sizes` are the batch, the height and the width. Those known only at run time count small and large alike."""
    inputs, outputs = -(-channels // cpu.lanes), -(-filters // cpu.lanes)

    def products(count: int, rows: int, depth: int, narrow: bool) -> float:
        arithmetic = count * rows * outputs * (depth / (1 + (narrow and cpu.pairs)) + 4) / FMAS_PER_CYCLE
        memory = count * depth * filters * ELEMENT_BYTES / (1 + narrow) / _MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, memory) + min(arithmetic, memory) / 4

    def share_of_direct(side: int, narrow: bool, batch: int, height: int, width: int) -> float:
        points, rows, across = (side + 2) ** 2, batch * -(-height // side), -(-width // side)
        row_bytes = points * across * (channels + filters) * ELEMENT_BYTES
        in_bands = isinstance(sizes[1], int) and row_bytes <= min(SCRATCH_BYTES, cpu.l2_bytes / 2)
        spills = not in_bands and rows * row_bytes > _L3_BYTES
        transforms = points * rows * across * (inputs + outputs) * _TRANSFORM_CYCLES + 2 * _STEP_CYCLES
        traffic = spills * rows * row_bytes / _SCATTERED_BYTES_PER_CYCLE
        direct = products(1, batch * height * width, 9 * channels, bool(cpu.precision))
        return (products(points, rows * across, channels, narrow) + transforms + traffic) / direct

    samples = [[n if isinstance(n, int) else -(-bound(n) // part) for n in sizes] for part in (1, 2, 4, 8)]
    options = [(_MARGIN, 0, False)]
    for side in sides:
        narrow = bool(cpu.precision) and side == 2
        options.append((sum(share_of_direct(side, narrow, *each) for each in samples) / len(samples), side, narrow))
    return min(options)[1:]


def nest_cycles(cpu: Cpu, nest: Nest) -> float:
    """Roughly, if every vector is full."""
    reduction, formula = nest.reduction, sum(8 if is_long(step) else 0.5 for step in nest.steps)
    terms = 0 if not reduction else _TRANSFORM_CYCLES * FMAS_PER_CYCLE if reduction.mixes else volume(reduction.axes)
    return bound(volume(nest.axes)) / cpu.lanes * (bound(terms) / FMAS_PER_CYCLE + formula)


class Stage(NamedTuple):
    """One member of a chain."""

    cycles: float
    bytes: int  # Of its whole result.
    window_bytes: int  # Of the part that one band needs.
    run_bytes: int  # Of that part, what lies together in the whole result.
    overlap: float  # The share of its rows that a thread computes again, to start in the middle.
    shared_bytes: int  # What every band reads again, as it does weights.
    is_window: bool
    fewer_rows: float  # By how much 1/n grows, where one pass over its weights serves n rows.
    fewer_columns: float  # Likewise, for the columns that one pass over its input serves.


def saved_by_chain(cpu: Cpu, stages: Sequence[Stage], images: int, bands: int, nests: int) -> float:
    """Cycles of all threads together, averaged over a few numbers of threads.
    Each of the `images` has that many `bands`."""
    tasks, work = images * bands, sum(stage.cycles for stage in stages)
    inner, shared = stages[:-1], sum(stage.shared_bytes for stage in stages)
    scratch = sum(stage.window_bytes for stage in inner)
    if scratch > cpu.l2_bytes / 2:
        return 0.0

    def outside_l2(size: float) -> float:
        return min(max(2 * size / cpu.l2_bytes - 1, 0), 1)

    lost, last = tasks * nests * _TURN_CYCLES + (nests - len(stages)) * work * _PRICE_OF_A_NEST, stages[-1]
    if last.run_bytes < last.window_bytes:  # Many short runs of a large result defeat the processor's prefetching.
        lost += last.bytes * outside_l2(last.bytes) * min(1, PAGE_BYTES / last.run_bytes) / _TRIP_BYTES_PER_CYCLE
    for stage in stages:
        # The first band waits for what all share. If that does not stay in L2, arithmetic hides most of the rest.
        fetch = stage.shared_bytes / _L3_BYTES_PER_CYCLE
        again = fetch * outside_l2(shared + scratch) * (tasks - 1)
        lost += fetch / 2 + max(again - stage.cycles / 2, again * _EXPOSED)
        few_rows = (_FEW_PIXELS if stage.is_window else _FEW_ROWS) * stage.fewer_rows
        few_columns = 0 if stage.is_window else _FEW_COLUMNS * (cpu.lanes * stage.fewer_columns) ** 2
        lost += stage.cycles * (few_rows + few_columns)
    saved = 0.0
    for threads, weight in _THREADS.items():
        busy = min(threads, max(1, int(work / len(stages) / CYCLES_PER_PART)))  # Those that one member has work for.
        # What one thread writes, another may read: a trip through the cache that they share.
        trips = sum(s.bytes * outside_l2(1.5 * s.bytes / busy) / _SPILL_BYTES_PER_CYCLE for s in inner)
        trips += sum(s.bytes for s in inner) * (1 - 1 / busy) / _TRIP_BYTES_PER_CYCLE
        meetings = len(inner) * _STEP_CYCLES * (busy - 1)
        idle = work * (-(-tasks // busy) * busy / tasks - 1) / 2  # Threads do not finish together unchained either.
        again = sum(stage.cycles * stage.overlap for stage in stages) * (min(busy, tasks) - 1) / images
        saved += weight * (trips + meetings - idle - again)
    return saved - lost
