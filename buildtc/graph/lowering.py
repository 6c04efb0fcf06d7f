"""Turns a model's structure into a graph of primitives, or says which node stands in the way, and why."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from buildtc.artifacts.dtypes import MODEL_TYPES
from buildtc.errors import BuildtcError
from buildtc.graph import onnx_functions
from buildtc.graph.binding import Dims, Shapes, bind
from buildtc.graph.operators import OPERATORS, Call
from buildtc.graph.ordering import needed_in_order
from buildtc.graph.primitives import Graph, check_size
from buildtc.graph.structure import (
    MAX_INPUTS_AND_OUTPUTS,
    MAX_NESTING,
    MAX_NODES,
    Body,
    Operation,
    Port,
    Reference,
    Stored,
    Structure,
)
from buildtc.graph.support import check_support
from buildtc.graph.views import Shape, View

_PLACES_SHOWN = 4  # Of the nodes that a failing one lies in.


def lower(structure: Structure, dims: Dims, shapes: Shapes, copies_to_pad: bool) -> Graph:
    body = structure.body
    check_support(body, structure.opset, structure.functions)
    _check_ports(structure)
    graph = Graph(copies_to_pad)
    input_shapes, graph.dimensions = bind(structure.inputs, dims, shapes)
    inputs = [_input(graph, port, input_shapes[port.name]) for port in structure.inputs]
    results = _Lowering(graph, structure).run(body, inputs, body.outputs, _Scope(structure.opset, ChainMap(), {}, 0))
    taken = {view.access.tensor for view in graph.inputs.values()}
    graph.outputs = {name: _output(graph, name, view, taken) for name, view in results.items()}
    return graph


class _Scope(NamedTuple):
    opset: int
    values: ChainMap[str, View | Stored | None]  # None is an input that a function's caller left out.
    attributes: Mapping[str, Any]  # Of the function that it is in.
    depth: int


class _Lowering:
    """Functions and subgraphs are lowered in place, under the name of the model's node that they belong to."""

    def __init__(self, graph: Graph, structure: Structure) -> None:
        self._graph, self._functions, self._count = graph, structure.functions, 0
        self._stored: dict[int, tuple[Stored, View]] = {}

    def run(self, body: Body, inputs: Sequence[View | None], outputs: Sequence[str], outer: _Scope) -> dict[str, View]:
        self._graph.require(outer.depth <= MAX_NESTING, f"functions and subgraphs nest over {MAX_NESTING} deep")
        given = dict(zip(body.inputs, [*inputs, *[None] * len(body.inputs)], strict=False))
        scope = outer._replace(values=outer.values.new_child({**body.initializers, **given}))
        operations = needed_in_order(body, outputs)
        used = {*outputs, *(name for operation in operations for name in operation.reads)} - {""}
        self._count += len(body.operations) + 1
        self._graph.require(self._count <= MAX_NODES + 1, f"expanded, the model has over {MAX_NODES} nodes. Split it")
        for operation in operations:
            views: list[View | None] = []
            try:
                views = [self._value(name, scope) if name else None for name in operation.inputs]
                if not scope.depth:
                    self._graph.origin = operation.name
                wanted = [number for number, name in enumerate(operation.outputs) if name in used]
                results = self._node(_resolved(operation, scope.attributes), views, wanted, scope)
                for number in wanted:
                    name = operation.outputs[number]
                    self._graph.require(number in results, f"its output {name!r} is not supported")
                    check_size(results[number].shape)
                    scope.values[name] = results[number]
            except BuildtcError as error:
                types = self._graph.with_names(", ".join(f"{v.dtype}{list(v.shape)}" for v in views[:8] if v))
                place = f"node {operation.name!r}, {operation.op_type}({types}): "
                raise BuildtcError(f"{place * (scope.depth < _PLACES_SHOWN)}{error}") from None
        if not scope.depth:
            self._graph.values = {name: view for name, view in scope.values.items() if isinstance(view, View)}
        return {name: self._value(name, scope) or _missing(name) for name in outputs}

    def _value(self, name: str, scope: _Scope) -> View | None:
        value = scope.values[name] if name in scope.values else _missing(name)
        if not isinstance(value, Stored):
            return value
        if id(value) not in self._stored:
            origin, self._graph.origin = self._graph.origin, name
            self._stored[id(value)] = value, self._graph.stored(value)
            self._graph.origin = origin
        return self._stored[id(value)][1]

    def _node(self, node: Operation, inputs: list[View | None], wanted: list[int], scope: _Scope) -> dict[int, View]:
        function = self._functions.get(node.op_type)
        if not function and node.op_type in OPERATORS:
            call = Call(self._graph, node, scope.opset, inputs, partial(self._subgraph, scope))
            result = OPERATORS[node.op_type](call)
            call.finish()
            return dict(enumerate([result] if isinstance(result, View) else result))
        if not function:
            function = onnx_functions.body(node, scope.opset, inputs)
            check_support(function.body, function.opset, self._functions)
        body = function.body
        self._graph.require(len(inputs) <= len(body.inputs), "it has more inputs than its function")
        self._graph.require(not node.subgraphs, "a graph as an attribute of a function is not supported")
        names = {number: body.outputs[number] for number in wanted if number < len(body.outputs)}
        inner = _Scope(function.opset, ChainMap(), function.defaults | node.attributes, scope.depth + 1)
        results = self.run(body, inputs, list(names.values()), inner)
        return {number: results[name] for number, name in names.items()}

    def _subgraph(self, scope: _Scope, body: Body, inputs: Sequence[View]) -> list[View]:
        self._graph.require(len(inputs) == len(body.inputs), f"its subgraph must have {len(inputs)} inputs")
        check_support(body, scope.opset, self._functions)
        results = self.run(body, inputs, body.outputs, scope._replace(depth=scope.depth + 1))
        return [results[name] for name in body.outputs]


