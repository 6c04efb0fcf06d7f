"""The rules that describe hardware and memory: `cpu_target`, `ptx_target`, `opencl_target` and `scope_policy`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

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
    return Target(rule.label.name, _resolve(rule, rule.kind, rule.attributes), rule, policy_of(rule, dependencies))


async def build_scope_policy(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    return Policy(rule)


def target_names(model: Rule) -> list[str]:
    return [label.name for label in model.labels("targets")] or [HOST]


def targets_of(model: Rule, dependencies: Dependencies) -> list[Target]:
    targets: dict[str, Target] = {}
    for label in model.labels("targets"):
        target = dependencies[label]
        if not isinstance(target, Target):
            raise model.error(f"{label} is not a target. List cpu_target, ptx_target and opencl_target rules.")
        if target.name in targets:
            raise model.error(f"two of its targets are named {target.name!r}. Rename or remove one.")
        targets[target.name] = target
    return list(targets.values()) or [Target(HOST, _resolve(model, "cpu_target", {"cpu": HOST, "triple": None}), model)]


def policy_of(rule: Rule, dependencies: Dependencies) -> Policy | None:
    for label in rule.labels("scopes"):
        policy = dependencies[label]
        if not isinstance(policy, Policy):
            raise rule.error(f"{label} is not a scope_policy. Name one in scopes.")
        return policy
    return None


def _resolve(rule: Rule, kind: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return RESOLVERS[kind](attributes)
    except BuildtcError as error:
        raise rule.error(error) from None
