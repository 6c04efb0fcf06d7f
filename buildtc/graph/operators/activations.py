"""Activations. NaN in gives NaN out."""

from __future__ import annotations

import math

import numpy as np

from buildtc.artifacts.dtypes import is_float
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View


def _clamp(graph: Graph, x: View, low: View | float | None, high: View | float | None) -> View:
    if low is not None:
        x = graph.apply("pick", x, low, low, x)
    return x if high is None else graph.apply("pick", high, x, high, x)


@operator("Relu")
def relu(call: Call) -> View:
    return _clamp(call.graph, call.input(), 0, None)


@operator("Clip")
def clip(call: Call) -> View:
    x = call.numbers()
    if call.opset < 11:
        largest = float(np.finfo(np.float32).max)
        bounds = call.attribute("min", float, -largest), call.attribute("max", float, largest)
        return _clamp(call.graph, x, *(call.graph.literal(bound, x.dtype) for bound in bounds))
    return _clamp(call.graph, x, *(call.optional(number) and call.scalar(number) for number in (1, 2)))


def _leaky(graph: Graph, x: View, slope: View | float) -> View:
    return graph.apply("pick", x, 0, graph.apply("mul", x, slope), x)


@operator("LeakyRelu")
def leaky_relu(call: Call) -> View:
    return _leaky(call.graph, call.floats(), call.attribute("alpha", float, 0.01))


@operator("PRelu")
def prelu(call: Call) -> View:
    x, slope = call.numbers(0), call.input(1)
    call.require(call.graph.broadcast_shape(x.shape, slope.shape) == x.shape, "the slope must broadcast to the input")
    return _leaky(call.graph, x, slope)


def _hard_sigmoid(graph: Graph, x: View, alpha: float, beta: float) -> View:
    return _clamp(graph, graph.apply("fma", x, alpha, beta), 0, 1)


@operator("HardSigmoid")
def hard_sigmoid(call: Call) -> View:
    alpha, beta = call.attribute("alpha", float, 0.2), call.attribute("beta", float, 0.5)
    return _hard_sigmoid(call.graph, call.floats(), alpha, beta)


@operator("HardSwish")
def hard_swish(call: Call) -> View:
    return call.graph.apply("mul", call.input(), _hard_sigmoid(call.graph, call.floats(), 1 / 6, 0.5))


def _exponential_unit(graph: Graph, x: View, exponent: View, alpha: float) -> View:
    return graph.apply("pick", x, 0, graph.apply("mul", graph.apply("expm1", exponent), alpha), x)


@operator("Elu")
def elu(call: Call) -> View:
    return _exponential_unit(call.graph, call.floats(), call.input(), call.attribute("alpha", float, 1.0))


@operator("Selu")
def selu(call: Call) -> View:
    alpha, gamma = (
        call.attribute("alpha", float, 1.6732631921768188),
        call.attribute("gamma", float, 1.0507010221481323),
    )
    return call.graph.apply("mul", _exponential_unit(call.graph, call.floats(), call.input(), alpha), gamma)


@operator("Celu")
def celu(call: Call) -> View:
    x, alpha = call.floats(), call.attribute("alpha", float, 1.0)
    call.require(alpha, "alpha must not be 0")
    return _exponential_unit(call.graph, x, call.graph.apply("div", x, alpha), alpha)


@operator("ThresholdedRelu")
def thresholded_relu(call: Call) -> View:
    """NaN is not over the threshold, and gives 0."""
    return call.graph.apply("pick", call.attribute("alpha", float, 1.0), call.floats(), call.input(), 0)


@operator("Shrink")
def shrink(call: Call) -> View:
    """NaN lies on neither side, and gives 0."""
    graph, x = call.graph, call.numbers()
    limit, bias = call.attribute("lambd", float, 0.5), call.attribute("bias", float, 0.0)
    wide = x if is_float(x.dtype) else graph.cast(x, "float64")

    def moved(distance: float) -> View:
        if is_float(x.dtype) or not distance.is_integer():
            return graph.cast(graph.apply("add", wide, distance), x.dtype)
        return graph.apply("add", x, graph.cast(graph.literal(distance, "int64"), x.dtype))

    above = graph.apply("select", graph.apply("less", limit, wide), moved(-bias), 0)
    return graph.apply("select", graph.apply("less", wide, -limit), moved(bias), above)


@operator("Softplus")
def softplus(call: Call) -> View:
    apply, x = call.graph.apply, call.floats()
    return apply("add", _clamp(call.graph, x, 0, None), apply("log1p", apply("exp", apply("mul", apply("abs", x), -1))))


@operator("Softsign")
def softsign(call: Call) -> View:
    apply, x = call.graph.apply, call.floats()
    return apply("div", x, apply("add", apply("abs", x), 1))


@operator("Mish")
def mish(call: Call) -> View:
    return call.graph.apply("mul", call.input(), call.graph.apply("tanh", softplus(call)))


@operator("Swish")
def swish(call: Call) -> View:
    apply, x, alpha = call.graph.apply, call.floats(), call.attribute("alpha", float, 1.0)
    return apply("mul", x, apply("sigmoid", x if alpha == 1 else apply("mul", x, alpha)))


@operator("Gelu")
def gelu(call: Call) -> View:
    apply, x, form = call.graph.apply, call.floats(), call.attribute("approximate", str, "none")
    call.require(form in ("none", "tanh"), f"approximate {form!r} is unknown")
    if form == "none":
        return apply("mul", x, apply("fma", apply("erf", apply("mul", x, math.sqrt(0.5))), 0.5, 0.5))
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel.
    return apply("mul", x, apply("sigmoid", apply("mul", x, apply("fma", apply("mul", x, x), 0.044715 * slope, slope))))
