"""The `model` rule: which actions build an artifact.

ONNX -import-> structure -plan-> specs -kernel (one each)-> objects -link-> library --+
          |                 `--> recipe --.                                           +-bundle-> artifact
          `--> weight values -------------+-pack-> weights.bin -----------------------+
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial

from buildtc import stages
from buildtc.artifacts.blobs import Blob
from buildtc.artifacts.details import DETAILS
from buildtc.artifacts.manifest import GRAPH, METADATA, WEIGHTS
from buildtc.engine.actions import Action, Stage
from buildtc.engine.engine import Engine
from buildtc.engine.tasks import Future
from buildtc.errors import BuildtcError
from buildtc.rules import tree
from buildtc.rules.backends import BACKENDS
from buildtc.rules.rule import Artifact, Dependencies, File, Policy, Product, Rule, Target, files_of
from buildtc.rules.targets import policy_of, targets_of
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import FILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


async def build_model(
    workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies, only: Sequence[str] = ()
) -> Product:
    """With `only`, just the targets of those names are built. The rule must have one of them."""
    declared = targets_of(rule, dependencies)
    targets = [target for target in declared if not only or target.name in only]
    model = _Model(workspace, engine, rule, _source(rule, dependencies), policy_of(rule, dependencies))
    return await model.build(targets, [target.name for target in declared if target not in targets])


def _source(rule: Rule, dependencies: Dependencies) -> File:
    (label,) = rule.labels("src")
    files = files_of(rule, label, dependencies)
    models = files if len(files) == 1 else [file for file in files if file.path.endswith(".onnx")]
    if len(models) != 1:
        raise rule.error(f"{label} has {len(files)} outputs, and not exactly one .onnx file. Name the output in src.")
    return models[0]


def _identifier(name: str) -> str:
    text = "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
    return f"_{text}" if text[0].isdigit() else text


class _Model:
    def __init__(self, workspace: Workspace, engine: Engine, rule: Rule, source: File, policy: Policy | None) -> None:
        self._workspace, self._engine, self._rule, self._source, self._policy = workspace, engine, rule, source, policy
        self._mod_name = rule.attributes["mod_name"] or _identifier(rule.label.name)
        self._place = f"{rule.place}: {source.path}"
        self._onnx = {"onnx": source.blob}  # And the external data, once that is known.
        self._names = {"onnx": source.path}

    async def build(self, targets: list[Target], omitted: list[str]) -> Artifact:
        imported = self._engine.spawn(self._import())
        compiling = [self._engine.spawn(self._compile(target, imported)) for target in targets]
        files: dict[str, Blob] = {}
        described = []
        for target, future in zip(targets, compiling, strict=True):
            description, own_files = await future
            described.append(description)
            files |= {f"{target.name}/{name}": blob for name, blob in own_files.items()}
        metadata = {path: files.pop(path) for path in (f"{target.name}/{METADATA}" for target in targets)}
        params = {"mod_name": self._mod_name, "targets": described, "omitted": omitted, "files": files}
        bundle = await self._submit(None, stages.BUNDLE, params, metadata)
        return Artifact(files | bundle.outputs, {target.name: target for target in targets}, omitted, self._onnx)

    def _submit(
        self, target: Target | None, stage: Stage, params: Mapping[str, Any], inputs: Mapping[str, Blob]
    ) -> Future:
        title = f"{stage.name} for {self._rule.label}"
        about = {"owner": str(self._rule.label), **self._about(target, stage, params)}
        return self._engine.submit(Action(stage, params, inputs, place=self._place, title=title, about=about))

    def _about(self, target: Target | None, stage: Stage, params: Mapping[str, Any]) -> dict[str, object]:
        """What `explain` needs to put an action in the user's terms."""
        if stage is stages.IMPORT:
            return {"names": self._names}
        if target is None:
            shown = {name: params[name] for name in ("mod_name", "omitted")}
            files = {path: blob.digest for path, blob in params["files"].items()}
            return {"params": shown | {"targets": {t["name"]: t for t in params["targets"]}}, "inputs": files}
        policy = (target.policy or self._policy) if target.resolved["kind"] == "opencl" else None
        rules = [self._rule, target.rule, *([policy.rule] if policy else [])]
        about = {"target": target.name, "settings": {str(rule.label): rule.attributes for rule in rules}}
        return about | ({"params": target.resolved["codegen"]} if stage is stages.KERNEL else {})

    async def _import(self) -> dict[str, Blob]:
        """The outputs of the import stage, and its inputs, with the external data files that it discovered."""
        result = await self._submit(None, stages.IMPORT, {}, self._onnx)
        external = {f"external/{location}": self._external(location) for location in result.value}
        if external:
            self._onnx = self._onnx | external
            result = await self._submit(None, stages.IMPORT, {}, self._onnx)
        return self._onnx | dict(result.outputs)

    def _external(self, location: str) -> Blob:
        def refuse(cause: str) -> BuildtcError:
            return BuildtcError(f"{self._place}: external data {location!r} {cause}")

        outside = "is outside the model's folder. Save the model again with its data beside it."
        if os.path.isabs(location) or ".." in location.split("/") or "\0" in location:
            raise refuse(outside)
        path = os.path.normpath(os.path.join(os.path.dirname(self._source.path), location))
        self._names[f"external/{location}"] = path
        if self._source.siblings is not None:
            if path not in self._source.siblings:
                raise refuse("is missing. Make it an output of the genrule that writes the model.")
            return self._source.siblings[path].blob
        tree.version(self._workspace, path)
        # Where the model is itself a link, as in a download cache, its data may be beside either end.
        model = self._workspace.path(self._source.path)
        folders = (os.path.realpath(os.path.dirname(model)), os.path.dirname(os.path.realpath(model)))
        real = os.path.realpath(self._workspace.path(path))
        if not any(os.path.commonpath([folder, real]) == folder for folder in folders):
            raise refuse(outside)
        if tree.kind(self._workspace, path) != FILE:
            raise refuse(f"is missing. Put it at {path}.")
        return self._engine.source(self._workspace.path(path))

    async def _compile(self, target: Target, imported: Future) -> tuple[object, dict[str, Blob]]:
        """The target's entry in the manifest, and its files."""
        submit = partial(self._submit, target)
        if target.resolved.get("device") is not None:
            self._workspace.seen.complete = False  # Only its driver can say whether the device is the same.
        backend = BACKENDS[target.resolved["kind"]](submit, target, self._mod_name)
        weights = dict(await imported)
        params = {name: self._rule.attributes[name] for name in ("dims", "shapes")}
        params |= {name: target.resolved[name] for name in ("kind", "machine")}
        params["scopes"] = self._scopes(target)
        plan = await submit(stages.PLAN, params, {"structure": weights.pop("structure")})
        pack = submit(stages.PACK, {}, weights | {"recipe": plan.outputs["recipe"]})
        files = await backend.code(plan)
        files |= {GRAPH: plan.outputs["graph"], METADATA: plan.outputs["metadata"], DETAILS: plan.outputs["details"]}
        return backend.description, files | {WEIGHTS: (await pack).outputs["weights"]}

    def _scopes(self, target: Target) -> dict[str, object] | None:
        """A target's own policy overrides the model's, and only OpenCL targets have one."""
        policy = target.policy or self._policy
        if policy is None or target.resolved["kind"] != "opencl":
            return None
        chosen = {name: policy.rule.attributes[name] for name in ("activations", "weights", "overrides")}
        return chosen | {"max_image_size": target.resolved["max_image_size"], "label": str(policy.rule.label)}
