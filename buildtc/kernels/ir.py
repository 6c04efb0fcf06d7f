"""The kernel IR: structured loops over typed vector variables, which a back end prints one to one.

Schedules do all the vectorising and unrolling. Extents, offsets and conditions are shape expressions.
A GPU kernel runs on a one-dimensional grid, and finds its place in the symbols THREAD and GROUP.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import TypeVar

from buildtc.artifacts.dtypes import stored_as
from buildtc.artifacts.expressions import ZERO, Dim, Expr, as_expr, ceil_div, symbol
from buildtc.kernels.nest import Guard

T = TypeVar("T")

THREAD, GROUP = "thread", "group"
UNBROKEN = "unbroken"  # In a CPU's shared loop, the round since which this thread has run every one.
COMPARISONS = ("less", "less_equal", "equal")
SHARED = -1  # The operand that stands for a group's shared memory.
SHARED_AS = {"float32": SHARED, "float16": -2, "bfloat16": -3}  # The same memory, as elements of each type.


def as_float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


@dataclass(frozen=True, eq=False)
class Var:
    """A mutable vector, visible in the block that first sets it. One lane is a scalar."""

    number: int
    lanes: int
    dtype: str


@dataclass(frozen=True)
class Compute:
    """`target = op(*args)`, where a number stands for that value in every lane.

    Lane by lane, on any type: copy, add, sub, mul, abs; fma(a, b, c) = a*b + c; max and min, which keep NaN;
    div, for integers towards zero and never by 0 or -1; pick(a, b, x, y) = x if a < b else y; less, less_equal
    and equal, which give a uint8 of 0 or 1; select(c, x, y) for such a c; cast, which saturates a float that it
    makes an integer; bitcast. On floats: sqrt, and round for a size below 2**22. On integers: and, or, xor, and
    shl and shr by less than the width. dot(a, b, c) adds to a float32 the two products of uint32s that each hold two
    bfloat16s. Across lanes: join makes a vector of scalars, and reduce_add, reduce_mul,
    reduce_max and reduce_min make a scalar. Across a warp: mma_float16 and mma_bfloat16 are a*b + c on fragments.
    """

    target: Var
    op: str
    args: tuple[Var | float, ...]

    @property
    def typical(self) -> Var:
        """A variable of the type that the operation works on, and that its numbers have."""
        if self.op in ("copy", "select", "join"):
            return self.target
        return next(arg for arg in self.args if isinstance(arg, Var))


@dataclass(frozen=True)
class Shuffle:
    """Lane `i` of the target is lane `picks[i]` of the source."""

    target: Var
    source: Var
    picks: tuple[int, ...]


@dataclass(frozen=True)
class Extract:
    """One lane, which may be known only at run time."""

    target: Var
    source: Var
    lane: Expr


@dataclass(frozen=True)
class Load:
    """Read `active` adjacent elements, and touch no others. The lanes after them hold `fill`.
    A 16-bit float becomes a float32, or else stays bits: each one a uint16, or each two a uint32."""

    target: Var
    operand: int
    offset: Expr
    active: int
    fill: float


@dataclass(frozen=True)
class Store:
    """Write the first `active` lanes to adjacent elements. For a 16-bit float, the nearest, with ties to even."""

    operand: int
    offset: Expr
    value: Var
    active: int


@dataclass(frozen=True)
class Prefetch:
    """A hint that an element will be read later. It may lie outside the operand."""

    operand: int
    offset: Expr


@dataclass(frozen=True)
class ReadImage:
    target: Var
    operand: int
    x: Expr
    y: Expr


@dataclass(frozen=True)
class WriteImage:
    operand: int
    x: Expr
    y: Expr
    value: Var


@dataclass(frozen=True)
class AsyncCopy:
    """Start to copy an aligned vector to shared memory, or zeros if a guard fails. It lands by the next wait."""

    target: Expr  # In elements of the operand's type.
    operand: int
    source: Expr
    lanes: int
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class LoadFragments:
    """A warp reads four 8 x 8 matrices of 16-bit floats. Its thread `t` gives the offset of row `t % 8` of matrix
    `t // 8`, and gets from each the pair at row `t // 4` and column `t % 4 * 2`, or that of its transpose."""

    target: Var
    operand: int
    offset: Expr
    transposed: bool


@dataclass(frozen=True)
class WaitForCopies:
    """For those that this thread started. Other threads see them after a barrier."""


@dataclass(frozen=True)
class Barrier:
    """Every thread of the group must reach it. Orders their accesses to shared memory."""


@dataclass(frozen=True)
class Let:
    name: str
    value: Expr


@dataclass(frozen=True)
class FromIndex:
    """An expression as an int64 scalar."""

    target: Var
    value: Expr


@dataclass(frozen=True)
class ToIndex:
    """The first lane of an int64 as a symbol."""

    name: str
    source: Var


@dataclass(frozen=True)
class FailIf:
    """Set the context's error word if the first lane is not 0. The kernel goes on."""

    condition: Var


