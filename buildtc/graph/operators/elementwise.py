"""Arithmetic and activations. NaN in gives NaN out."""

from __future__ import annotations

from functools import reduce

import numpy as np

from buildtc.graph.operators.call import Call, operator
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View


@operator("Add", "Sub", "Mul", "Div")
def arithmetic(call: Call) -> View:
    return call.graph.apply(call.operation.op_type.lower(), call.input(0), call.input(1))


@operator("Abs", "Sqrt", "Exp", "Tanh")
def function(call: Call) -> View:
    return call.graph.apply(call.operation.op_type.lower(), call.input())


@operator("Sum", "Max", "Min")
def variadic(call: Call) -> View:
    op = {"Sum": "add", "Max": "max", "Min": "min"}[call.operation.op_type]
    return reduce(lambda left, right: call.graph.apply(op, left, right), call.inputs())


@operator("Neg")
def neg(call: Call) -> View:
    return call.graph.apply("mul", call.input(), -1)


@operator("Reciprocal")
def reciprocal(call: Call) -> View:
    return call.graph.apply("div", 1, call.input())


def _clamp(graph: Graph, x: View, low: View | float | None, high: View | float | None) -> View:
    if low is not None:
        x = graph.apply("pick", x, low, low, x)
    return x if high is None else graph.apply("pick", high, x, high, x)


@operator("Relu")
def relu(call: Call) -> View:
    return _clamp(call.graph, call.input(), 0, None)


@operator("Clip")
def clip(call: Call) -> View:
    x = call.input()
    if call.opset < 11:
        largest = float(np.finfo(np.float32).max)
        bounds = call.attribute("min", float, -largest), call.attribute("max", float, largest)
        return _clamp(call.graph, x, *(call.graph.literal(bound, x.dtype) for bound in bounds))
    low, high = call.optional(1), call.optional(2)
    call.require(all(set(bound.shape) <= {1} for bound in (low, high) if bound), "the bounds must be scalars")
    return _clamp(call.graph, x, low and low.reshaped([]), high and high.reshaped([]))


def _leaky(graph: Graph, x: View, slope: View | float) -> View:
    return graph.apply("pick", x, 0, graph.apply("mul", x, slope), x)


@operator("LeakyRelu")
def leaky_relu(call: Call) -> View:
    return _leaky(call.graph, call.input(), call.attribute("alpha", float, 0.01))


@operator("PRelu")
def prelu(call: Call) -> View:
    x, slope = call.input(0), call.input(1)
    call.require(call.graph.broadcast_shape(x.shape, slope.shape) == x.shape, "the slope must broadcast to the input")
    return _leaky(call.graph, x, slope)


@operator("Sigmoid")
def sigmoid(call: Call) -> View:
    apply = call.graph.apply
    return apply("div", 1, apply("add", apply("exp", apply("mul", call.input(), -1)), 1))


def _hard_sigmoid(graph: Graph, x: View, alpha: float, beta: float) -> View:
    return _clamp(graph, graph.apply("fma", x, alpha, beta), 0, 1)


@operator("HardSigmoid")
def hard_sigmoid(call: Call) -> View:
    alpha, beta = call.attribute("alpha", float, 0.2), call.attribute("beta", float, 0.5)
    return _hard_sigmoid(call.graph, call.input(), alpha, beta)


@operator("HardSwish")
def hard_swish(call: Call) -> View:
    return call.graph.apply("mul", call.input(), _hard_sigmoid(call.graph, call.input(), 1 / 6, 0.5))
