"""The fused graph, a row for each kernel. A tensor is a line, in its scope's colour, down to its last reader."""

from __future__ import annotations

from collections import defaultdict

from buildtc.cli.page.markup import Markup, legend, panel, scope_class, tag
from buildtc.cli.survey import Record, operators
from buildtc.cli.text import counted, duration, tensor_type

_LANE, _DOT = 14, 17  # Pixels between lines, and from the top of a row to its dot.
_MOST_LANES = 12  # Beyond these the lines move closer.


def fused_graph(target: Record, timing: Record) -> Markup:
    tensors, kernels = target["tensors"], target["kernels"]
    drawn = [tensor for tensor in tensors if tensor["place"] != "weights"]
    sources, weights = defaultdict(list), defaultdict(list)
    for row, tensor in enumerate(drawn):
        for step in tensor["read_by"]:
            sources[step].append(row)
    for tensor in (tensor for tensor in tensors if tensor["place"] == "weights"):
        for step in tensor["read_by"]:
            weights[step].append(tensor)
    lanes = _lanes(drawn, sources)
    count = max((len(above) + 1 for above, _ in lanes), default=1)
    gap = _LANE * min(1, _MOST_LANES / count)
    rows = []
    for row, tensor in enumerate(drawn):
        step, kind = tensor["written_by"], tensor_type(tensor["dtype"], tensor["shape"])
        if step is None:
            words = [_heading(tensor["name"], f"{kind} {tensor['place']}", "")]
        else:
            time = duration(timing["kernels"][step]["ms"] / 1e3) if "kernels" in timing else ""
            words = _kernel(kernels[step], kind + " output" * (tensor["place"] == "output"), time, weights[step])
        lines = tag("svg", _lines(drawn, row, sources[step], *lanes[row], gap), width=gap * count + _LANE / 2)
        body = tag(f"div.node.{scope_class(tensor['scope'])}", words, title=tensor["scope"])
        rows.append(tag("div.row", lines, body, data_step=step, style=f"padding-left:{gap * count + _LANE / 2:.0f}px"))
    nodes = len({name for kernel in kernels for name in kernel["onnx_nodes"]})
    summary = f"{counted(nodes, 'ONNX node')} in {counted(len(kernels), 'step')}, coloured by the scope of each result."
    key = legend((scope_class(scope), scope) for scope in target["scopes"])
    return panel("graph", "Fused graph", summary, key, tag("div.rows", rows))


def _heading(title: str, kind: str, time: str) -> Markup:
    return tag("div.heading", tag("b", title), tag("span.type", kind), tag("span.time", time))


def _kernel(kernel: Record, kind: str, time: str, weights: list[Record]) -> list[Markup]:
    scopes = dict.fromkeys(tensor["scope"] for tensor in weights)
    marks = [tag(f"i.{scope_class(scope)}", title=f"weights in {scope}") for scope in scopes]
    return [
        _heading(f"{kernel['step']}  {operators(kernel)}", kind, time),
        tag("div.names", [[tag("span", name), " "] for name in kernel["onnx_nodes"]]),
        tag("div.code", tag("code", kernel["name"]), [" ", tag("span", "weights ", marks)] if marks else []),
    ]


def _lanes(drawn: list[Record], sources: dict[int, list[int]]) -> list[tuple[list[int | None], list[int | None]]]:
    """For each row, which row's tensor is in each lane, above it and below it."""
    lanes: list[int | None] = []
    result = []
    for row, tensor in enumerate(drawn):
        step, above = tensor["written_by"], lanes
        ended = {other for other in sources[step] if drawn[other]["read_by"][-1] == step}
        lanes = [None if other is None or other in ended or not drawn[other]["read_by"] else other for other in lanes]
        lanes += [None] * (None not in lanes)
        lanes[lanes.index(None)] = row
        result.append((above, lanes))
    return result


def _lines(
    drawn: list[Record], row: int, sources: list[int], above: list[int | None], below: list[int | None], gap: float
) -> list[Markup]:
    def x(lane: int) -> float:
        return _LANE / 2 + lane * gap

    def colour(other: int) -> str:
        return scope_class(drawn[other]["scope"])

    here, parts = x(below.index(row)), []
    for lane, other in enumerate(below):
        if other is not None and drawn[other]["read_by"]:
            parts.append(tag(f"line.{colour(other)}", x1=x(lane), x2=x(lane), y1=_DOT * (other == row), y2="100%"))
    for other in sources:
        start = x(above.index(other))
        parts.append(tag(f"path.{colour(other)}", d=f"M{start:.1f} 0Q{start:.1f} {_DOT} {here:.1f} {_DOT}"))
    return [*parts, tag(f"circle.{colour(row)}", cx=here, cy=_DOT, r=4.5)]
