"""Turns a model's structure into a graph of primitives, or says which node stands in the way, and why."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.errors import BuildtcError
from buildtc.graph.binding import Dims, Shapes, bind
from buildtc.graph.operators import OPERATORS, Call
from buildtc.graph.primitives import Graph, check_size
from buildtc.graph.structure import MAX_INPUTS_AND_OUTPUTS, Operation, Port, Structure
from buildtc.graph.views import Shape, View

OPSETS = range(7, 30)
_NAMES_SHOWN = 5


def lower(structure: Structure, dims: Dims, shapes: Shapes, copies_to_pad: bool) -> Graph:
    operations = _needed_in_order(structure)
    _check_support(structure, operations)
    graph = Graph(copies_to_pad)
    input_shapes, graph.dimensions = bind(structure.inputs, dims, shapes)
    values = {port.name: _input(graph, port, input_shapes[port.name]) for port in structure.inputs}

    def value(name: str) -> View:
        if name not in values:
            if name not in structure.initializers:
                raise BuildtcError(f"nothing that buildtc supports produces {name!r}.")
            graph.origin = name
            values[name] = graph.stored(structure.initializers[name])
        return values[name]

    for operation in operations:
        inputs: list[View | None] = []
        try:
            inputs = [value(name) if name else None for name in operation.inputs]
            graph.origin = operation.name
            call = Call(graph, operation, structure.opset, inputs)
            result = OPERATORS[operation.op_type](call)
            call.finish()
            for name, view in zip(operation.outputs, [result] if isinstance(result, View) else result, strict=False):
                check_size(view.shape)
                values[name] = view
        except BuildtcError as error:
            given = ", ".join(f"{view.dtype}{list(view.shape)}" for view in inputs[:8] if view)
            raise BuildtcError(
                f"node {operation.name!r}, {operation.op_type}({graph.with_names(given)}): {error}"
            ) from None

    taken = {view.access.tensor for view in graph.inputs.values()}
    for name in dict.fromkeys(port.name for port in structure.outputs):
        graph.outputs[name] = _output(graph, name, value(name), taken)
    return graph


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


def _check_support(structure: Structure, operations: Sequence[Operation]) -> None:
    unsupported = defaultdict(list)
    for operation in operations:
        if operation.op_type not in OPERATORS:
            unsupported[operation.op_type].append(repr(operation.name))
    if unsupported:
        lines = ["unsupported operators:"]
        for op_type, names in sorted(unsupported.items()):
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"    {op_type}: node{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}")
        raise BuildtcError("\n".join([*lines, "Export the model without them. docs/operators.md lists the rest."]))
    if structure.opset not in OPSETS:
        raise BuildtcError(
            f"opset {structure.opset} is not supported. Convert the model to one from {OPSETS[0]} to {OPSETS[-1]}, "
            "with onnx.version_converter."
        )
    if len(structure.inputs) + len(structure.outputs) > MAX_INPUTS_AND_OUTPUTS:
        raise BuildtcError(f"a model may have {MAX_INPUTS_AND_OUTPUTS} inputs and outputs in all. Split it.")
    for port in structure.inputs:
        if port.dtype not in ITEM_BYTES:
            raise BuildtcError(f"input {port.name!r} is {port.dtype}. Inputs must be numbers or bools.")


def _needed_in_order(structure: Structure) -> list[Operation]:
    """The nodes that the outputs depend on, each after its inputs, and otherwise in the file's order."""
    operations = structure.operations
    given = {port.name for port in structure.inputs} | set(structure.initializers)
    producers: dict[str, int] = {}
    for number, operation in enumerate(operations):
        for name in filter(None, operation.outputs):
            if name in producers or name in given:
                raise BuildtcError(f"node {operation.name!r} defines {name!r} a second time. Export the model again.")
            producers[name] = number

    waiting: dict[int, int] = {}
    consumers = defaultdict(list)
    stack = [producers[port.name] for port in structure.outputs if port.name in producers]
    while stack:
        number = stack.pop()
        if number not in waiting:
            sources = {producers[name] for name in operations[number].inputs if name in producers}
            waiting[number] = len(sources)
            stack += sources
            for source in sources:
                consumers[source].append(number)

    ready = sorted(number for number, count in waiting.items() if not count)
    order = []
    while ready:
        number = heapq.heappop(ready)
        order.append(operations[number])
        for consumer in consumers[number]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if stuck := [number for number, count in waiting.items() if count]:
        raise BuildtcError(f"node {operations[min(stuck)].name!r} depends on a cycle. Export the model again.")
    return order
