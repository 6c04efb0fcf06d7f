"""Describes a plan: graph.json in TVM's graph-executor schema, metadata.json, and the table that the library runs."""

from __future__ import annotations

from math import prod
from typing import Any

from buildtc.graph.plan import Plan
from buildtc.graph.recipe import Packing
from buildtc.graph.specs import Operand
from buildtc.graph.views import row_major
from buildtc.kernels.cpu.tiling import ELEMENT_BYTES, useful_parts

_CPU_DEVICE = 1
_METADATA_VERSION = 1


def program(plan: Plan) -> dict[str, Any]:
    steps = [
        (kernel, [plan.places[operand] for operand in step.operands], useful_parts(step.spec))
        for kernel, step in plan.launches
    ]
    return {"arguments": len(plan.graph.inputs) + len(plan.graph.outputs) + 2, "steps": steps}


def _constant_name(plan: Plan, packing: Packing) -> str:
    return f"{plan.graph.tensors[packing.access.tensor].name}@{plan.places[packing][1]}"


def metadata(plan: Plan) -> dict[str, Any]:
    """All of metadata.json but `mod_name`, which would tie the plan to a rule's name."""
    graph = plan.graph

    def info(name: str, tensor: int) -> dict[str, Any]:
        return {"name": name, "shape": graph.tensors[tensor].shape, "dtype": graph.tensors[tensor].dtype}

    return {
        "version": _METADATA_VERSION,
        "inputs": [info(graph.tensors[tensor].name, tensor) for tensor in graph.inputs],
        "outputs": [info(name, tensor) for name, tensor in graph.outputs.items()],
        "workspace_pools": [{"name": "workspace", "shape": [plan.workspace_bytes], "dtype": "uint8"}],
        "constant_pools": [
            {
                "name_hint": _constant_name(plan, p),
                "byte_offset": offset,
                "data_len": prod(p.shape) * ELEMENT_BYTES,
            }
            for offset, p in plan.recipe.entries
        ],
    }


def graph_json(plan: Plan) -> dict[str, Any]:
    """Every node has one output, so a node's number is also its entry's."""
    graph = plan.graph
    nodes: dict[Operand, dict[str, Any]] = {}
    for tensor in graph.inputs:
        nodes[tensor] = {"op": "null", "name": graph.tensors[tensor].name, "inputs": []}
    for _, packing in plan.recipe.entries:
        nodes[packing] = {"op": "null", "name": _constant_name(plan, packing), "inputs": []}
    arguments = len(nodes)
    numbers = {operand: number for number, operand in enumerate([*nodes, *(node.output for node in graph.nodes)])}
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
    shapes = [entry.shape if isinstance(entry, Packing) else graph.tensors[entry].shape for entry in nodes]
    places = [plan.places[entry] for entry in nodes]
    storage = {place: number for number, place in enumerate(dict.fromkeys(places))}
    return {
        "nodes": list(nodes.values()),
        "arg_nodes": list(range(arguments)),
        "heads": [[numbers[tensor], 0, 0] for tensor in graph.outputs.values()],
        "node_row_ptr": list(range(len(nodes) + 1)),
        "attrs": {
            "dltype": ["list_str", ["float32"] * len(nodes)],
            "shape": ["list_shape", shapes],
            "storage_id": ["list_int", [storage[place] for place in places]],
            "device_index": ["list_int", [_CPU_DEVICE] * len(nodes)],
        },
        "metadata": {
            "storage": [{"argument": argument, "byte_offset": offset} for argument, offset in storage],
            "strides": [row_major(e.shape) if isinstance(e, Packing) else plan.layout.strides(e) for e in nodes],
            "onnx_nodes": [()] * arguments + [step.node.names for _, step in plan.launches],
        },
    }
