"""Integer expressions over named symbols: extents, offsets and guards.

An expression is always a sorted sum of integer multiples of atoms, plus a constant. Equal sums therefore
compare equal, and a remainder, kept as `e - d * (e // d)`, cancels when an index is flattened again.
Every symbol has a bound, which is what lets divisions and guards be decided before run time.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import gcd
from typing import NamedTuple


class Atom(NamedTuple):
    """A symbol, or an operation that a sum cannot express. Its value lies in `low..high`."""

    kind: str  # "symbol", "floordiv", "product" or "min"
    name: str
    args: tuple[Expr, ...]
    low: int
    high: int


class Expr:
    """Immutable. Build one with `symbol`, `as_expr` and the arithmetic operators."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms = terms
        self.constant = constant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.constant == other.constant and self.terms == other.terms

    def __lt__(self, other: Expr) -> bool:
        """An arbitrary fixed order, for sorting. It says nothing of values unless the terms are equal."""
        return (self.terms, self.constant) < (other.terms, other.constant)

    def __hash__(self) -> int:
        return hash((self.terms, self.constant))

    def __repr__(self) -> str:
        terms = [f"{factor}*{atom.name or f'{atom.kind}{atom.args}'}" for atom, factor in self.terms]
        return " + ".join([*terms, str(self.constant)])

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return Expr(self.terms, self.constant + other)
        return _collect(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __mul__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            terms = tuple((atom, factor * other) for atom, factor in self.terms) if other else ()
            return Expr(terms, self.constant * other)
        if not other.terms:
            return self * other.constant
        if not self.terms:
            return other * self.constant
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return _atom("product", tuple(sorted((self, other))), min(corners), max(corners))

    def __floordiv__(self, divisor: int) -> Expr:
        """Division by a positive constant, rounding down."""
        whole = tuple((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        rest = tuple((atom, factor) for atom, factor in self.terms if factor % divisor)
        return Expr(whole, self.constant // divisor) + _divide(Expr(rest, self.constant % divisor), divisor)

    def __mod__(self, divisor: int) -> Expr:
        return self - self // divisor * divisor

    @property
    def low(self) -> int:
        return self.constant + sum(f * (atom.low if f > 0 else atom.high) for atom, f in self.terms)

    @property
    def high(self) -> int:
        return self.constant + sum(f * (atom.high if f > 0 else atom.low) for atom, f in self.terms)

    @property
    def is_affine(self) -> bool:
        return all(atom.kind == "symbol" for atom, _ in self.terms)

    def is_multiple_of(self, divisor: int) -> bool:
        return self.constant % divisor == 0 and all(factor % divisor == 0 for _, factor in self.terms)

    def uses(self, name: str) -> bool:
        return self.stride(name) != 0

    def stride(self, name: str) -> int | None:
        """How much the value grows when the symbol grows by one; None when that varies."""
        found = 0
        for atom, factor in self.terms:
            if atom.name == name:
                found = factor
            elif atom.args and any(arg.uses(name) for arg in atom.args):
                return None
        return found

    def substitute(self, values: Mapping[str, Expr]) -> Expr:
        """Replace the named symbols, all at once."""
        terms: list[tuple[Atom, int]] = []
        constant = self.constant
        for atom, factor in self.terms:
            if atom.args:
                value = apply(atom.kind, *(arg.substitute(values) for arg in atom.args))
            elif atom.name in values:
                value = values[atom.name]
            else:
                terms.append((atom, factor))
                continue
            terms += [(inner, inner_factor * factor) for inner, inner_factor in value.terms]
            constant += value.constant * factor
        return _collect(terms, constant)


ZERO = Expr((), 0)


def as_expr(value: Expr | int) -> Expr:
    return Expr((), value) if isinstance(value, int) else value


def symbol(name: str, count: int) -> Expr:
    """An unknown in `range(count)`."""
    return Expr(((Atom("symbol", name, (), 0, count - 1), 1),), 0) if count > 1 else ZERO


def minimum(left: Expr, right: Expr | int) -> Expr:
    right = as_expr(right)
    if (left - right).high <= 0:
        return left
    if (left - right).low >= 0:
        return right
    return _atom("min", tuple(sorted((left, right))), min(left.low, right.low), min(left.high, right.high))


def maximum(left: Expr, right: Expr | int) -> Expr:
    return minimum(left * -1, right * -1) * -1


def dot(index: Iterable[Expr], strides: Iterable[int]) -> Expr:
    return sum((position * stride for position, stride in zip(index, strides, strict=True)), ZERO)


def unravel(position: Expr, extents: Sequence[int]) -> list[Expr]:
    """The row-major index of a flat position. A position past the end shows in the first entry."""
    index = []
    for extent in reversed(extents[1:]):
        index.append(position % extent)
        position //= extent
    return [position, *reversed(index)] if extents else []


def apply(kind: str, left: Expr, right: Expr) -> Expr:
    """The operation that an atom of this kind stands for."""
    if kind == "floordiv":
        return left // right.constant
    return left * right if kind == "product" else minimum(left, right)


def _collect(terms: Iterable[tuple[Atom, int]], constant: int) -> Expr:
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    return Expr(tuple(sorted(term for term in factors.items() if term[1])), constant)


def _atom(kind: str, args: tuple[Expr, ...], low: int, high: int) -> Expr:
    return Expr(((Atom(kind, "", args, low, high), 1),), 0) if low < high else as_expr(low)


def _divide(value: Expr, divisor: int) -> Expr:
    """`value // divisor`, where no term is a multiple of the divisor."""
    low, high = value.low // divisor, value.high // divisor
    if low == high:
        return as_expr(low)
    # (16*v + lane) // 32 is v // 2: what stays below a common factor cannot carry.
    for common in sorted({gcd(factor, divisor) for _, factor in value.terms} - {1}, reverse=True):
        small = Expr(tuple(term for term in value.terms if term[1] % common), value.constant % common)
        if small.low >= 0 and small.high < common:
            return (value - small) // common // (divisor // common)
    if len(value.terms) == 1 and value.terms[0][0].kind == "floordiv" and value.terms[0][1] == 1:
        inner, first = value.terms[0][0].args
        return (inner + first * value.constant) // (first.constant * divisor)
    return _atom("floordiv", (value, as_expr(divisor)), low, high)
