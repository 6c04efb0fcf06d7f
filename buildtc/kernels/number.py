"""Arithmetic in Python's own notation, for writing functions out of the IR's operations.

The same text emits kernel IR or computes in numpy, whichever `Calculator` its numbers belong to. No function may
count on `fma` rounding once, or on a product and a sum rounding twice: back ends differ.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from buildtc.artifacts.dtypes import ITEM_BYTES


class Calculator(Protocol):
    def compute(self, op: str, *args: Any, dtype: str = "") -> Any:
        """As `Builder.compute`."""


class Number:
    def __init__(self, calculator: Calculator, value: Any) -> None:
        self._calculator, self.value, self.dtype = calculator, value, str(value.dtype)

    def compute(self, op: str, *args: Number | float, dtype: str = "") -> Number:
        values = (arg.value if isinstance(arg, Number) else arg for arg in args)
        return Number(self._calculator, self._calculator.compute(op, *values, dtype=dtype))

    def __add__(self, other: Number | float) -> Number:
        return self.compute("add", self, other)

    def __sub__(self, other: Number | float) -> Number:
        return self.compute("sub", self, other)

    def __rsub__(self, other: float) -> Number:
        return self.compute("sub", other, self)

    def __mul__(self, other: Number | float) -> Number:
        return self.compute("mul", self, other)

    def __truediv__(self, other: Number | float) -> Number:
        return self.compute("div", self, other)

    def __rtruediv__(self, other: float) -> Number:
        return self.compute("div", other, self)

    def __and__(self, other: Number | int) -> Number:
        return self.compute("and", self, other)

    def __or__(self, other: Number | int) -> Number:
        return self.compute("or", self, other)

    def __xor__(self, other: Number | int) -> Number:
        return self.compute("xor", self, other)

    def __lshift__(self, other: Number | int) -> Number:
        return self.compute("shl", self, other)

    def __rshift__(self, other: Number | int) -> Number:
        return self.compute("shr", self, other)

    def __neg__(self) -> Number:
        return self * -1

    def __abs__(self) -> Number:
        return self.compute("abs", self)

    def __lt__(self, other: Number | float) -> Less:
        return Less(self, self, other)

    def __gt__(self, other: Number | float) -> Less:
        return Less(self, other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: Number | float) -> Number:
        return self.compute("equal", self, other)

    def select(self, chosen: Number | float, otherwise: Number | float, dtype: str = "") -> Number:
        """For a truth value. `dtype` is for a choice between two plain numbers."""
        return self.compute("select", self, chosen, otherwise, dtype=dtype)

    def fma(self, factor: Number | float, addend: Number | float) -> Number:
        return self.compute("fma", self, factor, addend)

    def sqrt(self) -> Number:
        return self.compute("sqrt", self)

    def at_most(self, limit: float) -> Number:
        """NaN stays, here and in `at_least`."""
        return (self > limit).then(limit, self)

    def at_least(self, limit: float) -> Number:
        return (self < limit).then(limit, self)

    def cast(self, dtype: str) -> Number:
        return self if dtype == self.dtype else self.compute("cast", self, dtype=dtype)

    def bitcast(self, dtype: str) -> Number:
        return self if dtype == self.dtype else self.compute("bitcast", self, dtype=dtype)

    @property
    def width(self) -> int:
        return 8 * ITEM_BYTES[self.dtype]

    @property
    def bits(self) -> Number:
        return self.bitcast(f"uint{self.width}")

    @property
    def fraction_bits(self) -> int:
        return self.by_width(23, 52)

    @property
    def bias(self) -> int:
        return self.by_width(127, 1023)

    def by_width(self, single: int, double: int) -> int:
        return single if self.width == 32 else double

    def signed_as(self, other: Number) -> Number:
        """Negated if the other's sign bit is set."""
        return (self.bits ^ (other.bits & (1 << (self.width - 1)))).bitcast(self.dtype)

    def polynomial(self, coefficients: Sequence[float]) -> Number:
        """The coefficients start at the constant term."""
        total = self.fma(coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            total = total.fma(self, coefficient)
        return total


class Less(NamedTuple):
    """A comparison, which is false for NaN."""

    typical: Number
    left: Number | float
    right: Number | float

    def then(self, chosen: Number | float, otherwise: Number | float) -> Number:
        if all(value.dtype == self.typical.dtype for value in (chosen, otherwise) if isinstance(value, Number)):
            return self.typical.compute("pick", self.left, self.right, chosen, otherwise)
        return self.typical.compute("less", self.left, self.right).select(chosen, otherwise)
