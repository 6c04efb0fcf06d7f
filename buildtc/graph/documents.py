"""Describes a plan: graph.json in TVM's graph-executor schema, metadata.json, and the table that the library runs."""

from __future__ import annotations

from math import prod
from typing import Any

from buildtc.artifacts.scopes import GLOBAL
from buildtc.graph.plan import Plan
from buildtc.graph.recipe import Packing
from buildtc.graph.specs import Operand
from buildtc.graph.views import Shape, row_major
from buildtc.kernels.cpu import useful_parts
from buildtc.kernels.gpu.choices import grid
from buildtc.kernels.spec import ELEMENT_BYTES, Spec

_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4}
_METADATA_VERSION = 1


def program(plan: Plan) -> dict[str, Any]:
    steps = [
        (kernel, [plan.places[operand] for operand in step.operands], useful_parts(step.spec))
        for kernel, step in plan.launches
    ]
    return {"arguments": len(plan.graph.inputs) + len(plan.graph.outputs) + 2, "steps": steps}


def _constant_name(plan: Plan, offset: int, packing: Packing) -> str:
    return f"{plan.graph.tensors[packing.access.tensor].name}@{offset}"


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
                "name_hint": _constant_name(plan, offset, p),
                "byte_offset": offset,
                "data_len": prod(p.shape) * ELEMENT_BYTES,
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


def _launch(spec: Spec) -> dict[str, int]:
    groups, shared = grid(spec)
    return {"groups": groups, "threads": spec.threads, "shared_bytes": shared * ELEMENT_BYTES}


def graph_json(plan: Plan, kind: str) -> dict[str, Any]:
    """Every node has one output, so a node's number is also its entry's."""
    graph = plan.graph
    nodes: dict[Operand, dict[str, Any]] = {}
    for tensor in graph.inputs:
        nodes[Operand(tensor)] = {"op": "null", "name": graph.tensors[tensor].name, "inputs": []}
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
        "dltype": ["list_str", ["float32"] * len(nodes)],
        "shape": ["list_shape", [_shape(plan, entry) for entry in nodes]],
        "storage_id": ["list_int", [storage[place] for place in places]],
        "device_index": ["list_int", [_DEVICE_TYPES[kind]] * len(nodes)],
    }
    ours: dict[str, object] = {
        "storage": [{"argument": argument, "byte_offset": offset} for argument, offset in storage],
        "strides": [_strides(plan, entry) for entry in nodes],
        "onnx_nodes": [()] * arguments + [step.node.names for _, step in plan.launches],
    }
    if kind != "cpu":
        attributes["storage_scope"] = ["list_str", [e.texture.scope if e.texture else GLOBAL for e in nodes]]
        ours["launches"] = [None] * arguments + [_launch(step.spec) for _, step in plan.launches]
    return {
        "nodes": list(nodes.values()),
        "arg_nodes": list(range(arguments)),
        "heads": [[numbers[Operand(tensor)], 0, 0] for tensor in graph.outputs.values()],
        "node_row_ptr": list(range(len(nodes) + 1)),
        "attrs": attributes,
        "metadata": ours,
    }
