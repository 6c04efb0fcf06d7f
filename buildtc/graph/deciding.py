"""Finds the values of an ONNX model that decide a shape, an axis or a mode. Planning has to know them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

# The positions of such inputs. A reduction's is 1.
_POSITIONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow", "If"], (0,)),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "LogCumSumExp", "OneHot"], (1,)),
    **dict.fromkeys(["Reshape", "Split", "Squeeze", "Tile", "TopK", "Unpack", "Unsqueeze", "Upsample"], (1,)),
    **dict.fromkeys(["Col2Im", "DFT", "Dropout"], (1, 2)),
    **dict.fromkeys(["Pad", "STFT"], (1, 3)),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
_VALUES_READ = {"Shape": 0, "Size": 0, "CastLike": 1}  # Of the other inputs, only the shape or the type matters.

Name = tuple[str, str]  # The function that a value is in, or "" for the graph, and its name there.


def nodes_in(nodes: Any) -> Iterator[Any]:
    """Those of subgraphs too."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from nodes_in(attribute.g.node)


def deciding(model: Any) -> set[Name]:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sources: dict[Name, list[Name]] = defaultdict(list)
    stack: list[Name] = []
    for scope, nodes in [("", model.graph.node), *((f.name, f.node) for f in model.functions)]:
        for node in nodes_in(nodes):
            inputs, outputs = ([(scope, name) for name in names] for names in (node.input, node.output))
            if function := functions and functions.get((node.domain, node.op_type, node.overload)):
                for inner, outer in zip(function.input, inputs, strict=False):
                    sources[function.name, inner].append(outer)
                for outer, inner in zip(outputs, function.output, strict=False):
                    sources[outer].append((function.name, inner))
                continue
            positions = (1,) if node.op_type[:6] == "Reduce" else _POSITIONS.get(node.op_type, ())
            stack += [inputs[position] for position in positions if position < len(inputs)]
            read = inputs[: _VALUES_READ.get(node.op_type)]
            read += [(scope, value.name) for attribute in node.attribute for value in attribute.g.output]
            sources |= dict.fromkeys(outputs, read)
    found: set[Name] = set()
    while stack:
        if (name := stack.pop())[1] and name not in found:
            found.add(name)
            stack += sources[name]
    return found
