"""Lists at once every operator of a graph that buildtc lacks, in its functions and subgraphs too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from buildtc.errors import BuildtcError
from buildtc.graph import onnx_functions
from buildtc.graph.operators import OPERATORS
from buildtc.graph.ordering import needed_in_order
from buildtc.graph.structure import Body, Function, Operation

OPSETS = range(7, 30)
_NAMES_SHOWN = 5


def check_support(body: Body, opset: int, functions: Mapping[str, Function]) -> None:
    """A branch of an If may hold anything until it is taken."""
    unsupported, certain = defaultdict(list), False
    stack, seen = [(body, opset, False)], set()
    while stack:
        body, opset, in_branch = stack.pop()
        for node in needed_in_order(body, body.outputs):
            stack += [(inner, opset, in_branch or node.op_type == "If") for inner in node.subgraphs]
            if function := functions.get(node.op_type):
                stack += [(function.body, function.opset, in_branch)] * ((node.op_type, in_branch) not in seen)
                seen.add((node.op_type, in_branch))
            elif node.op_type in OPERATORS or onnx_functions.has_body(node.op_type, min(max(opset, 1), OPSETS[-1])):
                _check_opset(node, opset)
            else:
                unsupported[node.op_type].append(repr(node.name))
                certain |= not in_branch
    if certain:
        lines = ["unsupported operators:"]
        for op_type, names in sorted(unsupported.items()):
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"    {op_type}: node{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}")
        raise BuildtcError("\n".join([*lines, "Export the model without them. docs/operators.md lists the rest."]))


def _check_opset(node: Operation, opset: int) -> None:
    lasted = 0 < opset < OPSETS[0] and onnx_functions.is_unchanged(node.op_type, opset, OPSETS[0])
    if opset not in OPSETS and not lasted:
        raise BuildtcError(
            f"node {node.name!r}: {node.op_type} of opset {opset} is not supported. Convert the model to an opset from "
            f"{OPSETS[0]} to {OPSETS[-1]}, with onnx.version_converter."
        )
