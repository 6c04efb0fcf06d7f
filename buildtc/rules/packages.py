"""Loads packages on demand, refuses rules that clash, and finds what a label or a pattern names."""

from __future__ import annotations

import os

from buildtc import stages
from buildtc.engine.actions import Action
from buildtc.engine.engine import Engine
from buildtc.engine.tasks import Future
from buildtc.errors import BuildtcError, suggestion
from buildtc.rules import tree
from buildtc.rules.declarations import Declarations
from buildtc.rules.outputs import PRIVATE
from buildtc.rules.rule import Rule
from buildtc.workspace.labels import ALL, OUT, Label
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import FILE, FOLDER


class NotARule(BuildtcError):
    """A label on the command line names a source file."""


class Package:
    def __init__(self, workspace: Workspace, rules: list[Rule]) -> None:
        self.rules = rules
        self.by_name: dict[str, Rule] = {}  # A genrule's outputs have names too.
        for rule in rules:
            for name in dict.fromkeys([rule.label.name, *rule.attributes.get("outs", [])]):
                if (other := self.by_name.setdefault(name, rule)) is not rule:
                    raise rule.error(f"the name {name!r} is already used at {other.line}. Rename one of them.")
        owners: dict[str, Rule] = {}
        for rule in rules:
            for path in rule.outputs():
                if path in owners:
                    raise rule.error(f"the output {path} is already declared at {owners[path].line}. Rename one.")
                owners[path] = rule
        for path, rule in owners.items():
            _check_output(workspace, rule, path, owners)


def _check_output(workspace: Workspace, rule: Rule, path: str, owners: dict[str, Rule]) -> None:
    """No output may lie inside another, or where another package's outputs go."""

    def clash(other: str) -> BuildtcError:
        return rule.error(f"the output {path} clashes with {other}. Rename one of them.")

    if path.partition("/")[0] in PRIVATE:
        raise clash("buildtc's own files")
    if rule.kind != "model" and tree.kind(workspace, path) == FILE:
        raise clash("the source file of that name")
    if packages := tree.packages_under(workspace, path):
        raise clash(f"the package //{packages[0]}")
    folder = path
    while (folder := os.path.dirname(folder)) != rule.label.package:
        if folder in owners:
            raise clash(f"the output {folder} of {owners[folder].label}")
        if tree.build_file(workspace, folder):
            raise clash(f"the package //{folder}")


class Packages:
    def __init__(self, workspace: Workspace, engine: Engine, declarations: Declarations) -> None:
        self._workspace, self._engine, self._declarations = workspace, engine, declarations
        self._out = os.path.realpath(workspace.path(OUT)) + "/"
        self.loaded = 0  # Rules.
        self._loading: dict[str, Future] = {}

    async def find(self, label: Label, asker: Rule | None = None) -> Rule | None:
        """The rule that has this name or this output, or None for a source file."""
        package: Package | None = None if label.path.startswith(f"{OUT}/") else await self._package(label.package)
        if package and label.name in package.by_name:
            return package.by_name[label.name]
        kind, path = tree.kind(self._workspace, label.path), self._workspace.path(label.path)
        if label.path.startswith(f"{OUT}/") or self._is_output(path):
            cause = f"{label} is in {OUT}, so it is no source file. Name the rule that makes it."
        elif kind == FILE:
            return None
        elif kind == FOLDER:
            cause = f'{label} is a folder. Name its files, as glob(["{label.name}/**"]) does, or a rule in it.'
        elif package:
            folder = os.listdir(self._workspace.path(label.package)) if asker else []
            known = [*package.by_name, *sorted(set(folder) - set(tree.BUILD_FILES))]
            cause = f"there is no rule or file {label}. {suggestion(label.name, known, 'names there')}"
        else:
            cause = f"there is no {label}, since //{label.package} has no BUILD file. Check the package's path."
        raise asker.error(cause) if asker else BuildtcError(cause)

    async def expand(self, pattern: Label, recursive: bool) -> list[Rule]:
        if pattern.name != ALL:
            if rule := await self.find(pattern):
                return [rule]
            raise NotARule(f"{pattern} is a source file, so there is nothing to build. Name a rule that uses it.")
        names = tree.packages_under(self._workspace, pattern.package) if recursive else [pattern.package]
        packages, failed = [], False
        for future in [self._package(name) for name in names]:
            try:
                packages.append(await future)
            except (BuildtcError, OSError) as error:
                self._engine.tolerate(error)
                failed = True
        if not any(packages) and not failed:
            where = "or below it" if recursive else "itself"
            raise BuildtcError(f"there is no BUILD file in //{pattern.package} {where}. `buildtc init` writes one.")
        return [rule for package in packages for rule in package.rules]

    def _is_output(self, path: str) -> bool:
        """Through links too. A buildtc-out that leads to the workspace itself is refused when publishing."""
        return os.path.realpath(path).startswith(self._out) and not f"{self._workspace.root}/".startswith(self._out)

    def _package(self, name: str) -> Future:
        if name not in self._loading:
            self._loading[name] = self._engine.spawn(self._load(name))
        return self._loading[name]

    async def _load(self, name: str) -> Package | None:
        path = tree.build_file(self._workspace, name)
        if path is None:
            return None
        declarations = self._declarations.of(name, path)
        params = {"rules": [(kind, attributes) for kind, attributes, _ in declarations]}
        about = {"owner": path, "params": {}}
        action = Action(stages.CHECK, params, place=path, title=f"checking {path}", about=about)
        rules = []
        for (kind, _, place), checked in zip(declarations, (await self._engine.submit(action)).value, strict=True):
            if "problem" in checked:
                raise BuildtcError(f"{place}: {kind}: {checked['problem']}")
            rules.append(Rule(kind, name, checked["attributes"], place))
        self.loaded += len(rules)
        return Package(self._workspace, rules)
