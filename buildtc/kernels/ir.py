"""The kernel IR: structured loops over typed vector variables, which a back end prints one to one.

Schedules do all the vectorising and unrolling. Extents, offsets and conditions are shape expressions.
A GPU kernel runs on a one-dimensional grid, and finds its place in the symbols THREAD and GROUP.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass

from buildtc.artifacts.expressions import Expr
from buildtc.kernels.nest import Guard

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
