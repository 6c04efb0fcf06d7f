"""`buildtc query`: rules and source files, with what they need or what needs them. It builds nothing."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence

from buildtc.cache.store import Store
from buildtc.cli.session import graph_of
from buildtc.cli.stores import OpenStore
from buildtc.errors import UsageError
from buildtc.rules.graph import Graph
from buildtc.rules.packages import NotARule
from buildtc.rules.rule import Rule
from buildtc.workspace.labels import Label, parse_pattern
from buildtc.workspace.root import Workspace

_EVERYTHING = "//..."
_SOURCE = "source_file"
_Links = Mapping[Label, Sequence[Label]]


def query_command(args: Namespace) -> None:
    workspace = Workspace()
    rules: dict[Label, Rule] = {}
    links: dict[Label, list[Label]] = {}
    found: set[Label] = set()
    with OpenStore(workspace) as store:
        for text in args.labels or [_EVERYTHING]:
            function, universe, pattern = _parse(text)
            named, graph = _named(workspace, store, pattern, args.target)
            graphs = [graph]
            if args.rdeps or function == "rdeps":
                graphs.append(graph_of(workspace, store, [parse_pattern(universe, workspace.current_package)], ()))
            for loaded in graphs:
                rules |= {rule.label: rule for rule in loaded.needs}
                links |= _links(loaded, args.target)
            found |= _reach(named, links) if args.deps or function == "deps" else set(named)
            if len(graphs) > 1:
                found |= _reach(named, _reversed(_links(graphs[1], args.target)))
    nodes = {label: rules.get(label) for label in sorted(found)}
    {"text": _print_text, "json": _print_json, "dot": _print_dot}[args.output](nodes, links)


def _parse(text: str) -> tuple[str | None, str, str]:
    """The function if there is one, the pattern that `rdeps` searches, and the pattern asked about."""
    call = re.fullmatch(r"\s*(\w+)\((.*)\)\s*", text)
    if not call or (call[1] not in ("deps", "rdeps") and not call[2].startswith(("//", ":"))):
        return None, _EVERYTHING, text
    *universe, pattern = (part.strip() for part in re.split(r",(?=\s*(?://|:))", call[2]))
    if call[1] not in ("deps", "rdeps") or len(universe) > (call[1] == "rdeps"):
        raise UsageError(f"{text!r} is not a query. Write LABEL, deps(LABEL), rdeps(LABEL) or rdeps(PATTERN, LABEL).")
    return call[1], universe[0] if universe else _EVERYTHING, pattern


def _named(workspace: Workspace, store: Store, text: str, only: Sequence[str]) -> tuple[list[Label], Graph]:
    label, recursive = parse_pattern(text, workspace.current_package)
    try:
        graph = graph_of(workspace, store, [(label, recursive)], only)
    except NotARule:
        return [label], Graph([], {}, 0)
    return [rule.label for rule in graph.wanted], graph


def _links(graph: Graph, only: Sequence[str]) -> dict[Label, list[Label]]:
    links = {}
    for rule, needs in graph.needs.items():
        left_out = [label for label in rule.labels("targets") if only and label.name not in only]
        kept = (producer.label if producer else label for label, producer in needs.items() if label not in left_out)
        links[rule.label] = list(dict.fromkeys(kept))
    return links


def _reversed(links: _Links) -> _Links:
    users: dict[Label, list[Label]] = {}
    for label, needed in links.items():
        for other in needed:
            users.setdefault(other, []).append(label)
    return users


def _reach(start: Iterable[Label], links: _Links) -> set[Label]:
    reached, stack = set(), list(start)
    while stack:
        if (label := stack.pop()) not in reached:
            reached.add(label)
            stack += links.get(label, ())
    return reached


def _print_text(nodes: Mapping[Label, Rule | None], links: _Links) -> None:
    for label in nodes:
        print(label)


def _print_json(nodes: Mapping[Label, Rule | None], links: _Links) -> None:
    records = []
    for label, rule in nodes.items():
        details = {"place": rule.line, "attributes": rule.attributes, "outputs": rule.outputs()} if rule else {}
        deps = [str(other) for other in links.get(label, ())]
        records.append({"label": str(label), "kind": rule.kind if rule else _SOURCE, "deps": deps, **details})
    print(json.dumps(records))


def _print_dot(nodes: Mapping[Label, Rule | None], links: _Links) -> None:
    def quoted(label: Label) -> str:
        return json.dumps(str(label), ensure_ascii=False)  # A label has no backslash, so only quotes are escaped.

    print("digraph buildtc {")
    for label, rule in nodes.items():
        print(f"  {quoted(label)} [shape={'box' if rule else 'note'}, tooltip={rule.kind if rule else _SOURCE}];")
        for other in filter(nodes.__contains__, links.get(label, ())):
            print(f"  {quoted(label)} -> {quoted(other)};")
    print("}")
