"""One build: from patterns to every rule that they need, built in parallel and then put in buildtc-out."""

from __future__ import annotations

import os
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from buildtc.engine.engine import Engine
from buildtc.engine.tasks import Future
from buildtc.errors import BuildtcError, suggestion
from buildtc.rules.genrule import build_genrule
from buildtc.rules.http_file import build_http_file
from buildtc.rules.model import build_model
from buildtc.rules.outputs import Published, publish
from buildtc.rules.packages import Packages
from buildtc.rules.rule import File, Product, Rule
from buildtc.rules.targets import RESOLVERS, build_scope_policy, build_target, target_names
from buildtc.workspace.labels import Label
from buildtc.workspace.root import Workspace

_BUILDERS = {
    **dict.fromkeys(RESOLVERS, build_target),
    "scope_policy": build_scope_policy,
    "genrule": build_genrule,
    "http_file": build_http_file,
}

_Needs = dict[Label, Rule | None]  # What each label in a rule's attributes names. None is a source file.


async def build(
    workspace: Workspace, engine: Engine, patterns: Sequence[tuple[Label, bool]], only: Sequence[str] = ()
) -> dict[Label, Published]:
    """Nothing in buildtc-out changes until every action has succeeded. `only` narrows models to those targets."""
    packages = Packages(workspace, engine)
    wanted = _narrowed([rule for pattern in patterns for rule in await packages.expand(*pattern)], only)
    needs: dict[Rule, _Needs] = {}
    stack = wanted[::-1]
    while stack:
        rule = stack.pop()
        if rule not in needs:
            needs[rule] = {label: await packages.find(label, rule) for label in rule.dependencies()}
            stack += filter(None, needs[rule].values())

    futures: dict[Rule, Future] = {}
    for rule in _in_order(needs):
        futures[rule] = engine.spawn(_build_rule(workspace, engine, rule, needs[rule], futures, only))
    products = {rule.label: await future for rule, future in futures.items()}
    published = publish(workspace, engine.store, products)
    return {rule.label: published[rule.label] for rule in wanted if rule.label in published}


def _narrowed(rules: list[Rule], only: Sequence[str]) -> list[Rule]:
    """Leaves out the models that have none of the named targets."""
    names = {rule: target_names(rule) for rule in rules if rule.kind == "model"}
    known = list(dict.fromkeys(name for declared in names.values() for name in declared))
    for name in only:
        if name not in known:
            raise BuildtcError(
                f"--target: none of these models has a target {name!r}. {suggestion(name, known, 'targets')}"
            )
    return [rule for rule in rules if not only or rule not in names or set(only) & set(names[rule])]


def _in_order(needs: dict[Rule, _Needs]) -> list[Rule]:
    try:
        return list(TopologicalSorter({r: filter(None, n.values()) for r, n in needs.items()}).static_order())
    except CycleError as error:
        cycle: list[Rule] = error.args[1][::-1]
        labels = " -> ".join(str(rule.label) for rule in cycle)
        raise cycle[0].error(f"these rules need each other in a cycle: {labels}. Remove one of the links.") from None


async def _build_rule(
    workspace: Workspace, engine: Engine, rule: Rule, needs: _Needs, futures: dict[Rule, Future], only: Sequence[str]
) -> Product:
    dependencies: dict[Label, Product] = {}
    for label, producer in needs.items():
        if producer is None:
            path = workspace.path(label.path)
            dependencies[label] = [File(label.path, engine.source(path), bool(os.stat(path).st_mode & 0o100))]
        elif label == producer.label:
            dependencies[label] = await futures[producer]
        else:  # One output of a genrule.
            dependencies[label] = [(await futures[producer])[0].siblings[label.path]]
    if rule.kind == "model":
        return await build_model(workspace, engine, rule, dependencies, only)
    return await _BUILDERS[rule.kind](workspace, engine, rule, dependencies)
