"""A kernel spec: what to compute, and the choices of a schedule. It holds no names, so equal layers are equal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Protocol

from buildtc.artifacts.expressions import Dim, Expr, ceil_div
from buildtc.kernels.nest import Axis, Index, Nest, Reduction

ELEMENT_BYTES = 4  # Of float32, which the schedules are tuned for.
LINE_BYTES = 64
PAGE_BYTES = 4096  # Addresses that differ by a multiple of this share a set of the L1 cache.
TURN = "turn"  # The symbol for the rows that a nest of a chain is at.

_MAX_UNROLLED_TAPS = 11  # Longer windows stay loops, which bounds code size and compile time.


@dataclass(frozen=True)
class Tiling:
    """Each thread computes whole tiles, in its registers. Vectors run along the last axis."""

    lanes: int
    tile: tuple[int, ...]  # Elements along each axis.
    order: tuple[int, ...]  # The loops over tiles, outermost first.
    shared: int  # How many of those loops are flattened into the tasks that threads share.
    unrolled: int = 0  # How many of the innermost reduced axes are unrolled.
    across: bool = False  # Vectors run along the last reduced axis instead.
    prefetch: bool = False  # Fetch the next block of packed weights while working on this one.
    pairs: bool = False  # Multiply two bfloat16s of the last reduced axis at once.

    @property
    def columns(self) -> int:
        return self.tile[-1]

    def tasks(self, nest: Nest) -> dict[int, Dim]:
        """The number of tiles along each shared axis."""
        return {axis: ceil_div(nest.axes[axis].extent, self.tile[axis]) for axis in self.order[: self.shared]}


@dataclass(frozen=True)
class Splitting:
    """A GPU group computes `points` vectors of a reduction, with `splits` threads on each."""

    lanes: int
    points: int
    splits: int
    across: bool  # Vectors run along the last reduced axis, and each point is one element.

    @property
    def columns(self) -> int:
        return 1 if self.across else self.lanes


@dataclass(frozen=True)
class Staging:
    """A GPU group computes a block of a contraction, from operands that it stages in shared memory."""

    tile: tuple[int, int]  # The rows and the columns that one thread holds.
    threads: tuple[int, int]  # Threads along the rows and along the columns.
    slices: int  # Sets of such threads, each on its own part of a stage's depth.
    depth: int  # Of a stage.
    widths: tuple[int, int]  # Elements in one load, of each operand.
    specialised: tuple[bool, bool]  # Whether each operand is left to the threads that only load.
    loaders: int  # Those threads. They take the lowest ids.
    asynchronous: bool
    converted: tuple[bool, bool] = (False, False)  # Whether each operand must be converted or computed for its stage.
    dtype: str = "float32"  # Of the stages.
    mma: int = 0  # The depth of one tensor-core instruction, if they do the multiplying.
    transposed: bool = False  # The right operand is staged column by column.
    strip: int = 1  # Neighbouring rows of the left operand that a prologue computes together.

    @property
    def rows(self) -> int:
        return self.tile[0] * self.threads[0]

    @property
    def columns(self) -> int:
        return self.tile[1] * self.threads[1]

    @property
    def workers(self) -> int:
        return prod(self.threads) * self.slices

    def pieces(self, operand: int) -> int:
        """The loads that fill an operand's part of a stage."""
        return self.depth * (self.rows // self.strip, self.columns)[operand] // self.widths[operand]


@dataclass(frozen=True)
class Rows:
    """A nest with a row makes several passes over it. More than one thread is a GPU group for each row."""

    lanes: int
    threads: int = 1
    together: int = 1  # Rows that a CPU works on side by side, since each pass must wait for the one before.

    @property
    def columns(self) -> int:
        return self.lanes


@dataclass(frozen=True)
class Turns:
    """In a band, a nest runs for `span` values of TURN from `first`, as far as they lie in `range(limit)`. The band
    before has done all but the last `step` of them."""

    first: Expr
    span: int
    step: int
    limit: Dim


@dataclass(frozen=True)
class Scheduled:
    nest: Nest
    choice: Tiling | Splitting | Staging | Rows
    turns: Turns | None = None
    prologue: Nest | None = None  # Computes the left factor of a staging, in place of each load of it.


@dataclass(frozen=True)
class Spec:
    nests: tuple[Scheduled, ...]
    dtypes: tuple[str, ...]  # Of each operand, the result first.
    images: tuple[int, ...]  # Each operand's width if it is an image, or 0.
    dims: tuple[int, ...]  # The run-time dimensions that it may depend on.
    threads: int  # In a GPU's group. 0 on a CPU.
    bands: tuple[Axis, ...] = ()  # If it is a chain, threads share these, and every nest runs inside them.
    scratch: tuple[int, ...] = ()  # The bytes of the operands after the result that lie in a thread's own memory.

    @property
    def can_fail(self) -> bool:
        return any(isinstance(step, Index) and step.checked for each in self.nests for step in each.nest.steps)

    @property
    def uses_context(self) -> bool:
        return bool(self.dims) or self.can_fail


CLASSES = (Tiling, Splitting, Staging, Rows, Turns, Scheduled, Spec)


class Narrowing(NamedTuple):
    """Which factors of a sum of products are worth storing in 16 bits."""

    weights: bool
    activations: bool
    on_loading: bool = False  # The kernel takes a float32 activation too, so none needs a rounded copy.


class Machine(Protocol):
    """A target, as planning sees it."""

    @property
    def precision(self) -> str | None:
        """The 16-bit type that factors may be stored as."""

    def narrows(self, nest: Nest) -> Narrowing:
        """`nest` has flat offsets, and axes in memory order."""

    @property
    def copies_to_pad(self) -> bool:
        """Whether a dense convolution should read a padded copy of its input, rather than test for the border."""

    @property
    def mixes_nests(self) -> bool:
        """Whether a reduction can share its kernel with other nests."""

    def schedule(self, nest: Nest, whole_vectors: bool, factors: tuple[str, ...]) -> Scheduled:
        """`nest` has flat offsets and canonical axes. An image can only be written in `whole_vectors`.
        `factors` has the type in which each factor of its reduction is stored."""

    def threads(self, nests: tuple[Scheduled, ...]) -> int: ...


def with_lane_axis(nest: Nest, across: bool) -> Nest:
    """All lanes of a vector pass the same guards, and share their indirect indices. If the last axis cannot carry
    them, one of one element does."""
    scalar = across or not nest.axes or lanes_differ(nest, nest.axes[-1])
    return replace(nest, axes=(*nest.axes, Axis("lane", 1))) if scalar else nest


def lanes_differ(nest: Nest, axis: Axis) -> bool:
    guards = nest.reduction.guards if nest.reduction else ()
    indirect = (varies for step, varies in zip(nest.steps, nest.varying(axis), strict=True) if isinstance(step, Index))
    return any(guard.value.uses(axis.name) for guard in guards) or any(indirect)


def in_order(nest: Nest) -> Scheduled:
    """One thread runs the points one after the other, so each may read what those before it wrote."""
    nest = with_lane_axis(nest, across=True)
    return Scheduled(nest, Tiling(1, (1,) * len(nest.axes), tuple(range(len(nest.axes))), shared=0))


def better_across(nest: Nest) -> bool:
    """Whether the factors are adjacent along the last reduced axis, and not along the output."""
    reduction = nest.reduction
    if reduction is None or reduction.guards:
        return False

    def adjacent(axes: tuple[Axis, ...]) -> bool:
        return bool(axes) and all(factor.offset.stride(axes[-1].name) in (0, 1) for factor in reduction.factors)

    if adjacent(nest.axes) or not adjacent(reduction.axes):
        return False
    last = reduction.axes[-1]
    return all(factor.uses(last) for factor in reduction.factors) and (not nest.axes or last.most >= 8)


def is_outer_product(nest: Nest, reduction: Reduction) -> bool:
    """Whether one value of the first factor serves every lane."""
    return len(reduction.factors) == 2 and not reduction.factors[0].uses(nest.axes[-1])


def unrolled_axes(reduction: Reduction) -> int:
    """How many of a window's innermost axes are worth unrolling."""
    taps = [axis.extent if isinstance(axis.extent, int) else _MAX_UNROLLED_TAPS + 1 for axis in reduction.axes]
    return sum(count <= len(taps) and prod(taps[-count:]) <= _MAX_UNROLLED_TAPS for count in (1, 2))


def even_size(extent: int, most: int) -> int:
    """The size of the fewest, most equal tiles of at most `most`."""
    return -(-extent // -(-extent // max(1, most)))
