"""Circular functions and their inverses, to a few units in the last place for any float32 or float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from buildtc.kernels import exact, series
from buildtc.kernels.number import Number

_LIMB = 32  # Bits. The product of two fits a uint64.
_LIMB_MASK = 2**_LIMB - 1
_LEADING_ZEROS = 64  # Before the bits of 1 / (2 pi), for arguments whose last bit is worth less than 1.
_EIGHTH_TURN_SQUARED = 0.617


def _sin_series(n: int) -> Fraction:
    """Of (sin(x) - x) / x**3, in x**2."""
    return Fraction(-((-1) ** n), math.factorial(2 * n + 3))


def _cos_series(n: int) -> Fraction:
    """Of (cos(x) - 1) / x**2, in x**2."""
    return Fraction(-((-1) ** n), math.factorial(2 * n + 2))


def _atan_series(n: int) -> Fraction:
    """Of (atan(x) - x) / x**3, in x**2."""
    return Fraction(-((-1) ** n), 2 * n + 3)


def _window(start: Number, most: int, count: int) -> list[Number]:
    """Limbs of 1 / (2 pi) from bit `start` on, the lowest first. Selections stand in for a table."""
    levels = (most // _LIMB).bit_length()
    length = count + 2**levels - 1
    digits = int(2 ** (_LIMB * (length + 1) - _LEADING_ZEROS) / (2 * series.pi(_LIMB * (length + 1))))
    pairs: Sequence[Number | int] = [(digits >> (_LIMB * n)) % 2**64 for n in reversed(range(length))]
    chosen: list[Number] = []
    for step in (2**level for level in reversed(range(levels))):
        stays = (start & (step * _LIMB)).equals(0)
        pairs = chosen = [stays.select(pairs[n], pairs[n + step], "uint64") for n in range(count + step - 1)]
    shift = start & (_LIMB - 1)
    return [(pair << shift) >> _LIMB for pair in reversed(chosen)]


def _quarter_turns(size: Number) -> tuple[Number, Number]:
    """The nearest count of them, and the angle that is left.

    The share of a turn is the significand times the bits of 1 / (2 pi) that the exponent leaves behind the point,
    in integers. It has enough bits for the float that lies closest to a quarter turn.
    """
    significand, exponent = exact.decomposed(size)
    offset = size.bias + size.fraction_bits - _LEADING_ZEROS
    window = _window(exponent.at_least(offset) - offset, 2 * size.bias - offset, size.by_width(3, 6))
    limbs: list[Number] = []
    for place, factor in enumerate(
        [significand] if size.width == 32 else [significand & _LIMB_MASK, significand >> _LIMB]
    ):
        carry: Number | int = 0
        row = []
        for number, limb in enumerate(window[: len(window) - place], place):
            total = factor * limb + carry + (limbs[number] if limbs else 0)
            row.append(total & _LIMB_MASK)
            carry = total >> _LIMB
        limbs = limbs[:place] + row
    *lower, top = (limb.cast("uint32") for limb in limbs)
    past_half = (top >> 29) & 1
    flip = 0 - past_half  # The distance to the next quarter is the complement.
    first, *others = [*(limb ^ flip for limb in lower), (top ^ flip) & (2**29 - 1)]
    share = first.cast(size.dtype)
    for limb in others:
        share = share.fma(2.0**-_LIMB, limb.cast(size.dtype))
    angle = share * (math.tau * 2.0**-_LIMB)
    angle = (size < math.inf).then(past_half.equals(0).select(angle, -angle), math.nan)
    small = size < 0.75
    return small.then(0, (top >> 30) + past_half), small.then(size, angle)


def _sine(quarters: Number, angle: Number) -> Number:
    square, count = angle * angle, angle.by_width(4, 7)
    odd, even = (series.polynomial(terms, 0, _EIGHTH_TURN_SQUARED, count) for terms in (_sin_series, _cos_series))
    value = (
        (quarters & 1)
        .equals(0)
        .select((angle * square).fma(square.polynomial(odd), angle), square.polynomial([1, *even]))
    )
    return (quarters & 2).equals(0).select(value, -value)


def sin(x: Number) -> Number:
    return _sine(*_quarter_turns(abs(x))).signed_as(x)


def cos(x: Number) -> Number:
    quarters, angle = _quarter_turns(abs(x))
    return _sine(quarters + 1, angle)


def tan(x: Number) -> Number:
    quarters, angle = _quarter_turns(abs(x))
    return (_sine(quarters, angle) / _sine(quarters + 1, angle)).signed_as(x)


def atan(x: Number) -> Number:
    """Measured from the nearest of 0, pi / 4 and pi / 2."""
    size = abs(x)
    steep, flat = size > 2, size < 0.5
    rest = flat.then(size, steep.then(-1, size - 1) / steep.then(size, size + 1))
    square = rest * rest
    curve = square.polynomial(series.polynomial(_atan_series, 0, 0.25, x.by_width(5, 13)))
    return ((rest * square).fma(curve, rest) + flat.then(0, steep.then(math.pi / 2, math.pi / 4))).signed_as(x)


def asin(x: Number) -> Number:
    return atan(x / ((1 - x) * (x + 1)).sqrt())


def acos(x: Number) -> Number:
    return atan(((1 - x) / (x + 1)).sqrt()) * 2
