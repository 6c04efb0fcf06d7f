"""Turns a model's structure into a graph of primitives, or says which node stands in the way, and why."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from buildtc.errors import BuildtcError
from buildtc.graph.binding import bind
from buildtc.graph.operators import OPERATORS, Call
from buildtc.graph.primitives import FLOAT, Graph, Node, check_size
from buildtc.graph.structure import MAX_INPUTS_AND_OUTPUTS, Operation, Structure
from buildtc.graph.views import View
from buildtc.kernels.nest import Nest, axes_of

OPSETS = range(7, 30)
_NAMES_SHOWN = 5


def lower(
    structure: Structure, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]], copies_to_pad: bool
) -> Graph:
    operations = _needed_in_order(structure)
    _check_support(structure, operations)
    graph = Graph(copies_to_pad)
    values: dict[str, View] = {}
    for name, shape in bind(structure.inputs, dims, shapes).items():
        graph.origin = name
        values[name] = graph.tensor(shape)
        graph.inputs.append(values[name].access.tensor)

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
            raise BuildtcError(f"node {operation.name!r}, {operation.op_type}({given}): {error}") from None

    computed = {node.output for node in graph.nodes}
    for name in dict.fromkeys(port.name for port in structure.outputs):
        graph.outputs[name] = _output(graph, name, value(name), computed)
    return graph


def _output(graph: Graph, name: str, view: View, computed: set[int]) -> int:
    """A tensor of its own for each output, written by a kernel."""
    if view.dtype != FLOAT or 0 in view.shape:
        raise BuildtcError(
            f"output {name!r} is {view.dtype}{list(view.shape)}. Outputs must be float32, and not empty."
        )
    if view.access.tensor in computed and graph.is_whole(view.access, view.shape):
        computed.remove(view.access.tensor)
        return view.access.tensor
    graph.origin = name
    copy = graph.tensor(view.shape).access
    graph.nodes.append(Node((name,), (Nest(axes_of(view.shape), copy, (view.access,)),)))
    return copy.tensor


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
        if port.dtype != FLOAT:
            raise BuildtcError(f"input {port.name!r} is {port.dtype}. Export the model with float32 inputs.")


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
