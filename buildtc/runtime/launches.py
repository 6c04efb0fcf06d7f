"""graph.json as a GPU loader needs it: what to allocate, and what to launch in which order."""

from __future__ import annotations

import json
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import Expr, from_plain
from buildtc.artifacts.scopes import GLOBAL, TEXEL, image_size


class Storage(NamedTuple):
    """The memory behind one storage id, large enough for every tensor that has that id.

    The arguments are the inputs, the outputs, weights.bin and the workspace, in that order.
    """

    argument: int
    byte_offset: int
    size: int  # In bytes.
    image: tuple[int, int] | None  # Height and width, for a texture.
    dtype: str = "float32"  # Of a texture's elements.

    @property
    def pixel_bytes(self) -> int:
        return TEXEL * ITEM_BYTES[self.dtype]


class Launch(NamedTuple):
    """A one-dimensional grid. The kernel's parameters are its operands, the result first.

    With `context` it takes two more: 32-bit words that hold the error and then the run-time dimensions, and as a
    64-bit integer the error to set, which is its own place in the order, from 1.
    """

    kernel: str
    operands: tuple[int, ...]  # Storage ids.
    groups: Expr
    threads: int
    shared_bytes: int  # Declared in the kernel, so the launch adds none.
    context: bool


def scopes_of(graph: Mapping[str, Any]) -> list[str]:
    """Of each entry."""
    return list(graph["attrs"].get("storage_scope", ("", [GLOBAL] * len(graph["nodes"])))[1])


def read_storage(graph: Mapping[str, Any]) -> list[Storage]:
    storage = [Storage(place["argument"], place["byte_offset"], 0, None) for place in graph["metadata"]["storage"]]
    columns = (graph["attrs"][name][1] for name in ("storage_id", "shape", "dltype"))
    for number, shape, dtype, scope in zip(*columns, scopes_of(graph), strict=True):
        size, image = prod(shape) * ITEM_BYTES[dtype], storage[number].image
        if scope != GLOBAL:
            height, width = image_size(shape, scope)
            image = (max(height, image[0]), max(width, image[1])) if image else (height, width)
            storage[number] = storage[number]._replace(dtype=dtype)
        storage[number] = storage[number]._replace(size=max(size, storage[number].size), image=image)
    return storage


def read_graph(content: memoryview) -> tuple[list[Storage], list[Launch]]:
    graph = json.loads(bytes(content))
    ids = graph["attrs"]["storage_id"][1]
    launches = [
        Launch(
            node["attrs"]["func_name"],
            (ids[number], *(ids[entry[0]] for entry in node["inputs"])),
            **grid | {"groups": from_plain(grid["groups"])},
        )
        for number, (node, grid) in enumerate(zip(graph["nodes"], graph["metadata"]["launches"], strict=True))
        if grid
    ]
    return read_storage(graph), launches
