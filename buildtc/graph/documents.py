"""Describes a plan: graph.json in TVM's graph-executor schema, metadata.json, and the table that the library runs."""

from __future__ import annotations

from math import prod
from typing import Any

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import bound, to_plain
from buildtc.artifacts.scopes import GLOBAL
from buildtc.graph.plan import Plan
from buildtc.graph.primitives import Graph
from buildtc.graph.recipe import Packing
from buildtc.graph.specs import Operand
from buildtc.graph.views import Shape, View, row_major
from buildtc.kernels.cpu import useful_parts
from buildtc.kernels.gpu.choices import grid
from buildtc.kernels.spec import ELEMENT_BYTES, Spec

_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4}
_METADATA_VERSION = 1


def program(plan: Plan) -> dict[str, Any]:
    """What a CPU library and its header are made from. Each of the `arguments` is a description and its most bytes.
    Each step is a kernel's name, its operands as (argument, byte offset), and the most parts worth sharing out."""
    steps = [
        (kernel, [plan.places[operand] for operand in step.operands], useful_parts(step.spec))
        for kernel, step in plan.launches
    ]
    described = metadata(plan)
    arguments = [
        (f"{side} {info['name']!r}", prod(info["shape"]) * ITEM_BYTES[info["dtype"]])
        for side in ("input", "output")
        for info in described[f"{side}s"]
    ]
    arguments += [("weights", plan.recipe.size), ("workspace", plan.workspace_bytes)]
    return {"arguments": arguments, "steps": steps, "metadata": described, **_signature(plan.graph)}


def _bounds(shape: Shape) -> list[int]:
    return list(map(bound, shape))


def _plain(shape: Shape) -> list[Any]:
    return list(map(to_plain, shape))


def _constant_name(plan: Plan, offset: int, packing: Packing) -> str:
    return f"{plan.graph.tensors[packing.access.tensor].name}@{offset}"


def metadata(plan: Plan) -> dict[str, Any]:
    """All of metadata.json but `mod_name`, which would tie the plan to a rule's name."""
    graph = plan.graph

    def infos(ports: dict[str, View]) -> list[dict[str, Any]]:
        return [{"name": name, "shape": _bounds(view.shape), "dtype": view.dtype} for name, view in ports.items()]

    return {
        "version": _METADATA_VERSION,
        "inputs": infos(graph.inputs),
        "outputs": infos(graph.outputs),
        "workspace_pools": [{"name": "workspace", "shape": [plan.workspace_bytes], "dtype": "uint8"}],
        "constant_pools": [
            {
                "name_hint": _constant_name(plan, offset, p),
                "byte_offset": offset,
                "data_len": p.bytes,
            }
            for offset, p in plan.recipe.entries
        ],
    }


def _shape(plan: Plan, entry: Operand) -> Shape:
    if entry.texture:
        return entry.texture.shape
    return entry.value.shape if isinstance(entry.value, Packing) else plan.graph.tensors[entry.value].shape


def _strides(plan: Plan, entry: Operand) -> Shape:
    if isinstance(entry.value, int) and not entry.texture:
        return plan.layout.strides(entry.value)
    return row_major(_shape(plan, entry))


def _dtype(plan: Plan, entry: Operand) -> str:
    return entry.value.dtype if isinstance(entry.value, Packing) else plan.graph.tensors[entry.value].dtype


def _launch(spec: Spec) -> dict[str, Any]:
    groups, shared = grid(spec)
    sizes = {"groups": to_plain(groups), "threads": spec.threads, "shared_bytes": shared * ELEMENT_BYTES}
    return sizes | {"context": spec.uses_context}


def _signature(graph: Graph) -> dict[str, Any]:
    return {
        "dimensions": [{"name": name, "bound": most} for name, most in graph.dimensions],
        "input_shapes": [_plain(view.shape) for view in graph.inputs.values()],
        "output_shapes": [_plain(view.shape) for view in graph.outputs.values()],
        "guards": [
            {"value": to_plain(condition.value), "equality": condition.equality, "message": message}
            for condition, message in graph.guards.items()
        ],
    }


def graph_json(plan: Plan, kind: str) -> dict[str, Any]:
    """Every node has one output, so a node's number is also its entry's."""
    graph = plan.graph
    nodes: dict[Operand, dict[str, Any]] = {}
    ports = {
        Operand(view.access.tensor): (name, view) for name, view in (*graph.inputs.items(), *graph.outputs.items())
    }
    results = {step.operands[0] for _, step in plan.launches}
    for operand, (name, _) in ports.items():
        if operand not in results:  # An input, or an empty output.
            nodes[operand] = {"op": "null", "name": name, "inputs": []}
    for operand, (_, offset) in plan.places.items():
        if isinstance(operand.value, Packing):
            nodes[operand] = {"op": "null", "name": _constant_name(plan, offset, operand.value), "inputs": []}
    arguments = len(nodes)
    numbers = {entry: number for number, entry in enumerate([*nodes, *(s.operands[0] for _, s in plan.launches)])}
    for kernel, step in plan.launches:
        result, *inputs = step.operands
        nodes[result] = {
            "op": "tvm_op",
            "name": step.node.names[0],
            "inputs": [[numbers[operand], 0, 0] for operand in inputs],
            "attrs": {
                "func_name": kernel,
                "num_inputs": str(len(inputs)),
                "num_outputs": "1",
                "flatten_data": "0",
            },
        }
    places = [plan.places[entry] for entry in nodes]
    storage = {place: number for number, place in enumerate(dict.fromkeys(places))}
    attributes = {
        "dltype": ["list_str", [ports[e][1].dtype if e in ports else _dtype(plan, e) for e in nodes]],
        "shape": ["list_shape", [_bounds(_shape(plan, entry)) for entry in nodes]],
        "storage_id": ["list_int", [storage[place] for place in places]],
        "device_index": ["list_int", [_DEVICE_TYPES[kind]] * len(nodes)],
    }
    ours: dict[str, object] = {
        "storage": [{"argument": argument, "byte_offset": offset} for argument, offset in storage],
        "strides": [_plain(_strides(plan, entry)) for entry in nodes],
        "onnx_nodes": [()] * arguments + [step.node.names for _, step in plan.launches],
        **_signature(graph),
    }
    if kind != "cpu":
        attributes["storage_scope"] = ["list_str", [e.texture.scope if e.texture else GLOBAL for e in nodes]]
        ours["launches"] = [None] * arguments + [_launch(step.spec) for _, step in plan.launches]
    return {
        "nodes": list(nodes.values()),
        "arg_nodes": list(range(arguments)),
        "heads": [[numbers[Operand(view.access.tensor)], 0, 0] for view in graph.outputs.values()],
        "node_row_ptr": list(range(len(nodes) + 1)),
        "attrs": attributes,
        "metadata": ours,
    }
