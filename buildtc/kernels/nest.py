"""What a kernel computes, with nothing about how: loop nests over indexed tensors.

One form covers every primitive. With no reduction a nest is an elementwise operation or an index map.
A reduction of one factor is a pooling or a sum, and of two factors a contraction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from buildtc.artifacts.expressions import Expr, symbol


@dataclass(frozen=True)
class Axis:
    name: str
    extent: int

    @property
    def index(self) -> Expr:
        return symbol(self.name, self.extent)


def axes_of(extents: Sequence[int], prefix: str = "i") -> tuple[Axis, ...]:
    """Axes named by position, so that equal computations are equal values."""
    return tuple(Axis(f"{prefix}{position}", extent) for position, extent in enumerate(extents))


def indices(axes: Sequence[Axis]) -> tuple[Expr, ...]:
    return tuple(axis.index for axis in axes)


def volume(axes: Sequence[Axis]) -> int:
    return prod(axis.extent for axis in axes)


@dataclass(frozen=True)
class Access:
    """One element of a tensor. In a graph, `index` has an entry per dimension. In a kernel spec,
    `tensor` is the number of an operand, and `index` is one offset in elements."""

    tensor: int
    index: tuple[Expr, ...]

    @property
    def offset(self) -> Expr:
        (offset,) = self.index
        return offset

    def uses(self, axis: Axis) -> bool:
        return any(position.uses(axis.name) for position in self.index)

    def substitute(self, values: Mapping[str, Expr]) -> Access:
        return Access(self.tensor, tuple(position.substitute(values) for position in self.index))


@dataclass(frozen=True)
class Guard:
    """The condition `0 <= value < limit`."""

    value: Expr
    limit: int

    @property
    def always(self) -> bool:
        return self.value.low >= 0 and self.value.high < self.limit

    @property
    def never(self) -> bool:
        return self.value.high < 0 or self.value.low >= self.limit

    def substitute(self, values: Mapping[str, Expr]) -> Guard:
        return Guard(self.value.substitute(values), self.limit)


@dataclass(frozen=True)
class Reduction:
    """`initial` combined with the product of the factors, at each point of `axes` where the guards hold."""

    combine: str  # "add", "max" or "min"
    axes: tuple[Axis, ...]
    factors: tuple[Access, ...]
    guards: tuple[Guard, ...] = ()
    initial: Access | None = None


@dataclass(frozen=True)
class Apply:
    """An operation of `kernels.scalar` on the results of earlier steps."""

    op: str
    args: tuple[int, ...]


Step = Access | float | Apply | Reduction


@dataclass(frozen=True)
class Nest:
    """At each point of `axes`, evaluate the steps in order and store the last. At most one step reduces."""

    axes: tuple[Axis, ...]
    store: Access
    steps: tuple[Step, ...]

    @property
    def reduction(self) -> Reduction | None:
        return next((step for step in self.steps if isinstance(step, Reduction)), None)

    @property
    def work(self) -> int:
        """How many times the innermost statement runs."""
        return volume(self.axes) * (volume(self.reduction.axes) if self.reduction else 1)

    def reads(self) -> Iterator[Access]:
        for step in self.steps:
            if isinstance(step, Access):
                yield step
            elif isinstance(step, Reduction):
                yield from step.factors
                if step.initial:
                    yield step.initial

    def with_reduction(self, reduction: Reduction) -> Nest:
        return replace(self, steps=tuple(reduction if isinstance(s, Reduction) else s for s in self.steps))

    def map_accesses(self, change: Callable[[Access], Access]) -> Nest:
        """Change every read, in order, and then the store."""

        def changed(step: Step) -> Step:
            if isinstance(step, Reduction):
                factors = tuple(map(change, step.factors))
                return replace(step, factors=factors, initial=step.initial and change(step.initial))
            return change(step) if isinstance(step, Access) else step

        steps = tuple(map(changed, self.steps))
        return Nest(self.axes, change(self.store), steps)

    def substitute(self, values: Mapping[str, Expr]) -> Nest:
        """Rewrite every index and guard. The caller replaces the axes to match."""
        nest = self.map_accesses(lambda access: access.substitute(values))
        if reduction := nest.reduction:
            guards = tuple(guard.substitute(values) for guard in reduction.guards)
            return nest.with_reduction(replace(reduction, guards=guards))
        return nest
