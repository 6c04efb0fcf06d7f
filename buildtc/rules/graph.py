"""The rules that some patterns name, and all that those need. It builds none of them."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from buildtc.engine.engine import Engine
from buildtc.errors import BuildtcError, suggestion
from buildtc.rules.declarations import Declarations
from buildtc.rules.packages import Packages
from buildtc.rules.rule import Rule
from buildtc.rules.targets import target_names
from buildtc.workspace.labels import Label
from buildtc.workspace.root import Workspace

Patterns = Sequence[tuple[Label, bool]]
Needs = dict[Label, Rule | None]  # What each label in a rule's attributes names. None is a source file.


class Graph:
    """`needs` has each rule after those that it needs. `loaded` counts the rules in the packages that were read."""

    def __init__(self, wanted: list[Rule], needs: dict[Rule, Needs], loaded: int) -> None:
        self.wanted, self.needs, self.loaded = wanted, needs, loaded

    def closure(self, rules: Sequence[Rule]) -> list[Rule]:
        reached = set(rules)
        for rule in reversed(self.needs):
            if rule in reached:
                reached.update(filter(None, self.needs[rule].values()))
        return [rule for rule in self.needs if rule in reached]


async def load_graph(workspace: Workspace, engine: Engine, patterns: Patterns, only: Sequence[str] = ()) -> Graph:
    """`only` leaves out the models that have no target of those names, and their tests. Where the engine keeps
    going, so are the rules that are in error, and those that need them."""
    with Declarations(workspace, engine.store) as declarations:
        packages = Packages(workspace, engine, declarations)
        named: list[Rule] = []
        for pattern in patterns:
            try:
                named += await packages.expand(*pattern)
            except BuildtcError as error:
                engine.tolerate(error)
        needs: dict[Rule, Needs] = {}
        broken, stack = set(), named[::-1]
        while stack:
            rule = stack.pop()
            if rule not in needs:
                needs[rule] = {}
                try:
                    needs[rule] = {label: await packages.find(label, rule) for label in rule.dependencies()}
                except BuildtcError as error:
                    engine.tolerate(error)
                    broken.add(rule)
                stack += filter(None, needs[rule].values())
    sound: dict[Rule, Needs] = {}
    for rule in _in_order(engine, needs, broken):
        if rule not in broken and all(other is None or other in sound for other in needs[rule].values()):
            sound[rule] = needs[rule]
    graph = Graph([rule for rule in dict.fromkeys(named) if rule in sound], sound, packages.loaded)
    if only:
        graph.wanted = _narrowed(graph, only)
        graph.needs = {rule: sound[rule] for rule in graph.closure(graph.wanted)}
    return graph


def _narrowed(graph: Graph, only: Sequence[str]) -> list[Rule]:
    names = {}
    for rule in graph.wanted:
        model = graph.needs[rule][rule.labels("model")[0]] if rule.kind == "model_test" else rule
        if model and model.kind == "model":
            names[rule] = target_names(model)
    known = list(dict.fromkeys(name for declared in names.values() for name in declared))
    for name in only:
        if name not in known:
            raise BuildtcError(
                f"--target: none of these models has a target {name!r}. {suggestion(name, known, 'targets')}"
            )
    return [rule for rule in graph.wanted if rule not in names or set(only) & set(names[rule])]


def _in_order(engine: Engine, needs: dict[Rule, Needs], broken: set[Rule]) -> list[Rule]:
    while True:
        links = {rule: [] if rule in broken else filter(None, found.values()) for rule, found in needs.items()}
        try:
            return list(TopologicalSorter(links).static_order())
        except CycleError as error:
            cycle: list[Rule] = error.args[1][::-1]
        labels = " -> ".join(str(rule.label) for rule in cycle)
        engine.tolerate(cycle[0].error(f"these rules need each other in a cycle: {labels}. Remove one of the links."))
        broken.update(cycle)
