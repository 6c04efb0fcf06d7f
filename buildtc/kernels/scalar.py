"""The operations that a nest can apply: the IR's own, and functions built from those.

The functions are polynomials, so a kernel calls no maths library and every back end can share them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from buildtc.kernels.ir import Builder, Var

IDENTITY = {"add": 0.0, "max": -math.inf, "min": math.inf}

_LN2_HIGH = 355 / 512  # Few bits, so that its product with an exponent is exact.


def apply(ir: Builder, op: str, args: Sequence[Var]) -> Var:
    return _FUNCTIONS[op](ir, *args) if op in _FUNCTIONS else ir.compute(op, *args)


def _polynomial(ir: Builder, x: Var, coefficients: Sequence[float]) -> Var:
    """The coefficients start at the constant term."""
    total = ir.constant(coefficients[-1], x.lanes)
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
    value = ir.compute("mul", value, ir.compute("pow2", half))
    return ir.compute("mul", value, ir.compute("pow2", ir.compute("sub", exponent, half)))


def _tanh(ir: Builder, x: Var) -> Var:
    far = ir.compute("add", _exp(ir, ir.compute("add", x, x)), 1.0)
    far = ir.compute("sub", 1.0, ir.compute("div", 2.0, far))
    # Near zero that difference cancels, and the series takes over.
    series = _polynomial(ir, ir.compute("mul", x, x), [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return ir.compute("pick", ir.compute("abs", x), 0.3, ir.compute("mul", series, x), far)


_FUNCTIONS = {"exp": _exp, "tanh": _tanh}
