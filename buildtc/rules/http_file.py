"""The `http_file` rule."""

from __future__ import annotations

from buildtc import stages
from buildtc.engine.actions import Action
from buildtc.engine.engine import Engine
from buildtc.rules.rule import Dependencies, File, Product, Rule, outputs_of_one_rule
from buildtc.workspace.root import Workspace


async def build_http_file(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    # The URL is in the key, so that changing it and forgetting the checksum is an error and not the old file.
    params = {name: rule.attributes[name] for name in ("url", "sha256")}
    title, hint = f"downloading {rule.label}", {"hint": rule.attributes["hint"]}
    about = {"owner": str(rule.label)}
    action = Action(stages.DOWNLOAD, params, place=rule.place, title=title, unkeyed=hint, about=about)
    result = await engine.submit(action)
    (path,) = rule.outputs()
    return outputs_of_one_rule([File(path, result.outputs["file"])])