@dataclass(frozen=True)
class Loop:
    """Run the body for `name` in `range(extent)`. The rounds of a shared loop are divided among threads."""

    name: str
    extent: Expr
    shared: bool
    body: list[Statement]


@dataclass(frozen=True)
class If:
    guards: tuple[Guard, ...]
    body: list[Statement]


_Memory = Load | Store | Prefetch | ReadImage | WriteImage | AsyncCopy | WaitForCopies | Barrier | LoadFragments
Statement = Compute | Shuffle | Extract | _Memory | Let | FromIndex | ToIndex | FailIf | Loop | If


@dataclass(frozen=True)
class Kernel:
    """It writes operand 0 and its scratch memory, and only reads the others."""

    name: str
    dtypes: tuple[str, ...]  # Of each operand.
    images: tuple[bool, ...]
    dims: tuple[int, ...]  # The run-time dimensions that it reads from the context.
    uses_context: bool
    threads: int  # In a GPU's group.
    shared: int  # Elements of shared memory.
    body: list[Statement]
    scratch: tuple[int, ...] = ()  # The bytes of the operands after 0 that lie, end to end, in scratch memory.

    def dtype(self, operand: int) -> str:
        return (*self.dtypes, *reversed(SHARED_AS))[operand]


def _interleaved(bodies: Sequence[list[Statement]]) -> Iterator[Statement]:
    """Equal loops that meet become one."""
    for turn in zip_longest(*bodies):
        loops = [statement for statement in turn if isinstance(statement, Loop)]
        if len(loops) == len(turn) and len({loop.extent for loop in loops}) == 1:
            first, *others = loops
            names = (Let(other.name, symbol(first.name, first.extent)) for other in others)
            yield Loop(first.name, first.extent, first.shared, [*names, *_interleaved([loop.body for loop in loops])])
        else:
            yield from filter(None, turn)


