"""Plans a model for one target: which kernels run, on what memory, and with which weights."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.scopes import TEXEL
from buildtc.graph import memory
from buildtc.graph.binding import Dims, Shapes
from buildtc.graph.chains import chain
from buildtc.graph.folding import fold_scales
from buildtc.graph.fusion import fuse
from buildtc.graph.joins import fold_joins
from buildtc.graph.layout import Layout
from buildtc.graph.lowering import lower
from buildtc.graph.precision import narrow
from buildtc.graph.primitives import Graph
from buildtc.graph.prologues import with_prologues
from buildtc.graph.recipe import Derived, Packing, Recipe
from buildtc.graph.scopes import Policy, Scopes
from buildtc.graph.specs import Launch, Operand, launch
from buildtc.graph.structure import Stored, Structure
from buildtc.graph.winograd import use_winograd
from buildtc.kernels.codec import encode
from buildtc.kernels.cpu import Cpu
from buildtc.kernels.gpu.choices import Gpu
from buildtc.kernels.spec import Machine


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


def plan(
    structure: Structure,
    dims: Dims,
    shapes: Shapes,
    machine: Machine,
    policy: Policy | None,
) -> Plan:
    """With a policy, the target allocates buffers and images one by one. With none, it has a single workspace."""
    graph = lower(structure, dims, shapes, machine.copies_to_pad)
    fold_scales(graph)
    if isinstance(machine, Cpu):
        use_winograd(graph, machine)
    fuse(graph)
    fold_joins(graph, machine.mixes_nests)
    if not graph.nodes:  # Every output is empty, but a library, a module and a program each need a kernel.
        graph.kernel_copy(graph.literal(0))
    layout = Layout(graph)
    narrow(graph, layout, machine)
    if isinstance(machine, Cpu):
        chain(graph, layout, machine)
    scopes = Scopes(graph, layout, policy or Policy(), [operation.name for operation in structure.operations])
    launches, kernels = [], {}
    planner = partial(launch, graph, layout, scopes)
    planned = [planner(node, machine) for node in graph.nodes]
    for step in with_prologues(graph, scopes, planned, machine, planner) if isinstance(machine, Gpu) else planned:
        spec = encode(step.spec)
        name = f"{_kind(step)}_{hashlib.sha256(spec).hexdigest()[:24]}"
        kernels[name] = spec
        launches.append((name, step))

    ports = [view.access.tensor for view in (*graph.inputs.values(), *graph.outputs.values())]
    places = {Operand(tensor): (argument, 0) for argument, tensor in enumerate(ports)}
    steps = [step.operands for _, step in launches]
    constants = {operand: operand.value for row in steps for operand in row if isinstance(operand.value, Packing)}
    recipe = _recipe(graph, list(constants.values()))
    places |= {operand: (len(ports), offset) for operand, (offset, _) in zip(constants, recipe.entries, strict=True)}
    inner = {step.node.output: step.operands[0] for _, step in launches if step.operands[0] not in places}
    offsets, workspace = _memory(graph, steps, inner, one_by_one=policy is not None)
    scratch = max(sum(step.spec.scratch) for _, step in launches)  # The calling thread's, at the workspace's start.
    places |= {inner[tensor]: (len(ports) + 1, scratch + offset) for tensor, offset in offsets.items()}
    return Plan(graph, layout, tuple(launches), kernels, recipe, places, scratch + workspace)


def _memory(
    graph: Graph, rows: Sequence[Sequence[Operand]], inner: Mapping[int, Operand], one_by_one: bool
) -> tuple[dict[int, int], int]:
    """The offset of each intermediate tensor, and the bytes in all. Separate allocations count end to end."""
    steps = [[operand.value for operand in row if isinstance(operand.value, int)] for row in rows]
    images = {tensor: operand.texture.size for tensor, operand in inner.items() if operand.texture}
    buffers = {tensor: graph.tensors[tensor].bytes for tensor in inner if tensor not in images}
    if not one_by_one:
        offsets = memory.place(steps, buffers)
        return offsets, max((offset + memory.aligned(buffers[t]) for t, offset in offsets.items()), default=0)
    slots = []
    for dtype in sorted({graph.tensors[tensor].dtype for tensor in inner}):  # A slot holds one type.
        slots += memory.share(steps, {t: (1, size) for t, size in buffers.items() if graph.tensors[t].dtype == dtype})
        shared = memory.share(steps, {t: size for t, size in images.items() if graph.tensors[t].dtype == dtype})
        slots += [(tensors, pixels * TEXEL * ITEM_BYTES[dtype]) for tensors, pixels in shared]
    offsets, total = {}, 0
    for tensors, size in slots:
        offsets |= dict.fromkeys(tensors, total)
        total += memory.aligned(size)
    return offsets, total


def _kind(step: Launch) -> str:
    if step.spec.bands:
        return "chain"
    reduction = max((each.nest for each in step.spec.nests), key=lambda nest: nest.work).reduction
    if reduction is None:
        return "rows" if step.spec.nests[0].nest.row else "map"
    return "contract" if len(reduction.factors) == 2 else "reduce"


def _recipe(graph: Graph, packings: Sequence[Packing]) -> Recipe:
    """Entries lie in the order in which the kernels read them."""
    entries, size = [], 0
    for packing in packings:
        entries.append((size, packing))
        size += memory.aligned(packing.bytes)
    tensors: dict[int, Stored | Derived] = {}
    stack = [packing.access.tensor for packing in packings]
    while stack:
        number = stack.pop()
        tensor = graph.tensors[number]
        if number in tensors:
            continue
        shape = tuple(map(int, tensor.shape))
        if number in graph.derived:
            tensors[number] = Derived(shape, tensor.dtype, graph.derived[number].nests)
            stack += graph.derived[number].inputs
        else:
            tensors[number] = graph.weights.get(number) or Stored(tensor.dtype, shape, graph.known[number].tobytes())
    return Recipe(tuple(sorted(tensors.items())), tuple(entries), size)
