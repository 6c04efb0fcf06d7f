"""Exponentials, logarithms and their kin, to a few units in the last place of a float32 or a float64."""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from buildtc.artifacts.dtypes import is_float
from buildtc.kernels import exact, series
from buildtc.kernels.number import Number

_LN2 = float(series.ln2())
_REST = 0.3467  # What is left of an argument without its multiples of ln 2.
_RATIO_SQUARED = 0.0295  # The most that `_log_parts` leads to.


def _exp_series(n: int) -> Fraction:
    """Of (exp(x) - 1 - x) / x**2."""
    return Fraction(1, math.factorial(n + 2))


def _log_series(n: int) -> Fraction:
    """Of (2 atanh(s) - 2 s) / s**3, in s**2."""
    return Fraction(2, 2 * n + 3)


def _log_tail_series(n: int) -> Fraction:
    return _log_series(n + 1)


def _erf_series(n: int) -> Fraction:
    """Of erf(x) / x, in x**2."""
    root = Fraction(math.isqrt(int(series.pi() * 2**480)), 2**240)
    return Fraction(2 * (-1) ** n, math.factorial(n) * (2 * n + 1)) / root


def _erfc_decay(x: Decimal) -> Decimal:
    """log(1 - erf(x)) / x."""
    return (1 - x * series.summed(_erf_series)(x * x)).ln() / x


def _ln2_parts(x: Number) -> tuple[float, float]:
    """The first is short enough that its product with any exponent is exact."""
    return series.split(series.ln2(), x.by_width(15, 40))


def _anchor(x: Number, bias: int) -> float:
    """Added to a number, it rounds it to a whole exponent, which plus the bias is then in the lowest bits."""
    return float(2**x.fraction_bits + bias)


def _power_of_two(anchored: Number) -> Number:
    """For the exponent of a normal number, anchored with one bias."""
    return (anchored.bits << anchored.fraction_bits).bitcast(anchored.dtype)


def _scaled(value: Number, anchored: Number) -> Number:
    """For an exponent anchored with two biases. Scaling in two halves keeps each power of two in range."""
    half = anchored.bits >> 1 << value.fraction_bits
    return value * half.bitcast(value.dtype) * ((anchored.bits << value.fraction_bits) - half).bitcast(value.dtype)


def _exp_parts(x: Number, bias: int) -> tuple[Number, Number, Number]:
    """n, anchored, r and q, where exp(x) is 2**n * (1 + r * q)."""
    (high, low), anchored = _ln2_parts(x), x.fma(1 / _LN2, _anchor(x, bias))
    exponent = anchored - _anchor(x, bias)
    rest = exponent.fma(-low, exponent.fma(-high, x))
    return anchored, rest, rest.polynomial([1.0, *series.polynomial(_exp_series, -_REST, _REST, x.by_width(5, 11))])


def _exp_limits(x: Number) -> tuple[int, int]:
    """Beyond these the result is 0, and even half of it is infinite."""
    return x.by_width(-104, -746), x.by_width(90, 711)


def exp(x: Number, halved: bool = False) -> Number:
    # A CPU is slow to underflow, so masked scores in a softmax get their 0 by selection.
    least, most = _exp_limits(x)
    exponent, rest, slope = _exp_parts((x < least).then(0, x).at_most(most), 2 * x.bias)
    return (x < least).then(0, _scaled(rest.fma(slope, 1), exponent - 1 if halved else exponent))


def _moderate_expm1(x: Number) -> Number:
    """For where exp(x) is a normal number."""
    exponent, rest, slope = _exp_parts(x, x.bias)
    scale = _power_of_two(exponent)
    return (rest * slope).fma(scale, scale - 1)


def expm1(x: Number) -> Number:
    return (x > 40).then(exp(x), x.equals(0).select(x, _moderate_expm1(x.at_least(-40).at_most(40))))


def sigmoid(x: Number) -> Number:
    """Both sides of the quotient are scaled down, so that the divisor is finite as long as the result is not 0."""
    down = 64
    exponent, rest, slope = _exp_parts((-x).at_least(-40).at_most((x.bias + 1 + down) * _LN2), x.bias - down)
    return 2.0**-down / rest.fma(slope, 1).fma(_power_of_two(exponent), 2.0**-down)


def tanh(x: Number) -> Number:
    grown = _moderate_expm1(abs(x).at_most(20) * 2)
    return (grown / (grown + 2)).signed_as(x)


def sinh(x: Number) -> Number:
    size = abs(x)
    grown = _moderate_expm1(size.at_most(20))
    return (size > 20).then(exp(size, halved=True), (grown + grown / (grown + 1)) * 0.5).signed_as(x)


def cosh(x: Number) -> Number:
    half = exp(abs(x), halved=True)
    return half + 0.25 / half


def erf(x: Number) -> Number:
    """As 1 - exp(x * decay), which keeps GELU's small values. Far out a rough decay will do, so the fit ends early."""
    size = abs(x).at_most(x.by_width(4, 6))  # From here on it rounds to 1.
    if x.width == 32:
        decay = size.polynomial(series.rational(_erfc_decay, 0, 2.4, 9, 1)[0])
    else:
        above, below = series.rational(_erfc_decay, 0, 3.6, 11, 10)
        decay = size.polynomial(above) / size.polynomial(below)
    return abs(_moderate_expm1(size * decay)).signed_as(x)