def _missing(name: str) -> NoReturn:
    raise BuildtcError(f"nothing produces {name!r}. Export the model again.")


def _resolved(operation: Operation, given: Mapping[str, Any]) -> Operation:
    """An attribute that refers to one which the function's caller left out is left out too."""
    attributes = {
        name: given[value.name] if isinstance(value, Reference) else value
        for name, value in operation.attributes.items()
        if not isinstance(value, Reference) or value.name in given
    }
    return replace(operation, attributes=attributes)


def _input(graph: Graph, port: Port, shape: Shape) -> View:
    """A float16 comes as its bits, and is widened."""
    graph.origin = port.name
    view = graph.tensor(shape, "uint16" if port.dtype == "float16" else port.dtype)
    graph.inputs[port.name] = replace(view, dtype=port.dtype)
    return graph.apply("from_half", view, dtype=port.dtype) if port.dtype == "float16" else view


def _output(graph: Graph, name: str, view: View, taken: set[int]) -> View:
    """A tensor of its own for each output, written by a kernel."""
    graph.origin = name
    stored = graph.apply("to_half", view, dtype="uint16") if view.dtype == "float16" else view
    tensor = stored.access.tensor
    if tensor in taken or graph.is_constant(tensor) or 0 in view.shape or not graph.is_whole(stored.access, view.shape):
        stored = graph.kernel_copy(stored)
    taken.add(stored.access.tensor)
    return replace(stored, dtype=view.dtype)


def _check_ports(structure: Structure) -> None:
    if len(structure.inputs) + len(structure.outputs) > MAX_INPUTS_AND_OUTPUTS:
        raise BuildtcError(f"a model may have {MAX_INPUTS_AND_OUTPUTS} inputs and outputs in all. Split it.")
    for port in structure.inputs:
        if port.dtype not in MODEL_TYPES:
            raise BuildtcError(f"input {port.name!r} is {port.dtype}. Inputs must be numbers or bools.")
