"""Arithmetic, comparisons and logic, element by element with numpy's broadcasting."""

from __future__ import annotations

import math
from functools import reduce

from buildtc.artifacts.dtypes import ITEM_BYTES, is_float, value_range
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View

_MOST_MULTIPLIED = 4  # The largest exponent that becomes products. Each of them rounds.


@operator("Add", "Sub", "Mul", "Div")
def arithmetic(call: Call) -> View:
    return call.graph.apply(call.operation.op_type.lower(), call.numbers(0), call.numbers(1))


@operator("Sqrt", "Exp", "Expm1", "Log1p", "Sigmoid", "Floor", "Ceil", "Round")
@operator("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")
def function(call: Call) -> View:
    name = call.operation.op_type.lower()
    return call.graph.apply("nearest" if name == "round" else name, call.floats())


@operator("Erf")
def erf(call: Call) -> View:
    graph, x = call.graph, call.numbers()
    return graph.cast(graph.apply("erf", x if is_float(x.dtype) else graph.cast(x, "float64")), x.dtype)


@operator("Abs")
def abs_(call: Call) -> View:
    return call.graph.apply("abs", call.numbers())


@operator("Neg")
def neg(call: Call) -> View:
    return call.graph.apply("mul", call.typed(0, "float", "int"), -1)


@operator("Sign")
def sign(call: Call) -> View:
    x = call.numbers()
    rest = x if x.dtype.startswith("uint") else call.graph.apply("pick", x, 0, -1, x)
    return call.graph.apply("pick", 0, x, 1, rest)


@operator("Reciprocal")
def reciprocal(call: Call) -> View:
    return call.graph.apply("div", 1, call.floats())


@operator("Sum", "Mean", "Max", "Min")
def variadic(call: Call) -> View:
    name, views = call.operation.op_type.lower(), call.inputs()
    (call.floats if name == "mean" else call.numbers)()
    result = reduce(lambda left, right: call.graph.apply(name if name in ("max", "min") else "add", left, right), views)
    return call.graph.apply("div", result, len(views)) if name == "mean" else result


@operator("Mod")
def mod(call: Call) -> View:
    truncates = call.attribute("fmod", int, 0)
    call.require(truncates in (0, 1), "fmod must be 0 or 1")
    return call.graph.apply("fmod" if truncates else "mod", call.numbers(0), call.numbers(1))


@operator("Pow")
def pow_(call: Call) -> View:
    graph, x, y = call.graph, call.typed(0, "float", "int"), call.numbers(1)
    known = graph.value(y) if y.size == 1 else None
    if known is not None and known.dtype != object and (short := _short_power(graph, x, known.item())):
        return short.broadcast(graph.broadcast_shape(x.shape, y.shape))
    if not is_float(x.dtype):
        return graph.cast(_power_of_integer(graph, graph.cast(x, "int64"), y), x.dtype)
    dtype = "float64" if "float64" in (x.dtype, y.dtype) else "float32"
    base, exponent = graph.cast(x, dtype), graph.cast(y, dtype)
    if is_float(y.dtype) or ITEM_BYTES[y.dtype] < 4:
        return graph.cast(graph.apply("pow", base, exponent), x.dtype)
    size = graph.apply("pow", graph.apply("abs", base), exponent)  # As a float, a large exponent is never odd.
    odd = graph.cast(graph.apply("and", y, 1), "bool")
    return graph.cast(graph.apply("select", odd, graph.apply("signed_as", size, base), size), x.dtype)


def power(graph: Graph, x: View, exponent: float) -> View:
    """For floats."""
    return _short_power(graph, x, exponent) or graph.apply("pow", x, exponent)


def _short_power(graph: Graph, x: View, exponent: float) -> View | None:
    if exponent in range(1, _MOST_MULTIPLIED + 1):
        return reduce(lambda left, right: graph.apply("mul", left, right), [x] * int(exponent))
    if is_float(x.dtype) and exponent in (0.5, -0.5, -1, -2):
        base = graph.apply("sqrt", x) if abs(exponent) == 0.5 else x
        return _short_power(graph, graph.apply("div", 1, base) if exponent < 0 else base, math.ceil(abs(exponent)))
    return None


def _power_of_integer(graph: Graph, x: View, y: View) -> View:
    """Exact wherever the exponent is whole."""
    if y.dtype == "uint64":
        return graph.cast(graph.apply("pow", graph.cast(x, y.dtype), y), x.dtype)
    exact = graph.apply("pow", x, graph.cast(y, x.dtype))
    if not is_float(y.dtype):
        return exact
    y = graph.cast(y, "float64")
    whole = graph.apply("equal", graph.cast(graph.cast(y, x.dtype), y.dtype), y)
    return graph.apply("select", whole, exact, graph.cast(graph.apply("pow", graph.cast(x, y.dtype), y), x.dtype))


@operator("Equal")
def equal(call: Call) -> View:
    return call.graph.apply("equal", call.input(0), call.input(1))


@operator("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def compare(call: Call) -> View:
    name, pair = call.operation.op_type, [call.numbers(0), call.numbers(1)]
    return call.graph.apply("less_equal" if "Equal" in name else "less", *(pair if "Less" in name else pair[::-1]))


@operator("IsNaN")
def is_nan(call: Call) -> View:
    return call.graph.apply("xor", call.graph.apply("equal", call.floats(), call.input()), 1)


@operator("IsInf")
def is_inf(call: Call) -> View:
    graph, x = call.graph, call.floats()
    ends = [
        (call.attribute("detect_positive", int, 1), math.inf),
        (call.attribute("detect_negative", int, 1), -math.inf),
    ]
    if x.dtype == "float16":  # It is held as a float32, which may be finite where the float16 is not.
        x = graph.cast(graph.cast(x, "float32"), x.dtype)
    return graph.apply("or", *(graph.apply("equal", x, end if wanted else math.nan) for wanted, end in ends))


@operator("Where")
def where(call: Call) -> View:
    return call.graph.apply("select", call.typed(0, "bool"), call.input(1), call.input(2))


@operator("And", "Or", "Xor", "Not", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def logic(call: Call) -> View:
    name = call.operation.op_type.lower()
    x, name = call.typed(0, *(("int", "uint") if "bitwise" in name else ("bool",))), name.removeprefix("bitwise")
    if name == "not":
        return call.graph.apply("xor", x, sum(value_range(x.dtype)))  # Every bit is set in that sum.
    return call.graph.apply(name, x, call.input(1))


@operator("BitShift")
def bit_shift(call: Call) -> View:
    direction = call.attribute("direction", str)
    call.require(direction in ("LEFT", "RIGHT"), "direction must be LEFT or RIGHT")
    return call.graph.apply(f"shift_{direction.lower()}", call.typed(0, "int", "uint"), call.input(1))
