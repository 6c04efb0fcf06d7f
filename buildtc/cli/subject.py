"""The artifact that `inspect`, `run` or `bench` is called on. A label is built first, so that it is never stale."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from buildtc.artifacts.blobs import sha256
from buildtc.artifacts.details import read_details
from buildtc.artifacts.manifest import GRAPH, METADATA
from buildtc.cli.outcome import Outcome
from buildtc.cli.session import Session, graph_of
from buildtc.cli.stores import OpenStore, tidy
from buildtc.errors import ArtifactError, UsageError
from buildtc.rules import history
from buildtc.runtime import Model, load
from buildtc.runtime.artifact import Artifact
from buildtc.runtime.metadata import parse_metadata
from buildtc.runtime.signature import Signature
from buildtc.workspace.labels import parse_pattern
from buildtc.workspace.root import SETTINGS_FILE, Workspace, cache_cap, find_root


class Target:
    """One target's checked files, and what they say. Step `n` writes entry `first + n` of the graph."""

    def __init__(self, entry: Mapping[str, Any], files: Mapping[str, memoryview]) -> None:
        self.entry, self.files = entry, files
        self.name: str = entry["name"]
        self.kind: str = entry["kind"]
        self.metadata = parse_metadata(files[METADATA])
        self.graph: dict[str, Any] = json.loads(bytes(files[GRAPH]))
        self.details = read_details(files)
        self.first = len(self.graph["arg_nodes"])

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.metadata, self.files[GRAPH])


class Subject:
    """`builds` has the record of a label's last build, and of each rule that it needs, by label."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self.builds: dict[str, dict[str, Any]] = {}
        self._sources: list[str] = []
        self.name: str = self._build(args.model) if _is_label(args.model) else args.model
        self._artifact = Artifact(self.name)
        self.manifest = self._artifact.manifest()
        self.digest = f"sha256:{sha256(self.manifest.encode())}"
        present = [target["name"] for target in self.manifest.targets]
        for name in args.target:
            self._artifact.check_target(self.manifest, name)
        self.target_names = [name for name in present if name in (args.target or present)]

    def target(self, name: str) -> Target:
        entry = next(target for target in self.manifest.targets if target["name"] == name)
        return Target(entry, self._artifact.files(self.manifest, name))

    def load(self, name: str | None) -> Model:
        model = load(self.name, target=name, threads=self._args.threads, device=self._args.device)
        if self._artifact.superseded:
            raise ArtifactError(f"{self.name} was rebuilt meanwhile. Run the command again.")
        return model

    def check_destination(self, path: str) -> None:
        """Refuses a file to write that is what the artifact was built from, or is the artifact."""
        real, own = os.path.realpath(path), self._artifact.place
        if real in map(os.path.realpath, self._sources):
            raise UsageError(f"{path} is a source of {self.name}, and would be overwritten. Give another path.")
        if own and os.path.commonpath([real, own]) == own:
            raise UsageError(f"{path} is part of the artifact {self.name}. Give another path.")

    def _build(self, text: str) -> str:
        outcome, workspace = Outcome(), Workspace()
        patterns = [parse_pattern(text, workspace.current_package)]
        cache_cap(workspace.max_size)
        with OpenStore(workspace) as store:
            graph = graph_of(workspace, store, patterns, ())
            models = [rule for rule in graph.wanted if rule.kind == "model"]
            if len(models) != 1:
                found = f"{len(models)} models, such as {models[0].label}" if models else "no model"
                raise UsageError(f"{text} names {found}. Give the label of one model rule.")
            label = models[0].label
            options = vars(self._args) | {"labels": [text], "target": self._narrowing(str(label))}
            session = Session(Namespace(**options), workspace, store, outcome)
            session.run([(label, False)])
            # A look at what was built must not replace the record of how it was built.
            ran = any(count["run"] for count in outcome.actions.values())
            if outcome.errors or ran or not history.recall(workspace, store, str(label)):
                session.record()
                if outcome.errors:
                    raise outcome.errors[0]
                outcome.report(workspace, as_json=False)
                tidy(workspace, store, outcome.started_ns)
            elif omitted := outcome.outputs[str(label)].get("omitted"):
                print(f"note: {label} lacks the targets {', '.join(omitted)}.", file=sys.stderr)
            seen = filter(os.path.isfile, [*workspace.seen.sources, *outcome.sources])
            self._sources = [workspace.path(SETTINGS_FILE), *seen]
            owners = (str(rule.label) for rule in graph.closure(models))
            self.builds = {owner: record for owner in owners if (record := history.recall(workspace, store, owner))}
        return str(label)

    def _narrowing(self, label: str) -> list[str]:
        """An artifact that has all its targets keeps them, whichever one is looked at."""
        with suppress(ArtifactError):
            if not Artifact(label).manifest().omitted:
                return []
        return list(self._args.target)


def _is_label(text: str) -> bool:
    if text.startswith("sha256:") or (os.path.lexists(text) and not text.startswith(("//", ":"))):
        return False
    return text.startswith(("//", ":")) or (bool(find_root(os.getcwd())) and (":" in text or text.isidentifier()))
