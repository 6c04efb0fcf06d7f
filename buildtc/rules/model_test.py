"""The `model_test` rule. Building one builds its model and its data; `run_tests` then checks each target."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from buildtc import stages
from buildtc.artifacts.dtypes import TOLERANCES
from buildtc.artifacts.manifest import MANIFEST
from buildtc.engine.actions import Action
from buildtc.engine.engine import CACHED, Engine
from buildtc.errors import BuildtcError, describe
from buildtc.rules.rule import Artifact, Dependencies, Product, Rule, Test, files_of
from buildtc.toolchains.cpu_targets import resolve_cpu
from buildtc.workspace.labels import Label
from buildtc.workspace.root import Workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


async def build_model_test(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    (label,) = rule.labels("model")
    artifact = dependencies[label]
    if not isinstance(artifact, Artifact):
        raise rule.error(f"{label} is not a model. Name a model rule.")
    return Test(rule, artifact, [file for data in rule.labels("data") for file in files_of(rule, data, dependencies)])


async def run_tests(engine: Engine, products: Mapping[Label, Product]) -> list[dict[str, Any]]:
    """For each test and target: its `label`, `target`, `status`, `message`, `seconds` and whether it was `cached`."""
    tests = [product for product in products.values() if isinstance(product, Test)]
    kinds = {target.resolved["kind"] for test in tests for target in test.artifact.targets.values()}
    devices = _devices() if kinds - {"cpu"} else ""
    started = []
    for test in tests:
        for name, target in test.artifact.targets.items():
            future = engine.submit(_action(test, name, _host() if target.resolved["kind"] == "cpu" else devices))
            started.append((test, name, future, engine.log[-1][1]))
    verdicts = []
    for test, name, future, step in started:
        try:
            verdict = (await future).value
        except BuildtcError as error:
            verdict = {"status": stages.TEST_FAILED, "message": describe(error)}
        seconds = sum(run.end_ns - run.start_ns for run in step.runs) / 1e9
        about = {"label": str(test.rule.label), "target": name}
        verdicts.append(about | verdict | {"seconds": round(seconds, 3), "cached": step.outcome == CACHED})
    return verdicts


def _action(test: Test, target: str, machine: object) -> Action:
    rule, artifact = test.rule, test.artifact
    own = {path: blob for path, blob in artifact.files.items() if path == MANIFEST or path.startswith(f"{target}/")}
    inputs = {f"artifact/{path}": blob for path, blob in own.items()}
    inputs |= {f"model/{name}": blob for name, blob in artifact.source.items()}
    data = {f"data/{file.path}": file for file in test.data}
    inputs |= {name: file.blob for name, file in data.items()}
    tolerance = rule.attributes["tolerance"]
    tolerance = TOLERANCES[artifact.targets[target].precision] if tolerance is None else tolerance
    params = {"target": target, "tolerance": tolerance, "machine": machine}
    names = dict.fromkeys(inputs, str(rule.labels("model")[0])) | {name: file.path for name, file in data.items()}
    about = {"owner": str(rule.label), "target": target, "names": names}
    return Action(stages.TEST, params, inputs, place=rule.place, title=f"testing {rule.label} on {target}", about=about)


def _host() -> object:
    """Its features. Only this precision brings in all of them."""
    try:
        return resolve_cpu({"cpu": "host", "triple": None, "precision": "bfloat16"})["codegen"]
    except BuildtcError:
        return os.uname().machine


def _devices() -> bytes:
    """The GPUs and their drivers, so that a pass is not believed once they have changed. Drivers start threads,
    which a fork would lose, so another process asks."""
    import subprocess

    command = [sys.executable, "-P", "-m", "buildtc", "devices"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
