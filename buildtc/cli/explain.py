"""`buildtc explain`: why each action of a rule's last build ran, and those of the rules that it needs."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from buildtc.cli.session import graph_of
from buildtc.cli.stores import OpenStore
from buildtc.engine.engine import CACHED, FAILED, RUN
from buildtc.errors import BuildtcError
from buildtc.rules import history, tree
from buildtc.rules.reasons import explain
from buildtc.workspace.labels import parse_pattern
from buildtc.workspace.root import Workspace


def explain_command(args: Namespace) -> None:
    workspace = Workspace()
    patterns = [parse_pattern(label, workspace.current_package) for label in args.labels]
    with OpenStore(workspace, scratch=True) as store:
        graph = graph_of(workspace, store, patterns, args.target)
        files = [tree.build_file(workspace, rule.label.package) or "" for rule in graph.needs]
        owners = dict.fromkeys([*files, *(str(rule.label) for rule in graph.needs)])
        records = {owner: record for owner in owners if (record := history.recall(workspace, store, owner))}
    if not any(str(rule.label) in records for rule in graph.closure(graph.wanted)):
        labels = " ".join(args.labels)
        raise BuildtcError(f"the cache has no record of a build of {labels} here. Run `buildtc build {labels}` first.")
    explained = {
        owner: [entry for entry in explain(owner, record) if not args.target or entry["target"] in (None, *args.target)]
        for owner, record in records.items()
    }
    if args.json:
        print(json.dumps(explained))
        return
    for owner, entries in explained.items():
        ran, cached = [e for e in entries if e["reasons"]], sum(entry[CACHED] for entry in entries)
        if ran:
            print(f"{owner}: {sum(e[RUN] + e[FAILED] for e in ran)} ran, {cached} cached")
            print(*(f"  {entry_line(entry, 'ran')}" for entry in ran), sep="\n")
        elif owner not in files:
            print(f"{owner}: nothing ran, {cached} cached")


def entry_line(entry: Mapping[str, Any], verb: str) -> str:
    count, total = entry[RUN] + entry[FAILED], entry[RUN] + entry[FAILED] + entry[CACHED]
    what = entry["stage"] + (f" for {entry['target']}" if entry["target"] else "")
    share = f" ({count} of {total})" * (total > 1)
    return f"{what} {verb}{share}{' and failed' * bool(entry[FAILED])}: {'; '.join(entry['reasons'])}"
