"""Collects kernel IR, so that a schedule reads like the loop nest that it emits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, zip_longest
from typing import TypeVar

from buildtc.artifacts.dtypes import stored_as
from buildtc.artifacts.expressions import ZERO, Dim, Expr, as_expr, ceil_div, symbol
from buildtc.kernels.ir import (
    COMPARISONS,
    AsyncCopy,
    Barrier,
    Compute,
    FailIf,
    FromIndex,
    If,
    Let,
    Load,
    Loop,
    Prefetch,
    Shuffle,
    Statement,
    Store,
    ToIndex,
    Var,
    WaitForCopies,
)
from buildtc.kernels.nest import Guard

T = TypeVar("T")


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

    def load_bits(self, operand: int, offset: Expr, dtype: str, lanes: int = 1, active: int = 1) -> Var:
        """Of 16-bit floats, as they are: one in a uint16, or two in a uint32."""
        target = self.variable(lanes, dtype)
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
