"""Integer expressions over run-time dimensions and loop indices: shapes, extents, offsets and guards.

An expression is always a sorted sum of integer multiples of atoms, plus a constant, with products multiplied out.
Equal polynomials therefore compare equal, and a remainder, kept as `e - d * (e // d)`, cancels when an index is
flattened again. Every symbol has bounds, which is what lets divisions and conditions be decided before run time.

`==` says whether two expressions are the same. `<` and its kin, and `same`, give a Condition.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple, TypeAlias

from buildtc.errors import BuildtcError

Dim: TypeAlias = "int | Expr"


class Undecided(BuildtcError):
    """Code that needs a plain number or truth value met one that is known only at run time."""

    def __init__(self) -> None:
        super().__init__("this needs a fixed size, but the size is known only at run time. Bind it without up_to.")


class Atom(NamedTuple):
    """A symbol, or an operation that a sum cannot express. Its value lies in `low..high`."""

    kind: str  # "dim", "index", "floordiv", "min" or "product"
    name: str  # Of an operation, its text.
    args: tuple[Expr, ...]
    low: int
    high: int
    symbols: frozenset[str]  # The indices that it varies with.
    limit: Expr | None = None  # What an index stays below, if that is no constant.


class Condition(NamedTuple):
    """`value >= 0`, or `value == 0`. As a truth value it raises Undecided unless the bounds settle it."""

    value: Expr
    equality: bool = False

    def decide(self) -> bool | None:
        least, most = -(-self.value).ceiling().high, self.value.ceiling().high
        if most < 0 or (self.equality and least > 0):
            return False
        return True if least >= 0 and (not self.equality or most == 0) else None

    def __bool__(self) -> bool:
        if (decided := self.decide()) is None:
            raise Undecided
        return decided


class Expr:
    """Immutable. Build one with `dimension`, `symbol`, `as_expr` and the arithmetic operators."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms = terms
        self.constant = constant
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.constant == other.constant and self.terms == other.terms
        return not self.terms and self.constant == other

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.constant, *[(a.name, n) for a, n in self.terms]) if self.terms else self.constant)
        return self._hash

    def __ge__(self, other: Dim) -> Condition:
        return Condition(self - other)

    def __gt__(self, other: Dim) -> Condition:
        return Condition(self - other - 1)

    def __le__(self, other: Dim) -> Condition:
        return Condition(other - self)

    def __lt__(self, other: Dim) -> Condition:
        return Condition(other - self - 1)

    def __bool__(self) -> bool:
        return not same(self, 0)

    def __index__(self) -> int:
        if self.terms:
            raise Undecided
        return self.constant

    def __repr__(self) -> str:
        terms = [atom.name if factor == 1 else f"{factor}*{atom.name}" for atom, factor in self.terms]
        return " + ".join(terms + [str(self.constant)] * bool(self.constant or not terms)).replace("+ -", "- ")

    def __neg__(self) -> Expr:
        return self * -1

    def __add__(self, other: Dim) -> Expr:
        if not isinstance(other, Expr):
            return Expr(self.terms, self.constant + other)
        if not (self.terms and other.terms):
            return Expr(self.terms or other.terms, self.constant + other.constant)
        return _collect(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: Dim) -> Expr:
        return self + other * -1

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __mul__(self, other: Dim) -> Expr:
        if not isinstance(other, Expr):
            terms = tuple((atom, factor * other) for atom, factor in self.terms) if other else ()
            return Expr(terms, self.constant * other)
        products = [(_product([*_factors(a), *_factors(b)]), m * n) for a, m in self.terms for b, n in other.terms]
        return _collect(products, 0) + self * other.constant + Expr(other.terms, 0) * self.constant

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: Dim) -> Expr:
        """Division by a positive value, rounding down."""
        divisor = as_dim(divisor)
        if isinstance(divisor, Expr):
            return _divide_by_expression(self, divisor)
        whole = tuple((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        rest = tuple((atom, factor) for atom, factor in self.terms if factor % divisor)
        return Expr(whole, self.constant // divisor) + _divide(Expr(rest, self.constant % divisor), divisor)

    def __rfloordiv__(self, value: int) -> Expr:
        return as_expr(value) // self

    def __mod__(self, divisor: Dim) -> Expr:
        return self - self // divisor * divisor

    def __rmod__(self, value: int) -> Expr:
        return as_expr(value) % self

    @property
    def low(self) -> int:
        return self.constant + sum([f * (atom.low if f > 0 else atom.high) for atom, f in self.terms])

    @property
    def high(self) -> int:
        return self.constant + sum([f * (atom.high if f > 0 else atom.low) for atom, f in self.terms])

    @property
    def is_affine(self) -> bool:
        """In the indices. The strides may depend on run-time dimensions."""
        return all(self.stride(name) is not None for atom, _ in self.terms for name in atom.symbols)

    @property
    def is_static(self) -> bool:
        """Whether no run-time dimension has a part in it."""
        return not self.dimensions()

    @property
    def depth(self) -> int:
        """How deeply the divisions and minima of indices nest."""
        varying = (atom for atom, _ in self.terms if atom.symbols and atom.args)
        return max((max(arg.depth for arg in atom.args) + (atom.kind != "product") for atom in varying), default=0)

    def dimensions(self) -> list[str]:
        """The symbols of the run-time dimensions in it."""
        inner = (name for atom, _ in self.terms for arg in atom.args for name in arg.dimensions())
        return sorted({*inner, *(atom.name for atom, _ in self.terms if atom.kind == "dim")})

    def is_multiple_of(self, divisor: int) -> bool:
        return self.constant % divisor == 0 and all(factor % divisor == 0 for _, factor in self.terms)

    def uses(self, name: str) -> bool:
        return any(name in atom.symbols for atom, _ in self.terms)

    def stride(self, name: str) -> Dim | None:
        """How much the value grows when the index grows by one; None when that varies."""
        found: Dim = 0
        for atom, factor in self.terms:
            if name in atom.symbols:
                varying = [inner for inner in _factors(atom) if inner.symbols]
                if len(varying) > 1 or varying[0].args:
                    return None
                found += (
                    _monomial([inner for inner in _factors(atom) if not inner.symbols]) * factor
                    if atom.args
                    else factor
                )
        return as_dim(found)

    def ceiling(self) -> Expr:
        """An upper bound that keeps what `high` loses: an index is below its own limit, whatever that comes to."""
        total = self
        for atom, factor in self.terms:
            inner = _factors(atom)
            if factor > 0 and any(a.limit is not None for a in inner) and all(a.low >= 0 for a in inner):
                tops = (_monomial([a]) if a.limit is None else a.limit - 1 for a in inner)
                total += (as_expr(product(tops)) - _monomial(inner)) * factor
        return total

    def substitute(self, values: Mapping[str, Expr]) -> Expr:
        """Replace the named indices, all at once."""
        terms: list[tuple[Atom, int]] = []
        constant, in_order = self.constant, True
        for atom, factor in self.terms:
            if atom.symbols.isdisjoint(values):
                terms.append((atom, factor))
                continue
            value = _apply(atom.kind, *[a.substitute(values) for a in atom.args]) if atom.args else values[atom.name]
            constant += value.constant * factor
            if value.terms:
                terms += [(inner, inner_factor * factor) for inner, inner_factor in value.terms]
                in_order = False
        return Expr(tuple(terms), constant) if in_order or len(terms) == 1 else _collect(terms, constant)

    def evaluate(self, values: Mapping[str, Any], smaller: Any = min) -> Any:
        """With a number for every symbol, or an array and numpy's `minimum`."""
        total: Any = self.constant
        for atom, factor in self.terms:
            args = [arg.evaluate(values, smaller) for arg in atom.args]
            if atom.kind == "floordiv":
                total = total + args[0] // args[1] * factor
            else:
                total = (
                    total + (smaller(*args) if atom.kind == "min" else product(args or [values[atom.name]])) * factor
                )
        return total


ZERO = Expr((), 0)


def as_expr(value: Dim) -> Expr:
    return value if isinstance(value, Expr) else Expr((), value)


def as_dim(value: Dim) -> Dim:
    """A plain integer where the value is constant."""
    return value if isinstance(value, Expr) and value.terms else int(value)


def bound(value: Dim) -> int:
    """The most that the value's size can be."""
    return max(value.high, -value.low) if isinstance(value, Expr) else abs(value)


def dimension(number: int, most: int) -> Dim:
    """Run-time dimension `number`, from 1 to `most`."""
    return _monomial([Atom("dim", f"d{number}", (), 1, most, frozenset())]) if most > 1 else 1


@lru_cache(4096)
def symbol(name: str, count: Dim) -> Expr:
    """An index in `range(count)`."""
    count = as_expr(count)
    atom = Atom("index", name, (), 0, count.high - 1, frozenset([name]), count if count.terms else None)
    return _monomial([atom]) if count.high > 1 else ZERO


def same(left: Dim, right: Dim) -> Condition:
    return Condition(as_expr(left) - right, equality=True)


def minimum(left: Dim, right: Dim) -> Expr:
    left, right = as_expr(left), as_expr(right)
    if (left <= right).decide():
        return left
    if (right <= left).decide():
        return right
    args = tuple(sorted((left, right), key=repr))
    return _operation("min", f"min{args}", args, min(left.low, right.low), min(left.high, right.high))


def maximum(left: Dim, right: Dim) -> Expr:
    return -minimum(-left, -right)


def product(values: Iterable[Any]) -> Any:
    """`math.prod`, for sizes that may be expressions."""
    total = 1
    for value in values:
        total = total * value
    return total


def ceil_div(value: Dim, divisor: Dim) -> Dim:
    return as_dim((value + divisor - 1) // divisor)


def dot(index: Iterable[Expr], strides: Iterable[Dim]) -> Expr:
    return sum((position * stride for position, stride in zip(index, strides, strict=True)), ZERO)


def unravel(position: Expr, extents: Sequence[Dim]) -> list[Expr]:
    """The row-major index of a flat position. A position past the end shows in the first entry."""
    index = []
    for extent in reversed(extents[1:]):
        index.append(position % extent)
        position //= extent
    return [position, *reversed(index)] if extents else []


def to_plain(value: Dim) -> Any:
    """An integer, or `[constant, [factor, atom]...]`. An atom is its kind, followed by a dimension's name and
    bound, an index's name and limit, or an operation's arguments."""
    if not isinstance(value, Expr) or not value.terms:
        return int(value)

    def atom(a: Atom) -> list[Any]:
        if a.args:
            return [a.kind, *map(to_plain, a.args)]
        return [a.kind, a.name, a.high if a.kind == "dim" else to_plain(a.high + 1 if a.limit is None else a.limit)]

    return [value.constant, *([factor, atom(a)] for a, factor in value.terms)]


def from_plain(plain: Any) -> Expr:
    if isinstance(plain, int):
        return as_expr(plain)
    total = as_expr(plain[0])
    for factor, (kind, *args) in plain[1:]:
        if kind == "dim":
            total += dimension(int(args[0][1:]), args[1]) * factor
        elif kind == "index":
            total += symbol(args[0], from_plain(args[1])) * factor
        else:
            total += _apply(kind, *map(from_plain, args)) * factor
    return total


@lru_cache(4096)
def _apply(kind: str, *args: Expr) -> Expr:
    if kind == "floordiv":
        return args[0] // args[1]
    return as_expr(product(args)) if kind == "product" else minimum(*args)


def _collect(terms: Iterable[tuple[Atom, int]], constant: int) -> Expr:
    factors: dict[str, tuple[Atom, int]] = {}
    for atom, factor in terms:
        factors[atom.name] = (atom, factor + factors[atom.name][1]) if atom.name in factors else (atom, factor)
    return Expr(tuple([factors[name] for name in sorted(factors) if factors[name][1]]), constant)


def _factors(atom: Atom) -> list[Atom]:
    return [arg.terms[0][0] for arg in atom.args] if atom.kind == "product" else [atom]


def _monomial(atoms: Sequence[Atom]) -> Expr:
    return Expr(((_product(atoms), 1),), 0) if atoms else as_expr(1)


def _product(atoms: Sequence[Atom]) -> Atom:
    if len(atoms) == 1:
        return atoms[0]
    atoms = sorted(atoms, key=lambda atom: atom.name)
    corners = [1]
    for atom in atoms:
        corners = [edge * end for edge in (min(corners), max(corners)) for end in (atom.low, atom.high)]
    args, symbols = tuple(_monomial([atom]) for atom in atoms), frozenset().union(*(atom.symbols for atom in atoms))
    return Atom("product", "*".join(atom.name for atom in atoms), args, min(corners), max(corners), symbols)


def _operation(kind: str, text: str, args: tuple[Expr, ...], low: int, high: int) -> Expr:
    symbols = frozenset().union(*(atom.symbols for arg in args for atom, _ in arg.terms))
    return _monomial([Atom(kind, text, args, low, high, symbols)]) if low < high else as_expr(low)


def _quotient(value: Expr, divisor: Expr) -> Expr:
    corners = [end // max(1, size) for end in (value.low, value.high) for size in (divisor.low, divisor.high)]
    return _operation("floordiv", f"(({value})//({divisor}))", (value, divisor), min(corners), max(corners))


def _divide(value: Expr, divisor: int) -> Expr:
    """`value // divisor`, where no term is a multiple of the divisor."""
    if (low := value.low // divisor) == value.high // divisor:
        return as_expr(low)
    # (16*v + lane) // 32 is v // 2: what stays below a common factor cannot carry.
    for common in sorted({gcd(factor, divisor) for _, factor in value.terms} - {1}, reverse=True):
        small = Expr(tuple(term for term in value.terms if term[1] % common), value.constant % common)
        if small.low >= 0 and small.high < common:
            return (value - small) // common // (divisor // common)
    if len(value.terms) == 1 and value.terms[0][0].kind == "floordiv" and value.terms[0][1] == 1:
        inner, first = value.terms[0][0].args
        if not first.terms:
            return (inner + first * value.constant) // (first.constant * divisor)
    return _quotient(value, as_expr(divisor))


def _divide_by_expression(value: Expr, divisor: Expr) -> Expr:
    """Long division by the divisor's leading term, kept if it leaves a remainder that is in range."""
    lead, scale = max(divisor.terms, key=lambda term: len(_factors(term[0])))
    whole, rest = ZERO, value
    for _ in range(len(value.terms)):
        for atom, factor in sorted(rest.terms, key=lambda term: -len(_factors(term[0]))):
            others = _factors(atom)
            if factor % scale == 0 and all(others.count(a) >= _factors(lead).count(a) for a in _factors(lead)):
                for inner in _factors(lead):
                    others.remove(inner)
                part = _monomial(others) * (factor // scale)
                whole, rest = whole + part, rest - part * divisor
                break
    return whole if rest == 0 or (rest.low >= 0 and (rest < divisor).decide()) else _quotient(value, divisor)
