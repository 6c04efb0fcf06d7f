"""Turns shape expressions into integer operations, each done once in a block and those inside it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from buildtc.artifacts.expressions import Atom, Expr, as_expr, bound
from buildtc.kernels import ir
from buildtc.kernels.nest import Guard


class Indices:
    """`operation(op, a, b)` emits add, mul, min, and, or the unsigned div or below, and returns the result's name."""

    def __init__(self, operation: Callable[[str, str, str], str]) -> None:
        self._operation = operation
        self._known: ChainMap[object, str] = ChainMap()
        self.symbols: dict[str, str] = {}
        self.largest = 0  # A bound on the size of every value so far.

    @contextmanager
    def block(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def once(self, key: object, make: Callable[[], str]) -> str:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def value(self, value: Expr) -> str:
        if not value.terms:
            self.largest = max(self.largest, abs(value.constant))
            return str(value.constant)
        total = self.once(value.terms, lambda: self._sum(value))
        self.largest = max(self.largest, abs(value.low), abs(value.high), abs(value.constant))
        return self._apply("add", total, str(value.constant)) if value.constant else total

    def condition(self, guards: tuple[Guard, ...]) -> str:
        self.largest = max(self.largest, *(bound(guard.limit) for guard in guards))
        result, *rest = (
            self._apply("below", self.value(guard.value), self.value(as_expr(guard.limit))) for guard in guards
        )
        for test in rest:
            result = self._apply("and", result, test)
        return result

    def hoist(self, body: Sequence[ir.Statement]) -> None:
        """Compute now what the offsets in a loop share between its rounds. LLVM does this for constant strides,
        and gives up on products of run-time dimensions."""
        for terms in dict.fromkeys(offset.terms for offset in _offsets(body)):
            ready = tuple(term for term in terms if term[0].symbols <= self.symbols.keys() and _is_safe(term[0]))
            if ready:
                self._sum(Expr(ready, 0))

    def _sum(self, value: Expr) -> str:
        """The terms of outer loops come first, so that inner loops find their sum done."""
        self.largest = max(self.largest, sum(abs(f) * max(-atom.low, atom.high) for atom, f in value.terms))
        # Loop variables are numbered as they are made, outermost first.
        terms = sorted(
            value.terms,
            key=lambda term: max(((len(name), name) for name in term[0].symbols if name[0] == "n"), default=(0, "")),
        )
        values = (self._apply("mul", self._atom(a), str(f)) if f != 1 else self._atom(a) for a, f in terms)
        return reduce(partial(self._apply, "add"), values)

    def _atom(self, atom: Atom) -> str:
        return self.once(atom.name, lambda: self._compound(atom)) if atom.args else self.symbols[atom.name]

    def _compound(self, atom: Atom) -> str:
        if atom.kind != "floordiv":
            self.largest = max(self.largest, atom.high, -atom.low)
            return reduce(partial(self._apply, "mul" if atom.kind == "product" else "min"), map(self.value, atom.args))
        left, right = atom.args
        shift = max(0, -atom.low)  # Made positive, where truncating is rounding down.
        quotient = self._apply("div", self.value(left + right * shift), self.value(right))
        return self._apply("add", quotient, str(-shift)) if shift else quotient

    def _apply(self, op: str, left: str, right: str) -> str:
        return self.once((op, left, right), lambda: self._operation(op, left, right))


def _offsets(body: Sequence[ir.Statement]) -> Iterator[Expr]:
    for statement in body:
        if isinstance(statement, ir.Load | ir.Store | ir.Prefetch):
            yield statement.offset
        elif isinstance(statement, ir.Loop | ir.If):
            yield from _offsets(statement.body)


def _is_safe(atom: Atom) -> bool:
    """Whether it can be computed where the code would not have reached it: it never divides by zero."""
    inner = (inner for arg in atom.args for inner, _ in arg.terms)
    return (atom.kind != "floordiv" or atom.args[1].low > 0) and all(map(_is_safe, inner))
