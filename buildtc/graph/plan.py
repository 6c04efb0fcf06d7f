"""Plans a model for one CPU target: which kernels run, on what memory, and with which weights."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from buildtc.graph import memory
from buildtc.graph.folding import fold_scales
from buildtc.graph.fusion import fuse
from buildtc.graph.layout import Layout
from buildtc.graph.lowering import lower
from buildtc.graph.primitives import Graph
from buildtc.graph.recipe import Derived, Packing, Recipe
from buildtc.graph.specs import Launch, Operand, launch
from buildtc.graph.structure import Stored, Structure
from buildtc.kernels.codec import encode
from buildtc.kernels.cpu.tiling import ELEMENT_BYTES, Machine


@dataclass(frozen=True)
class Plan:
    graph: Graph
    layout: Layout
    launches: tuple[tuple[str, Launch], ...]  # In order, each with its kernel's name.
    kernels: dict[str, bytes]  # From name to encoded spec.
    recipe: Recipe
    # The arguments of run_model are the inputs, the outputs, the weights and the workspace.
    places: dict[Operand, tuple[int, int]]  # Argument and byte offset.
    workspace_bytes: int


def plan(structure: Structure, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]], machine: Machine) -> Plan:
    graph = lower(structure, dims, shapes)
    fold_scales(graph)
    fuse(graph)
    layout = Layout(graph)
    launches, kernels = [], {}
    for node in graph.nodes:
        step = launch(graph, layout, node, machine)
        spec = encode(step.spec)
        name = f"{_kind(step)}_{hashlib.sha256(spec).hexdigest()[:24]}"
        kernels[name] = spec
        launches.append((name, step))

    ports = [*graph.inputs, *graph.outputs.values()]
    places: dict[Operand, tuple[int, int]] = {tensor: (argument, 0) for argument, tensor in enumerate(ports)}
    operands = [step.operands for _, step in launches]
    recipe = _recipe(graph, [operand for row in operands for operand in row if isinstance(operand, Packing)])
    places |= {packing: (len(ports), offset) for offset, packing in recipe.entries}
    inner = [node.output for node in graph.nodes if node.output not in places]
    sizes = {tensor: prod(graph.tensors[tensor].shape) * ELEMENT_BYTES for tensor in inner}
    offsets = memory.place([[operand for operand in row if isinstance(operand, int)] for row in operands], sizes)
    places |= {tensor: (len(ports) + 1, offset) for tensor, offset in offsets.items()}
    workspace = max((offset + memory.aligned(sizes[tensor]) for tensor, offset in offsets.items()), default=0)
    return Plan(graph, layout, tuple(launches), kernels, recipe, places, workspace)


def _kind(step: Launch) -> str:
    reduction = step.spec[0].nest.reduction
    if reduction is None:
        return "map"
    return "contract" if len(reduction.factors) == 2 else "reduce"


def _recipe(graph: Graph, packings: Sequence[Packing]) -> Recipe:
    """Entries lie in the order in which the kernels read them."""
    entries, size = [], 0
    for packing in dict.fromkeys(packings):
        entries.append((size, packing))
        size += memory.aligned(prod(packing.shape) * ELEMENT_BYTES)
    tensors: dict[int, Stored | Derived] = {}
    stack = [packing.access.tensor for packing in packings]
    while stack:
        number = stack.pop()
        tensor = graph.tensors[number]
        if number in tensors:
            continue
        if number in graph.derived:
            tensors[number] = Derived(tensor.shape, graph.derived[number].nests)
            stack += graph.derived[number].inputs
        else:
            content = graph.known[number].tobytes() if number in graph.known else graph.weights[number]
            tensors[number] = Stored(tensor.dtype, tensor.shape, content)
    return Recipe(tuple(sorted(tensors.items())), tuple(entries), size)
