"""Estimates of a CPU's time, in cycles, for the choices that planning makes between whole layers."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from buildtc.kernels.cpu import FMAS_PER_CYCLE, Cpu
from buildtc.kernels.spec import ELEMENT_BYTES

_MEMORY_BYTES_PER_CYCLE = 11  # A large model's weights come from main memory in every run.
_TRANSFORM_CYCLES = 4  # For each vector on the far side of a Winograd transform.
_STEP_CYCLES = 2000  # Starting a kernel with cold code, and the threads' meeting after it.
_MARGIN = 0.85  # Winograd makes the weights larger and the build longer, so it must win clearly.


def winograd_tile(
    cpu: Cpu, sides: Sequence[int], batch: int, size: tuple[int, int], channels: int, filters: int
) -> tuple[int, bool]:
    """The side of the fastest tile for a 3x3 convolution, or 0 for none, and whether its product may be in the
    CPU's 16-bit precision. Only the smallest tile may: a larger one multiplies the rounding errors too much."""
    inputs, outputs = -(-channels // cpu.lanes), -(-filters // cpu.lanes)

    def products(count: int, rows: int, depth: int, narrow: bool) -> float:
        arithmetic = count * rows * outputs * (depth / (1 + (narrow and cpu.pairs)) + 4) / FMAS_PER_CYCLE
        memory = count * depth * filters * ELEMENT_BYTES / (1 + narrow) / _MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, memory) + min(arithmetic, memory) / 4

    options = [(_MARGIN * products(1, batch * prod(size), 9 * channels, bool(cpu.precision)), 0, False)]
    for side in sides:
        points, tiles = (side + 2) ** 2, batch * prod(-(-extent // side) for extent in size)
        transforms = points * tiles * (inputs + outputs) * _TRANSFORM_CYCLES + 2 * _STEP_CYCLES
        narrow = bool(cpu.precision) and side == 2
        options.append((products(points, tiles, channels, narrow) + transforms, side, narrow))
    return min(options)[1:]
