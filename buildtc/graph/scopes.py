"""Applies a scope policy: which tensors of an OpenCL target are images, and of what size.

An image holds a tensor in the same order as a buffer would, with its last dimension padded to whole pixels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from math import prod
from typing import NamedTuple

from buildtc.artifacts.dtypes import stored_as
from buildtc.artifacts.expressions import ZERO, Dim, bound
from buildtc.artifacts.scopes import GLOBAL, TEXEL, TEXTURE, TEXTURES, image_size
from buildtc.errors import BuildtcError, suggestion
from buildtc.graph.layout import Layout
from buildtc.graph.primitives import Graph, Node
from buildtc.graph.recipe import Packing
from buildtc.kernels.nest import Nest
from buildtc.kernels.spec import lanes_differ

_NOT_FLOAT = "an image holds only floats of up to 32 bits"


@dataclass(frozen=True)
class Policy:
    label: str = ""
    activations: str = GLOBAL
    weights: str = GLOBAL
    overrides: Mapping[str, str] = field(default_factory=dict)
    max_image_size: int = 0


class Texture(NamedTuple):
    scope: str
    shape: tuple[int, ...]  # [a, b, c, d, 4]

    @property
    def size(self) -> tuple[int, int]:
        return image_size(self.shape, self.scope)


class Scopes:
    """Making one pads the layouts of the activations that become images."""

    def __init__(self, graph: Graph, layout: Layout, policy: Policy, node_names: Sequence[str]) -> None:
        self._policy = policy
        self._patterns = {name: pattern for pattern in policy.overrides for name in self._matches(pattern, node_names)}
        with_kernels = {name for node in graph.nodes for name in node.names}
        for pattern, scope in policy.overrides.items():
            if scope != GLOBAL and not with_kernels.intersection(self._matches(pattern, node_names)):
                raise self._error(pattern, "its nodes need no kernel, so they have no memory of their own.")
        self.activations: dict[int, Texture] = {}
        ports = graph.output_tensors
        for node in graph.nodes:
            if node.output not in ports and (texture := self._activation(graph, layout, node)):
                self.activations[node.output] = texture
                layout.pad(node.output, TEXEL)

    def weights(self, node: Node, packing: Packing) -> Texture | None:
        outer, blocks, depth, block = packing.shape
        shape = (outer * blocks, 1, depth, block // TEXEL, TEXEL)
        problem = "they have one output channel, and a pixel holds four" if block % TEXEL else None
        problem = _NOT_FLOAT if stored_as(packing.dtype) != "float32" else problem
        return self._choose(node, "weights", self._policy.weights, shape, problem, list(TEXTURES)[::-1])

    def is_overridden(self, node: Node) -> bool:
        return self._override(node) is not None

    def _activation(self, graph: Graph, layout: Layout, node: Node) -> Texture | None:
        shape, order = graph.tensors[node.output].shape, layout.order(node.output)
        *outer, last = [1] * 4 + [bound(shape[dim]) for dim in order]
        folded = (prod(outer[:-2]), *outer[-2:], -(-last // TEXEL), TEXEL)
        whole = not node.in_order and all(
            _writes_pixels(nest, order[-1], shape[order[-1]]) for nest in node.nests if order
        )
        problem = None if whole else "it is not written four adjacent elements at a time"
        problem = problem if graph.tensors[node.output].is_single else _NOT_FLOAT
        return self._choose(node, "result", self._policy.activations, folded, problem, list(TEXTURES))

    def _choose(
        self, node: Node, what: str, default: str, shape: tuple[int, ...], problem: str | None, preferred: Sequence[str]
    ) -> Texture | None:
        """The squarest image that fits. If there is none, a default falls back to a buffer and an override fails."""
        pattern, limit = self._override(node), self._policy.max_image_size
        wanted = default if pattern is None else self._policy.overrides[pattern]
        if wanted == GLOBAL:
            return None
        options = [Texture(scope, shape) for scope in preferred if wanted in (TEXTURE, scope)]
        best = min(options, key=lambda texture: max(texture.size))
        if not problem and max(best.size) > limit:
            problem = f"that takes {best.size[0]} x {best.size[1]} pixels, and max_image_size is {limit}"
        if problem and pattern is not None:
            raise self._error(pattern, f"the {what} of node {node.names[0]!r} cannot be an image: {problem}.")
        return None if problem else best

    def _override(self, node: Node) -> str | None:
        """The last pattern that matches each ONNX node. Those that were fused have one result, so must agree."""
        matched = {self._policy.overrides[self._patterns[n]]: n for n in node.names if n in self._patterns}
        if len(matched) > 1:
            first, second, *_ = matched.values()
            cause = f"node {first!r} is fused with {second!r}, to which {self._patterns[second]!r} gives another scope."
            raise self._error(self._patterns[first], cause)
        return next((self._patterns[name] for name in matched.values()), None)

    def _matches(self, pattern: str, names: Sequence[str]) -> list[str]:
        matches = [name for name in names if fnmatchcase(name, pattern.replace("[", "[[]"))]
        if not matches:
            hint = suggestion(pattern, list(names), "nodes")
            raise BuildtcError(f"{self._policy.label}: the override {pattern!r} matches no node. {hint}")
        return matches

    def _error(self, pattern: str, cause: str) -> BuildtcError:
        return BuildtcError(
            f"{self._policy.label}: the override {pattern!r} cannot be met: {cause} Change or remove it."
        )


def _writes_pixels(nest: Nest, dim: int, size: Dim) -> bool:
    """Whether vectors along the dimension start on a pixel, and a partial one ends where the dimension does."""
    position = nest.store.index[dim]
    along = next((axis for axis in nest.axes if position.stride(axis.name) == 1), None)
    start = position.substitute({along.name: ZERO}) if along else position
    extent = along.extent if along else 1
    if not isinstance(size, int) or (along and lanes_differ(nest, along)):
        return False
    return start.is_multiple_of(TEXEL) and (extent % TEXEL == 0 or start.low + extent == size)
