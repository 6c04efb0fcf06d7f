"""The rules that describe hardware and memory: `cpu_target`, `ptx_target`, `opencl_target` and `scope_policy`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from buildtc.artifacts.dtypes import PRECISIONS
from buildtc.engine.engine import Engine
from buildtc.errors import BuildtcError
from buildtc.rules.rule import Dependencies, Policy, Product, Rule, Target
from buildtc.toolchains.cpu_targets import resolve_cpu
from buildtc.toolchains.gpu_targets import resolve_opencl, resolve_ptx
from buildtc.workspace.root import Workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RESOLVERS: dict[str, Callable[[Mapping[str, Any]], dict[str, Any]]] = {
    "cpu_target": resolve_cpu,
    "ptx_target": resolve_ptx,
    "opencl_target": resolve_opencl,
}
HOST = "host"


async def build_target(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    return _target(rule.label.name, rule, rule.kind, rule.attributes, policy_of(rule, dependencies))


async def build_scope_policy(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    return Policy(rule)


def target_names(model: Rule) -> list[str]:
    return [label.name for label in model.labels("targets")] or [HOST]


def targets_of(model: Rule, dependencies: Dependencies) -> list[Target]:
    """A target with no precision of its own takes the model's."""
    targets: dict[str, Target] = {}
    for label in model.labels("targets"):
        target = dependencies[label]
        if not isinstance(target, Target):
            raise model.error(f"{label} is not a target. List cpu_target, ptx_target and opencl_target rules.")
        if target.name in targets:
            raise model.error(f"two of its targets are named {target.name!r}. Rename or remove one.")
        if model.attributes["precision"] and not target.rule.attributes["precision"]:
            attributes = {**target.rule.attributes, "precision": model.attributes["precision"]}
            target = _target(target.name, target.rule, target.rule.kind, attributes, target.policy)
        targets[target.name] = target
    host = {"cpu": HOST, "triple": None, "precision": model.attributes["precision"]}
    return list(targets.values()) or [_target(HOST, model, "cpu_target", host, None)]


def policy_of(rule: Rule, dependencies: Dependencies) -> Policy | None:
    for label in rule.labels("scopes"):
        policy = dependencies[label]
        if not isinstance(policy, Policy):
            raise rule.error(f"{label} is not a scope_policy. Name one in scopes.")
        return policy
    return None


def _target(name: str, rule: Rule, kind: str, attributes: Mapping[str, Any], policy: Policy | None) -> Target:
    precision = attributes["precision"] if attributes["precision"] in PRECISIONS else None
    try:
        return Target(name, RESOLVERS[kind]({**attributes, "precision": precision}), rule, policy, precision)
    except BuildtcError as error:
        raise rule.error(error) from None
