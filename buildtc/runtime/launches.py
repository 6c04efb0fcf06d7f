"""graph.json as a GPU loader needs it: what to allocate, and what to launch in which order."""

from __future__ import annotations

import json
from math import prod
from typing import NamedTuple

from buildtc.artifacts.scopes import GLOBAL, image_size

_ELEMENT_BYTES = 4


class Storage(NamedTuple):
    """The memory behind one storage id, large enough for every tensor that has that id.

    The arguments are the inputs, the outputs, weights.bin and the workspace, in that order.
    """

    argument: int
    byte_offset: int
    size: int  # In bytes.
    image: tuple[int, int] | None  # Height and width, for a texture.


class Launch(NamedTuple):
    """A one-dimensional grid. The kernel's parameters are its operands, the result first."""

    kernel: str
    operands: tuple[int, ...]  # Storage ids.
    groups: int
    threads: int
    shared_bytes: int  # Declared in the kernel, so the launch adds none.


def read_graph(content: memoryview) -> tuple[list[Storage], list[Launch]]:
    graph = json.loads(bytes(content))
    attributes, ours = {name: values for name, (_, values) in graph["attrs"].items()}, graph["metadata"]
    ids = attributes["storage_id"]
    storage = [Storage(place["argument"], place["byte_offset"], 0, None) for place in ours["storage"]]
    scopes = attributes.get("storage_scope", [GLOBAL] * len(ids))
    for number, shape, scope in zip(ids, attributes["shape"], scopes, strict=True):
        size, image = prod(shape) * _ELEMENT_BYTES, storage[number].image
        if scope != GLOBAL:
            height, width = image_size(shape, scope)
            image = (max(height, image[0]), max(width, image[1])) if image else (height, width)
        storage[number] = storage[number]._replace(size=max(size, storage[number].size), image=image)
    launches = [
        Launch(node["attrs"]["func_name"], (ids[number], *(ids[entry[0]] for entry in node["inputs"])), **grid)
        for number, (node, grid) in enumerate(zip(graph["nodes"], ours["launches"], strict=True))
        if grid
    ]
    return storage, launches
