"""Emits the loop over a chain's bands, in which each nest takes its turns at the rows that the band still lacks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from buildtc.artifacts.expressions import minimum, symbol, unravel
from buildtc.kernels.builder import Builder
from buildtc.kernels.ir import UNBROKEN
from buildtc.kernels.nest import volume
from buildtc.kernels.spec import TURN, Scheduled, Spec


def in_bands(ir: Builder, spec: Spec) -> Iterator[Scheduled]:
    """While the caller holds a nest, it emits inside the loops that place it."""
    counts, tasks = [axis.extent for axis in spec.bands], volume(spec.bands)
    with ir.loop(tasks, shared=True) as task:
        numbers = list(map(ir.let, unravel(task, counts), counts))
        place = {axis.name: number for axis, number in zip(spec.bands, numbers, strict=True)}
        # 1 if this thread has just done the band before, whose rows are then in its rings.
        follows = ir.let(minimum(minimum(task - symbol(UNBROKEN, tasks), numbers[-1]), 1), 2)
        for scheduled in spec.nests:
            turns = scheduled.turns
            assert turns
            kept = follows * (turns.span - turns.step)
            with (
                ir.loop(turns.span - kept) as turn,
                ir.within(turns.first.substitute(place) + kept + turn, turns.limit) as number,
            ):
                yield replace(scheduled, nest=scheduled.nest.substitute(place | {TURN: number}))
