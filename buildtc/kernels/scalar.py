"""The operations that a nest can apply: the IR's own, and functions built from those.

The functions are polynomials, so a kernel calls no maths library and every back end can share them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from buildtc.artifacts.dtypes import ITEM_BYTES, is_float, value_range
from buildtc.artifacts.expressions import Dim, as_expr
from buildtc.kernels.ir import Builder, Var

_LN2_HIGH = 355 / 512  # Few bits, so that its product with an exponent is exact.


def identity(combine: str, dtype: str) -> float:
    least, greatest = value_range(dtype)
    return {"add": 0, "mul": 1, "max": least, "min": greatest}[combine]


def apply(ir: Builder, op: str, args: Sequence[Var], dtype: str) -> Var:
    if op in _FUNCTIONS:
        return _FUNCTIONS[op](ir, *args)
    return ir.compute(op, *args, dtype=dtype)


def in_range(ir: Builder, index: Var, size: Dim, checked: bool) -> Var:
    """See `nest.Index`. A bad index is clamped too, so that the kernel stays inside its operands."""
    limit = ir.shuffle(ir.from_index(as_expr(size)), [0] * index.lanes)
    if checked:
        index = ir.compute("pick", index, 0, ir.compute("add", index, limit), index)
    clamped = ir.compute("max", ir.compute("min", index, ir.compute("sub", limit, 1)), 0)
    if checked:
        ir.fail_if(ir.compute("xor", ir.compute("equal", index, clamped), 1))
    return clamped


def _divide(ir: Builder, left: Var, right: Var) -> Var:
    """An integer divided by 0 is 0, and by -1 it wraps. The hardware would trap on both."""
    if is_float(left.dtype):
        return ir.compute("div", left, right)
    trivial = ir.compute("equal", right, 0)
    if left.dtype.startswith("int"):
        trivial = ir.compute("or", trivial, ir.compute("equal", right, -1))
    quotient = ir.compute("div", left, ir.compute("select", trivial, 1, right))
    return ir.compute("select", trivial, ir.compute("mul", left, right), quotient)


def _from_half(ir: Builder, bits: Var) -> Var:
    """The float32 of a float16's bits."""
    wide = ir.compute("cast", bits, dtype="uint32")
    size = ir.compute("and", wide, 0x7FFF)
    shifted = ir.compute("shl", size, 13)
    tiny = ir.compute("bitcast", ir.compute("mul", ir.compute("cast", size, dtype="float32"), 2.0**-24), dtype="uint32")
    finite = ir.compute("pick", size, 0x400, tiny, ir.compute("add", shifted, 112 << 23))
    unsigned = ir.compute("pick", size, 0x7C00, finite, ir.compute("or", shifted, 0x7F800000))
    sign = ir.compute("shl", ir.compute("and", wide, 0x8000), 16)
    return ir.compute("bitcast", ir.compute("or", unsigned, sign), dtype="float32")


def _to_half(ir: Builder, x: Var) -> Var:
    """The bits of the nearest float16, ties to even."""
    bits = ir.compute("bitcast", x, dtype="uint32")
    size = ir.compute("and", bits, 0x7FFFFFFF)
    # Beside 0.5, a float32's last bit is worth a float16's least subnormal, so the addition does the rounding.
    tiny = ir.compute(
        "sub", ir.compute("bitcast", ir.compute("add", ir.compute("abs", x), 0.5), dtype="uint32"), 126 << 23
    )
    rounding = ir.compute("add", ir.compute("and", ir.compute("shr", size, 13), 1), 0xFFF - (112 << 23))
    normal = ir.compute("min", ir.compute("shr", ir.compute("add", size, rounding), 13), 0x7C00)
    unsigned = ir.compute("pick", 0x7F800000, size, 0x7E00, ir.compute("pick", size, 113 << 23, tiny, normal))
    sign = ir.compute("and", ir.compute("shr", bits, 16), 0x8000)
    return ir.compute("cast", ir.compute("or", unsigned, sign), dtype="uint16")


def _pow2(ir: Builder, exponent: Var) -> Var:
    """For a whole exponent of a normal number. The sum holds the biased exponent in its lowest bits."""
    fraction, bias = (23, 127) if exponent.dtype == "float32" else (52, 1023)
    whole = f"uint{8 * ITEM_BYTES[exponent.dtype]}"
    bits = ir.compute("bitcast", ir.compute("add", exponent, 2.0**fraction + bias), dtype=whole)
    return ir.compute("bitcast", ir.compute("shl", bits, fraction), dtype=exponent.dtype)


def _polynomial(ir: Builder, x: Var, coefficients: Sequence[float]) -> Var:
    """The coefficients start at the constant term."""
    total = ir.constant(coefficients[-1], x.lanes, x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = ir.compute("fma", total, x, coefficient)
    return total


def _rounded_product(ir: Builder, x: Var, factor: float) -> Var:
    return ir.compute("round", ir.compute("mul", x, factor))


def _exp(ir: Builder, x: Var) -> Var:
    # Beyond these limits the result is already 0 or infinity.
    x = ir.compute("pick", x, -105.0, -105.0, x)
    x = ir.compute("pick", 89.0, x, 89.0, x)
    exponent = _rounded_product(ir, x, 1 / math.log(2))
    rest = ir.compute("fma", exponent, -_LN2_HIGH, x)
    rest = ir.compute("fma", exponent, _LN2_HIGH - math.log(2), rest)
    value = _polynomial(ir, rest, [1 / math.factorial(power) for power in range(8)])
    # Scaling in two halves keeps each power of two in range.
    half = _rounded_product(ir, exponent, 0.5)
    value = ir.compute("mul", value, _pow2(ir, half))
    return ir.compute("mul", value, _pow2(ir, ir.compute("sub", exponent, half)))


def _tanh(ir: Builder, x: Var) -> Var:
    far = ir.compute("add", _exp(ir, ir.compute("add", x, x)), 1.0)
    far = ir.compute("sub", 1.0, ir.compute("div", 2.0, far))
    # Near zero that difference cancels, and the series takes over.
    series = _polynomial(ir, ir.compute("mul", x, x), [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return ir.compute("pick", ir.compute("abs", x), 0.3, ir.compute("mul", series, x), far)


_FUNCTIONS: dict[str, Callable[..., Var]] = {
    "div": _divide,
    "from_half": _from_half,
    "to_half": _to_half,
    "exp": _exp,
    "tanh": _tanh,
}
