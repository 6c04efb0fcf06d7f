"""The `model` and `cpu_target` rules: which actions build an artifact.

ONNX -import-> structure -plan-> specs -kernel (one each)-> objects -link-> library --+
          |                 `--> recipe --.                                           +-bundle-> artifact
          `--> weight values -------------+-pack-> weights.bin -----------------------+
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from buildtc import stages
from buildtc.artifacts.blobs import Blob
from buildtc.artifacts.manifest import GRAPH, METADATA, WEIGHTS, library_name
from buildtc.engine.actions import Action, Stage
from buildtc.engine.engine import Engine
from buildtc.engine.tasks import Future
from buildtc.errors import BuildtcError
from buildtc.rules.rule import Artifact, Dependencies, File, Product, Rule, Target, files_of
from buildtc.toolchains.targets import resolve_cpu
from buildtc.workspace.root import Workspace


async def build_cpu_target(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    return _cpu_target(rule, rule.label.name, rule.attributes["cpu"], rule.attributes["triple"])


async def build_model(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    return await _Model(workspace, engine, rule, _source(rule, dependencies)).build(_targets(rule, dependencies))


def _cpu_target(rule: Rule, name: str, cpu: str, triple: str | None) -> Target:
    try:
        return Target(name, resolve_cpu(cpu, triple))
    except BuildtcError as error:
        raise rule.error(error) from None


def _targets(rule: Rule, dependencies: Dependencies) -> list[Target]:
    targets: dict[str, Target] = {}
    for label in rule.labels("targets"):
        target = dependencies[label]
        if not isinstance(target, Target):
            raise rule.error(f"{label} is not a target. List cpu_target rules in targets.")
        if target.name in targets:
            raise rule.error(f"two of its targets are named {target.name!r}. Rename or remove one.")
        targets[target.name] = target
    return list(targets.values()) or [_cpu_target(rule, "host", "host", None)]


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
    def __init__(self, workspace: Workspace, engine: Engine, rule: Rule, source: File) -> None:
        self._workspace, self._engine, self._rule, self._source = workspace, engine, rule, source
        self._mod_name = rule.attributes["mod_name"] or _identifier(rule.label.name)
        self._place = f"{rule.place}: {source.path}"

    async def build(self, targets: list[Target]) -> Artifact:
        imported = self._engine.spawn(self._import())
        compiling = [self._engine.spawn(self._compile(target, imported)) for target in targets]
        files: dict[str, Blob] = {}
        for target, future in zip(targets, compiling, strict=True):
            files |= {f"{target.name}/{name}": blob for name, blob in (await future).items()}
        metadata = {path: files.pop(path) for path in (f"{target.name}/{METADATA}" for target in targets)}
        described = [
            {
                "name": t.name,
                "kind": "cpu",
                "triple": t.resolved["triple"],
                "features": t.resolved["features"],
            }
            for t in targets
        ]
        params = {"mod_name": self._mod_name, "targets": described, "files": files}
        return Artifact(files | (await self._submit(stages.BUNDLE, params, metadata)).outputs)

    def _submit(self, stage: Stage, params: Mapping[str, object], inputs: Mapping[str, Blob]) -> Future:
        title = f"{stage.name} for {self._rule.label}"
        return self._engine.submit(Action(stage, params, inputs, place=self._place, title=title))

    async def _import(self) -> dict[str, Blob]:
        """The outputs of the import stage, and the external data files that it discovered."""
        onnx = {"onnx": self._source.blob}
        result = await self._submit(stages.IMPORT, {}, onnx)
        external = {f"external/{location}": self._external(location) for location in result.value}
        if external:
            result = await self._submit(stages.IMPORT, {}, onnx | external)
        return external | dict(result.outputs)

    def _external(self, location: str) -> Blob:
        def refuse(cause: str) -> BuildtcError:
            return BuildtcError(f"{self._place}: external data {location!r} {cause}")

        outside = "is outside the model's folder. Save the model again with its data beside it."
        if os.path.isabs(location) or ".." in location.split("/") or "\0" in location:
            raise refuse(outside)
        path = os.path.normpath(os.path.join(os.path.dirname(self._source.path), location))
        if self._source.siblings is not None:
            if path not in self._source.siblings:
                raise refuse("is missing. Make it an output of the genrule that writes the model.")
            return self._source.siblings[path].blob
        # Where the model is itself a link, as in a download cache, its data may be beside either end.
        model = self._workspace.path(self._source.path)
        folders = (os.path.realpath(os.path.dirname(model)), os.path.dirname(os.path.realpath(model)))
        real = os.path.realpath(self._workspace.path(path))
        if not any(os.path.commonpath([folder, real]) == folder for folder in folders):
            raise refuse(outside)
        if not os.path.isfile(real):
            raise refuse(f"is missing. Put it at {path}.")
        return self._engine.source(real)

    async def _compile(self, target: Target, imported: Future) -> dict[str, Blob]:
        triple = {"triple": target.resolved["triple"]}
        objects = {"runtime": self._submit(stages.RUNTIME, triple, {})}
        weights = dict(await imported)
        params = {name: self._rule.attributes[name] for name in ("dims", "shapes")}
        params["machine"] = target.resolved["machine"]
        plan = await self._submit(stages.PLAN, params, {"structure": weights.pop("structure")})

        pack = self._submit(stages.PACK, {}, weights | {"recipe": plan.outputs["recipe"]})
        for kernel in plan.value:
            params = kernel | triple | {"features": target.resolved["features"]}
            objects[kernel["name"]] = self._submit(stages.KERNEL, params, {})
        inputs = {name: (await future).outputs["object"] for name, future in objects.items()}
        inputs["program"] = plan.outputs["program"]
        link = await self._submit(stages.LINK, triple | {"mod_name": self._mod_name}, inputs)
        return {
            GRAPH: plan.outputs["graph"],
            METADATA: plan.outputs["metadata"],
            WEIGHTS: (await pack).outputs["weights"],
            library_name(self._mod_name): link.outputs["library"],
        }