def _log_parts(x: Number) -> tuple[Number, Number]:
    """k and f, where a positive x is 2**k * (1 + f), and 1 + f lies between the square roots of 1/2 and 2."""
    shift, tiny = x.fraction_bits, x < 2.0 ** (1 - x.bias)
    margin = int((2 - math.sqrt(2)) * 2**shift)  # Added to the fraction, it carries from the root of 2 on.
    bits = tiny.then(x * 2.0**shift, x).bits + margin
    exponent = (bits >> shift).cast("int32").cast(x.dtype) - tiny.then(x.bias + shift, x.bias)
    return exponent, ((bits & (2**shift - 1)) + ((x.bias << shift) - margin)).bitcast(x.dtype) - 1


def log(x: Number, addend: Number | None = None) -> Number:
    exponent, f = _log_parts(x)
    ratio, (high, low) = f / (f + 2), _ln2_parts(x)
    square = ratio * ratio
    tail = square * square.polynomial(series.polynomial(_log_series, 0, _RATIO_SQUARED, x.by_width(3, 7)))
    small = ratio.fma(tail - f, exponent * low if addend is None else exponent.fma(low, addend))
    value = (x < math.inf).then(exponent.fma(high, f + small), x)
    return (x > 0).then(value, x.equals(0).select(-math.inf, math.nan, x.dtype))


def log1p(x: Number) -> Number:
    rounded = x + 1
    return x.equals(0).select(x, log(rounded, (x - (rounded - 1)) / rounded))


def _log_of_sum(size: Number, excess: Number) -> Number:
    """log(1 + excess), where that tends to log(2 * size), and the excess may have overflowed."""
    large = size > 2.0**30
    return log1p(large.then(size - 1, excess)) + large.then(_LN2, 0)


def asinh(x: Number) -> Number:
    size, square = abs(x), x * x
    return _log_of_sum(size, size + square / ((square + 1).sqrt() + 1)).signed_as(x)


def acosh(x: Number) -> Number:
    above = x - 1
    return (x < 1).then(math.nan, _log_of_sum(x, above + (above * (x + 1)).sqrt()))


def atanh(x: Number) -> Number:
    size = abs(x)
    return (log1p(size * 2 / (1 - size)) * 0.5).signed_as(x)


def _leading(x: Number) -> Number:
    """Half of the bits, so that the product of two such numbers is exact."""
    return (x.bits & ((1 << x.width) - (1 << x.by_width(12, 27)))).bitcast(x.dtype)


class _Wide(NamedTuple):
    """A sum that has half as many bits again as one number."""

    high: Number  # Only leading bits.
    low: Number

    @staticmethod
    def of(large: Number | float, small: Number) -> _Wide:
        high = _leading(small + large)
        return _Wide(high, (large - high) + small)

    @staticmethod
    def split(x: Number) -> _Wide:
        high = _leading(x)
        return _Wide(high, x - high)

    def times(self, other: _Wide) -> _Wide:
        return _Wide.of(self.high * other.high, self.high.fma(other.low, self.low * (other.high + other.low)))

    def plus(self, large: Number | float, small: Number | float = 0) -> _Wide:
        """`large` is 0, or at least as large as this."""
        first = _Wide.of(large, self.high)
        return _Wide.of(first.high, first.low + (self.low + small))


def _wide_log(x: Number) -> _Wide:
    exponent, f = _log_parts(x)
    high, parts = _leading(f / (f + 2)), _Wide.split(f)
    ratio = _Wide(high, (f - high * 2 - high * parts.high - high * parts.low) / (f + 2))
    square = ratio.times(ratio)
    plain = square.high + square.low
    tail = plain * plain.polynomial(series.polynomial(_log_tail_series, 0, _RATIO_SQUARED, x.by_width(4, 8)))
    factor = _Wide.split(tail).plus(*series.split(_log_series(0), 12 + 14 * (x.width == 64))).times(square).plus(2)
    first, second = _ln2_parts(x)
    return factor.times(ratio).plus(exponent * first, exponent * second)


def _wide_exp(x: _Wide) -> Number:
    """Close enough that a power which is a number of the type comes out as just that."""
    total, (high, low) = x.high + x.low, _ln2_parts(x.high)
    anchored = total.fma(1 / _LN2, _anchor(total, 2 * total.bias))
    exponent = anchored - _anchor(total, 2 * total.bias)
    rest = _Wide.of(exponent.fma(-high, x.high), exponent.fma(-low, x.low))
    plain = rest.high + rest.low
    curve = plain * plain * plain.polynomial(series.polynomial(_exp_series, -_REST, _REST, total.by_width(6, 12)))
    first = _Wide.of(1, rest.high)
    least, most = _exp_limits(total)
    value = _scaled(first.high + (first.low + rest.low + curve), anchored)
    return (total < least).then(0, (total > most).then(math.inf, value))


def power(x: Number, y: Number) -> Number:
    """With the special cases of C's pow."""
    if not is_float(x.dtype):
        return exact.integer_power(x, y)
    size, huge = abs(x), 2.0**70  # Even the number next to 1 overflows by then.
    y = y.at_least(-huge).at_most(huge)
    value = _wide_exp(_wide_log(size).times(_Wide.split(y)))
    value = size.equals(0).select((y < 0).then(math.inf, (y > 0).then(0, y)), value)
    value = (size < math.inf).then(value, (y < 0).then(1 / size, size + y))
    whole, half = exact.nearest(y).equals(y), y * 0.5
    value = (whole ^ exact.nearest(half).equals(half)).select(value.signed_as(x), value)
    value = whole.select(value, (x < 0).then((size < math.inf).then(math.nan, value), value))
    return (x.equals(1) | y.equals(0)).select(1, value)
