"""What each rule's last build in this workspace did, and the one before it, for `explain` to compare.

An action's `about` has its `owner`, a label or a BUILD file, and may have its `target`, the `names` that users know
its inputs by, the `settings` of the rules behind it, the `params` to show in place of its own, and further
`inputs` that it knows by digest alone.
"""

from __future__ import annotations

from collections.abc import Mapping

from buildtc.artifacts.blobs import checksum
from buildtc.cache.store import Store
from buildtc.engine.actions import Action, Step
from buildtc.engine.engine import CACHED, FAILED, RUN, Engine
from buildtc.workspace.root import Workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Slots = dict[str, dict[str, Any]]  # A slot is all of an owner's actions of one stage and target.

_KIND = "history"


def recall(workspace: Workspace, store: Store, owner: str) -> dict[str, Any] | None:
    """The slots of the `last` build, and each as it was `before`, when it last had a result."""
    record: dict[str, Any] | None = store.recall(_KIND, _key(workspace, owner))
    return record


def of_build(workspace: Workspace, engine: Engine) -> dict[str, dict[str, Any]]:
    """The new record of each owner whose record this build changes."""
    logs: dict[str, list[tuple[Action, Step]]] = {}
    for action, step in engine.log:
        if step.outcome:
            logs.setdefault(action.about["owner"], []).append((action, step))
    records = {}
    for owner, log in logs.items():
        old = recall(workspace, engine.store, owner) or {"before": {}, "last": {}, "summary": None}
        summary = checksum("".join(f"{step.key}{step.outcome}" for _, step in log).encode())
        if summary != old["summary"] or any(step.outcome != CACHED for _, step in log):
            before = old["before"] | {name: slot for name, slot in old["last"].items() if not slot[FAILED]}
            records[owner] = {
                "before": before,
                "last": _slots(log),
                "summary": summary,
                "verify": engine.verify,
                "started_ns": engine.started_ns,
            }
    return records


def remember(workspace: Workspace, engine: Engine) -> None:
    for owner, record in of_build(workspace, engine).items():
        engine.store.note(_KIND, _key(workspace, owner), record)


def _key(workspace: Workspace, owner: str) -> str:
    return checksum(ascii([workspace.root, owner]).encode())


def _slots(log: list[tuple[Action, Step]]) -> Slots:
    groups: dict[str, dict[Step, Action]] = {}
    for action, step in log:
        groups.setdefault(f"{action.stage.name} {action.about.get('target', '')}", {})[step] = action
    return {name: _slot(group) for name, group in groups.items()}


def _slot(group: Mapping[Step, Action]) -> dict[str, Any]:
    action = list(group.values())[-1]
    about, described = action.about, action.description()
    outputs = [step.result.outputs.items() for step in group if step.result]
    return {
        **{outcome: sum(step.outcome == outcome for step in group) for outcome in (RUN, CACHED, FAILED)},
        "stage": action.stage.name,
        "target": about.get("target"),
        "runs": [[run.lane, run.start_ns, run.end_ns] for step in group for run in step.runs],
        "keys": [step.key for step in group],
        "compiler": described["compiler"],
        "params": _masked(about.get("params", action.params)),
        "inputs": described["inputs"] | about.get("inputs", {}),
        "outputs": [[name, blob.digest] for items in outputs for name, blob in items],
        "names": about.get("names", {}),
        "settings": about.get("settings", {}),
    }


def _masked(value: object) -> object:
    """Bytes are not for showing. The values of environment variables, which may be secrets, are bytes."""
    if isinstance(value, dict):
        return {name: _masked(inner) for name, inner in value.items()}
    return checksum(value).encode() if isinstance(value, bytes) else value