class Builder:
    """Collects statements, so that a schedule reads like the loop nest that it emits."""

    def __init__(self, dtypes: Sequence[str]) -> None:
        self.stored = tuple(dtypes)
        self.dtypes = (*map(stored_as, dtypes), "float32")  # Of each operand's values, and last of shared memory.
        self.body: list[Statement] = []
        self._numbers, self._sharing = count(), False

    def can_keep(self, operand: int) -> bool:
        """Whether a kernel can leave any float32 in an operand that it writes, and read it back."""
        return self.stored[operand] in ("float32", "bfloat16")

    @contextmanager
    def loop(self, extent: Dim, shared: bool = False) -> Iterator[Expr]:
        """Within a shared loop, another is a plain one."""
        extent, shared = as_expr(extent), shared and not self._sharing
        if extent == as_expr(1) and not shared:
            yield ZERO
            return
        name = f"n{next(self._numbers)}"
        self._sharing |= shared
        with self._inside(Loop(name, extent, shared, [])):
            yield symbol(name, extent)
        self._sharing &= not shared

    @contextmanager
    def when(self, *guards: Guard) -> Iterator[None]:
        if undecided := tuple(guard for guard in guards if not guard.always):
            with self._inside(If(undecided, [])):
                yield
        else:
            yield

    @contextmanager
    def within(self, value: Expr, limit: Dim) -> Iterator[Expr]:
        """Only if the value lies in `range(limit)`. It comes back named, with that bound."""
        with self.when(Guard(value, limit)):
            yield self.let(value, limit)

    @contextmanager
    def share(self, count: Dim, thread: Expr, threads: int) -> Iterator[Expr]:
        """This thread's turns at `range(count)`, which `threads` threads take one by one."""
        with self.loop(ceil_div(count, threads)) as turn, self.within(turn * threads + thread, count) as number:
            yield number

    def interleave(self, tasks: Iterable[Callable[[], T]]) -> list[T]:
        """Emits tasks that share no variable and no stored element, a statement of each in turn. A processor looks
        only so far ahead, and in one long formula it finds nothing to do while it waits for each result."""
        outer, bodies, results = self.body, [], []
        for task in tasks:
            self.body = []
            results.append(task())
            bodies.append(self.body)
        self.body = outer
        outer += _interleaved(bodies)
        return results

    def let(self, value: Expr, limit: Dim) -> Expr:
        """Name a value that the caller knows to lie in `range(limit)`."""
        if not value.terms:
            return value
        name = f"n{next(self._numbers)}"
        self.body.append(Let(name, value))
        return symbol(name, limit)

    def variable(self, lanes: int, dtype: str) -> Var:
        return Var(next(self._numbers), lanes, dtype)

    def constant(self, value: float, lanes: int, dtype: str = "float32") -> Var:
        return self._compute(lanes, dtype, "copy", (value,))

    def compute(self, op: str, *args: Var | float, dtype: str = "") -> Var:
        """`dtype` is for a cast, and for a selection between two numbers."""
        variables = [arg for arg in args if isinstance(arg, Var)]
        dtype = "uint8" if op in COMPARISONS else dtype or variables[-1].dtype
        return self._compute(variables[0].lanes, dtype, op, args)

    def from_index(self, value: Expr) -> Var:
        target = self.variable(1, "int64")
        self.body.append(FromIndex(target, value))
        return target

    def to_index(self, source: Var, limit: Dim) -> Expr:
        name = f"n{next(self._numbers)}"
        self.body.append(ToIndex(name, source))
        return symbol(name, limit)

    def fail_if(self, condition: Var) -> None:
        self.body.append(FailIf(condition))

    def update(self, target: Var, op: str, *args: Var | float) -> None:
        self.body.append(Compute(target, op, args))

    def join(self, scalars: Sequence[Var], lanes: int, fill: float) -> Var:
        return self._compute(lanes, scalars[0].dtype, "join", (*scalars, *[fill] * (lanes - len(scalars))))

    def reduce(self, combine: str, value: Var) -> Var:
        return self._compute(1, value.dtype, f"reduce_{combine}", (value,))

    def shuffle(self, source: Var, picks: Sequence[int]) -> Var:
        target = self.variable(len(picks), source.dtype)
        self.body.append(Shuffle(target, source, tuple(picks)))
        return target

    def load(self, operand: int, offset: Expr, lanes: int = 1, active: int = 1, fill: float = 0.0) -> Var:
        target = self.variable(lanes, self.dtypes[operand])
        self.body.append(Load(target, operand, offset, active, fill))
        return target

    def load_pairs(self, operand: int, offset: Expr, lanes: int = 1, active: int = 1) -> Var:
        """Of 16-bit floats, as they are."""
        target = self.variable(lanes, "uint32")
        self.body.append(Load(target, operand, offset, active, 0))
        return target

    def store(self, operand: int, offset: Expr, value: Var, active: int) -> None:
        self.body.append(Store(operand, offset, value, active))

    def prefetch(self, operand: int, offset: Expr) -> None:
        self.body.append(Prefetch(operand, offset))

    def copy_async(self, target: Expr, operand: int, source: Expr, lanes: int, guards: tuple[Guard, ...]) -> None:
        self.body.append(AsyncCopy(target, operand, source, lanes, guards))

    def wait_for_copies(self) -> None:
        self.body.append(WaitForCopies())

    def barrier(self) -> None:
        self.body.append(Barrier())

    def _compute(self, lanes: int, dtype: str, op: str, args: tuple[Var | float, ...]) -> Var:
        target = self.variable(lanes, dtype)
        self.body.append(Compute(target, op, args))
        return target

    @contextmanager
    def _inside(self, block: Loop | If) -> Iterator[None]:
        outer, self.body = self.body, block.body
        yield
        outer.append(block)
        self.body = outer
