"""Derives the constants and coefficients of the scalar functions from their power series.

The arithmetic is decimal, so every machine gets the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache, reduce

_DIGITS = 70
_TERMS = 190  # Enough for the slowest series here: erf's at 6.

Series = Callable[[int], Fraction]  # The coefficient of each power.
Function = Callable[[Decimal], Decimal]


@cache
def pi(bits: int = 256) -> Fraction:
    """By Euler's 4 atan(1/2) + 4 atan(1/3)."""
    one = 1 << (bits + 16)
    return Fraction(
        4 * sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for n in (2, 3) for k in range(bits)), one
    )


@cache
def ln2() -> Fraction:
    return Fraction(Decimal(2).ln(Context(_DIGITS)))


def split(value: Fraction, bits: int) -> tuple[float, float]:
    """A value from 1/2 to 1 as its leading bits and the rest."""
    high = Fraction(round(value * 2**bits), 2**bits)
    return float(high), float(value - high)


def polynomial(series: Series, low: float, high: float, count: int) -> tuple[float, ...]:
    return rational(summed(series), low, high, count, 1)[0]


@cache
def summed(series: Series) -> Function:
    context = Context(_DIGITS)
    terms = [context.divide(term.numerator, term.denominator) for term in map(series, reversed(range(_TERMS)))]
    return lambda x: reduce(lambda total, term: total * x + term, terms)


@cache
def rational(
    function: Function, low: float, high: float, above: int, below: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The coefficients of a numerator and a denominator, whose quotient meets the function at Chebyshev's nodes."""
    count = above + below - 1
    with localcontext(Context(_DIGITS)):
        rows = []
        for number in range(count):
            share = round(math.sin(math.pi * (number + 0.5) / count / 2) ** 2, 7)
            node = Decimal(low + (high - low) * share)
            value, powers = function(node), [Decimal(1), *(node**power for power in range(1, count))]
            rows.append([*powers[:above], *(-value * power for power in powers[1:below]), value])
        solution = _solve(rows)
    return solution[:above], (1.0, *solution[above:])


def _solve(rows: list[list[Decimal]]) -> tuple[float, ...]:
    for column in range(len(rows)):
        lead = [entry / rows[column][column] for entry in rows[column]]
        rows = [[entry - row[column] * other for entry, other in zip(row, lead, strict=True)] for row in rows]
        rows[column] = lead
    return tuple(float(row[-1]) for row in rows)
