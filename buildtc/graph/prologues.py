"""Saves launches on a GPU: a contraction computes its left factor as it stages it, if nothing else reads that.

So a depthwise convolution, a pool or a gate runs inside the convolution after it. Each block of columns computes the
factor again, and the two become one kernel only where that costs less than a launch and a trip through memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from buildtc.artifacts.expressions import bound
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.scopes import Scopes
from buildtc.graph.specs import Launch, Operand
from buildtc.kernels.gpu.blocks import staging_time
from buildtc.kernels.gpu.choices import Gpu
from buildtc.kernels.gpu.contraction import VECTOR, Product
from buildtc.kernels.gpu.device import CORE_THREADS, GLOBAL_LOAD_COST, ROUND_TRIP_COST, STEP_LATENCY, powers
from buildtc.kernels.gpu.prologue import can_be_prologue, is_dense, strip_cost
from buildtc.kernels.ir import SHARED
from buildtc.kernels.nest import Access, Nest, volume
from buildtc.kernels.spec import Spec, Staging, Tiling

_LONGEST_STRIP = 4

Planner = Callable[[Node, Gpu], Launch]


def with_prologues(graph: Graph, scopes: Scopes, steps: Sequence[Launch], gpu: Gpu, plan: Planner) -> list[Launch]:
    """A node that a scope override names keeps its own kernel."""
    reads = Counter(access.tensor for step in steps for nest in step.node.nests for access in nest.reads())
    reads.update(graph.output_tensors)
    planned: dict[int, Launch] = {}
    for step in steps:
        reduction = step.node.nests[0].reduction
        factor = reduction.factors[0].tensor if reduction else -1
        first = planned.get(factor) if reads[factor] == 1 and _staging(step) else None
        free = first and not scopes.is_overridden(first.node) and not scopes.is_overridden(step.node)
        if first and free and (fused := _fused_if_quicker(first, step.node, gpu, plan)):
            del planned[factor]
            step = fused
        planned[step.node.output] = step
    return list(planned.values())


def _staging(step: Launch) -> Staging | None:
    choice = step.spec.nests[0].choice
    return choice if isinstance(choice, Staging) else None


def _fused_if_quicker(first: Launch, node: Node, gpu: Gpu, plan: Planner) -> Launch | None:
    (scheduled, *others), plain = first.spec.nests, replace(gpu, specialised=(False, False))
    if others or first.node.in_order or not isinstance(scheduled.choice, Tiling):
        return None
    nest, apart = scheduled.nest, plan(node, plain)  # Load-only planes have no say, so they change no result.
    staging = _staging(apart)
    width = min(staging.widths[0], VECTOR) if staging else 0
    if not width or not can_be_prologue(nest, width):
        return None
    strips = _strips(nest, scheduled.choice, apart.spec.nests[0].nest)
    costs = tuple(strip_cost(nest, strip, width) for strip in strips)

    fused = replace(plain, prologue_costs=costs)
    if _time(plan(node, fused), fused) >= _time(apart, plain) + _time_alone(nest, scheduled.choice, gpu):
        return None
    second = plan(node, replace(gpu, prologue_costs=costs))
    return _joined(first, second) if _staging(second) else None


def _strips(nest: Nest, tiling: Tiling, contraction: Nest) -> list[int]:
    """A window's neighbours must be neighbouring rows of the product, and never cross the end of a line."""
    assert contraction.reduction
    axes = Product.of(contraction)
    pointwise = is_dense(contraction.reduction.factors[0].offset, (*axes.rows, *axes.depth)) and not axes.batch
    pointwise &= volume(axes.depth) == nest.axes[-1].extent and not contraction.reduction.guards
    if not pointwise or not tiling.unrolled or len(nest.axes) < 2:
        return [1]
    return [n for n in powers(_LONGEST_STRIP) if nest.axes[-2].extent % n == 0 and volume(axes.rows) % n == 0]


def _time(step: Launch, gpu: Gpu) -> float:
    staging = _staging(step)
    return staging_time(step.spec.nests[0].nest, staging, gpu) if staging else float("inf")


def _time_alone(nest: Nest, tiling: Tiling, gpu: Gpu) -> float:
    strip, width = prod(tiling.tile[:-1]), min(VECTOR, nest.axes[-1].most)
    elements = bound(volume(nest.axes))
    crowding = gpu.crowding(-(-elements // (strip * width * CORE_THREADS)), CORE_THREADS)
    work = (GLOBAL_LOAD_COST + strip_cost(nest, strip, width)) * crowding
    return gpu.launch_cost + STEP_LATENCY + work + elements / gpu.busy_threads * ROUND_TRIP_COST


def _joined(first: Launch, second: Launch) -> Launch:
    """The tensor between them is no operand."""
    between = first.operands[0]
    described: dict[Operand, tuple[str, int]] = {}
    for step in (second, first):
        described |= zip(step.operands, zip(step.spec.dtypes, step.spec.images, strict=True), strict=True)
    del described[between]
    numbers = {operand: number for number, operand in enumerate(described)} | {between: SHARED}

    def renumbered(step: Launch) -> Nest:
        return step.spec.nests[0].nest.map_accesses(lambda a: Access(numbers[step.operands[a.tensor]], a.index))

    scheduled = replace(second.spec.nests[0], nest=renumbered(second), prologue=renumbered(first))
    dtypes, images = zip(*described.values(), strict=True)
    spec = Spec((scheduled,), dtypes, images, tuple(sorted({*first.spec.dims, *second.spec.dims})), second.spec.threads)
    names = tuple(dict.fromkeys(first.node.names + second.node.names))
    return Launch(replace(second.node, names=names, earlier=(first.node,)), spec, tuple(described))
