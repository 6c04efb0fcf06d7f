"""Functions with one right answer: rounding, quotients, remainders, shifts, integer powers and 16-bit floats."""

from __future__ import annotations

import math

from buildtc.artifacts.dtypes import is_float
from buildtc.kernels.number import Number


def nearest(x: Number) -> Number:
    """Ties go to even. Beside `large`, a number's last bit is worth 1, so the addition does the rounding."""
    size, large = abs(x), 2.0**x.fraction_bits
    return (size < large).then(size + large - large, size).signed_as(x)


def floor(x: Number) -> Number:
    rounded = nearest(x)
    return (x < rounded).then(rounded - 1, rounded)


def ceil(x: Number) -> Number:
    return -floor(-x)


def divide(left: Number, right: Number) -> Number:
    """An integer divided by 0 is 0, and by -1 it wraps. The hardware would trap on both."""
    if is_float(left.dtype):
        return left / right
    trivial = right.equals(0) | right.equals(-1) if left.dtype.startswith("int") else right.equals(0)
    return trivial.select(left * right, left / trivial.select(1, right))


def decomposed(size: Number) -> tuple[Number, Number]:
    """The significand and the biased exponent of a float that is not negative, as uint64s."""
    bits, shift = size.bits.cast("uint64"), size.fraction_bits
    exponent = (bits >> shift).at_least(1)
    return bits - ((exponent - 1) << shift), exponent


def truncated_remainder(left: Number, right: Number) -> Number:
    """It has the sign of `left`. An integer's remainder by 0 is 0."""
    if not is_float(left.dtype):
        return right.equals(0).select(0, left - divide(left, right) * right)
    size, divisor = abs(left), abs(right)
    (significand, exponent), (modulus, unit) = decomposed(size), decomposed(divisor)
    modulus = modulus.at_least(1)

    def reduced(value: Number) -> Number:
        return value - value / modulus * modulus

    def product(a: Number, b: Number) -> Number:
        if left.width == 32:
            return reduced(a * b)
        # The product wraps, but an estimate of the quotient is near enough for the difference to fit.
        estimate = (a.cast("float64") * b.cast("float64") / modulus.cast("float64")).cast("uint64")
        return reduced(a * b - (estimate - 16) * modulus)

    # 2 ** (the difference of the exponents), by squaring.
    gap, places = exponent - unit, left.by_width(8, 11)
    scale = reduced(((gap >> (places - 1)) & 1) + 1)
    for place in reversed(range(places - 1)):
        scale = product(scale, scale << ((gap >> place) & 1))
    rest = product(scale, reduced(significand)).cast(left.dtype) * 2.0**-left.fraction_bits
    rest *= (unit << left.fraction_bits).cast(f"uint{left.width}").bitcast(left.dtype)
    rest = (size < math.inf).then((divisor > 0).then(rest, math.nan), math.nan)
    return (size < divisor).then(size, rest).signed_as(left)


def floored_remainder(left: Number, right: Number) -> Number:
    """It has the sign of `right`."""
    rest = truncated_remainder(left, right)
    rest = (rest < 0).then(
        (right > 0).then(rest + right, rest), (rest > 0).then((right < 0).then(rest + right, rest), rest)
    )
    return abs(rest).signed_as(right) if is_float(left.dtype) else rest


def shift_left(x: Number, count: Number) -> Number:
    """A count that is negative, or the width or more, shifts every bit out."""
    return (count.bits < x.width).then(x.bits << (count.bits & (x.width - 1)), 0).bitcast(x.dtype)


def shift_right(x: Number, count: Number) -> Number:
    last = x >> count.bits.at_most(x.width - 1).bitcast(x.dtype)
    return last if x.dtype.startswith("int") else (count < x.width).then(last, 0)


def integer_power(base: Number, exponent: Number) -> Number:
    """It wraps. With a negative exponent it is the quotient, rounded towards 0."""
    square, bits = base.bits, exponent.bits
    result = (bits & 1).equals(0).select(1, square)
    for place in range(1, base.width):
        square *= square
        result = (bits & (1 << place)).equals(0).select(result, result * square)
    result = result.bitcast(base.dtype)
    return (exponent < 0).then(abs(base).equals(1).select(result, 0), result)


def from_half(bits: Number) -> Number:
    """The float32 of a float16's bits."""
    wide = bits.cast("uint32")
    size = wide & 0x7FFF
    shifted = size << 13
    finite = (size < 0x400).then((size.cast("float32") * 2.0**-24).bits, shifted + (112 << 23))
    return ((size < 0x7C00).then(finite, shifted | 0x7F800000) | ((wide & 0x8000) << 16)).bitcast("float32")


def to_half(x: Number) -> Number:
    """The bits of the nearest float16, ties to even."""
    size, dropped = abs(x).bits, x.fraction_bits - 10
    # Beside this, a number's last bit is worth a float16's least subnormal, so the addition does the rounding.
    level = x.fraction_bits - 24
    tiny = (abs(x) + 2.0**level).bits - ((x.bias + level) << x.fraction_bits)
    rounded = size + ((size >> dropped) & 1) + (2 ** (dropped - 1) - 1) - ((x.bias - 15) << x.fraction_bits)
    finite = (size < ((x.bias - 14) << x.fraction_bits)).then(tiny, (rounded >> dropped).at_most(0x7C00))
    unsigned = (size > ((2 * x.bias + 1) << x.fraction_bits)).then(0x7E00, finite)
    return (unsigned | ((x.bits >> (x.width - 16)) & 0x8000)).cast("uint16")


def to_bfloat(x: Number) -> Number:
    """The bits of the nearest bfloat16 to a float32, ties to even."""
    rounded = x.bits + ((x.bits >> 16) & 1) + 0x7FFF
    return (x.equals(x).select(rounded, x.bits | 0x400000) >> 16).cast("uint16")
