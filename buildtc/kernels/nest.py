"""What a kernel computes, with nothing about how: loop nests over indexed tensors.

One form covers every primitive. With no reduction a nest is an elementwise operation or an index map.
A reduction of one factor is a pooling or a sum, and of two factors a contraction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from buildtc.artifacts.expressions import Dim, Expr, as_dim, as_expr, bound, product, symbol


@dataclass(frozen=True)
class Axis:
    name: str
    extent: Dim

    def __post_init__(self) -> None:
        object.__setattr__(self, "extent", as_dim(self.extent))

    @property
    def most(self) -> int:
        """A call that would make the extent negative is refused, so only the upper bound counts."""
        return self.extent if isinstance(self.extent, int) else max(self.extent.high, 1)

    @property
    def index(self) -> Expr:
        return symbol(self.name, self.extent)


def axes_of(extents: Sequence[Dim], prefix: str = "i") -> tuple[Axis, ...]:
    """Axes named by position, so that equal computations are equal values."""
    return _axes(tuple(extents), prefix)


@lru_cache(4096)
def _axes(extents: tuple[Dim, ...], prefix: str) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{position}", extent) for position, extent in enumerate(extents))


def indices(axes: Sequence[Axis]) -> tuple[Expr, ...]:
    return tuple(axis.index for axis in axes)


def volume(axes: Sequence[Axis]) -> Dim:
    return as_dim(product(axis.extent for axis in axes))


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
    limit: Dim

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", as_dim(self.limit))

    @property
    def always(self) -> bool:
        if isinstance(self.limit, int):
            return self.value.low >= 0 and self.value.high < self.limit
        return self.value.low >= 0 and bool((self.value < self.limit).decide())

    @property
    def never(self) -> bool:
        return self.value.high < 0 or self.value.low >= bound(self.limit)

    def substitute(self, values: Mapping[str, Expr]) -> Guard:
        return Guard(self.value.substitute(values), self.limit)


Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Mix:
    """The factor `matrix[row][column]`. The row goes by one of the nest's axes, and the column is a reduced one."""

    row: Expr
    column: Expr
    matrix: Matrix

    def substitute(self, values: Mapping[str, Expr]) -> Mix:
        return Mix(self.row.substitute(values), self.column.substitute(values), self.matrix)


@dataclass(frozen=True)
class Reduction:
    """`initial` combined with the product of the factors, at each point of `axes` where the guards hold.
    A sum of one factor may have a mix for each of its axes, which makes it a separable linear transform."""

    combine: str  # "add", "mul", "max" or "min"
    axes: tuple[Axis, ...]
    factors: tuple[Access, ...]
    guards: tuple[Guard, ...] = ()
    initial: Access | None = None
    mixes: tuple[Mix, ...] = ()


@dataclass(frozen=True)
class Apply:
    """An operation of `kernels.scalar` on the results of earlier steps."""

    op: str
    args: tuple[int, ...]
    dtype: str  # Of the result.


@dataclass(frozen=True)
class Constant:
    """Kept as text, so that 0.0 and -0.0 are different constants, and NaN is equal to itself."""

    text: str
    dtype: str

    @property
    def value(self) -> float:
        return float(self.text) if self.dtype.startswith("float") else int(self.text)


@dataclass(frozen=True)
class Position:
    """An expression of the axes and the run-time dimensions, as an int64."""

    value: Expr


@dataclass(frozen=True)
class Index:
    """Makes an earlier step's int64 the symbol `name`, for later accesses to use. It is always in `range(size)`.

    If `checked`, a negative value counts from the end and one out of range is an error. Otherwise it is clamped.
    """

    name: str
    arg: int
    size: Dim
    checked: bool


@dataclass(frozen=True)
class Along:
    """An earlier float32 step combined along one of the nest's own axes, its row. `position` is that axis's index."""

    combine: str
    arg: int
    position: Expr


Step = Access | Constant | Position | Index | Apply | Along | Reduction


@dataclass(frozen=True)
class Nest:
    """At each point of `axes`, evaluate the steps in order and store the last. It has one Reduction at most,
    or else any number of steps Along one row."""

    axes: tuple[Axis, ...]
    store: Access
    steps: tuple[Step, ...]

    @property
    def reduction(self) -> Reduction | None:
        return next((step for step in self.steps if isinstance(step, Reduction)), None)

    @property
    def work(self) -> int:
        """How many times the innermost statement runs, at most."""
        return bound(volume(self.all_axes))

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + (self.reduction.axes if self.reduction else ())

    @property
    def row(self) -> Axis | None:
        positions = [step.position for step in self.steps if isinstance(step, Along)]
        return next((axis for axis in self.axes if positions and positions[0].uses(axis.name)), None)

    @property
    def is_indirect(self) -> bool:
        return any(isinstance(step, Index) for step in self.steps)

    def expressions(self) -> Iterator[Expr]:
        """Every one that depends on the axes."""
        for access in (self.store, *self.reads()):
            yield from access.index
        yield from (step.position for step in self.steps if isinstance(step, Along))
        yield from (step.value for step in self.steps if isinstance(step, Position))
        if reduction := self.reduction:
            yield from (guard.value for guard in reduction.guards)
            yield from (position for mix in reduction.mixes for position in (mix.row, mix.column))

    def dimensions(self) -> set[str]:
        """The run-time dimensions that it depends on."""
        sizes = [axis.extent for axis in self.all_axes] + [step.size for step in self.steps if isinstance(step, Index)]
        sizes += [guard.limit for guard in (self.reduction.guards if self.reduction else ())]
        return {name for value in (*sizes, *self.expressions()) for name in as_expr(value).dimensions()}

    def varying(self, axis: Axis) -> list[bool]:
        """For each step, whether its value changes along the axis."""
        result: list[bool] = []
        names = [axis.name]
        for step in self.steps:
            if isinstance(step, Access | Position):
                index = step.index if isinstance(step, Access) else (step.value,)
                result.append(any(position.uses(name) for position in index for name in names))
            elif isinstance(step, Index):
                result.append(result[step.arg])
                names += [step.name] * result[-1]
            else:
                result.append(
                    any(result[n] for n in step.args) if isinstance(step, Apply) else isinstance(step, Reduction)
                )
        return result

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
        steps = (Position(s.value.substitute(values)) if isinstance(s, Position) else s for s in nest.steps)
        steps = (replace(s, position=s.position.substitute(values)) if isinstance(s, Along) else s for s in steps)
        nest = replace(nest, steps=tuple(steps))
        if reduction := nest.reduction:
            guards = tuple(guard.substitute(values) for guard in reduction.guards)
            mixes = tuple(mix.substitute(values) for mix in reduction.mixes)
            return nest.with_reduction(replace(reduction, guards=guards, mixes=mixes))
        return nest
