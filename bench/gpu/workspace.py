"""A throwaway workspace whose model is built for GPU targets."""

from collections.abc import Mapping

from bench.subject import Subject
from bench.workspace import Workspace

Attributes = Mapping[str, object]


def workspace_for(subject: Subject, rule: str, targets: Mapping[str, Attributes]) -> Workspace:
    lines = [
        f"{rule}({', '.join(f'{key} = {value!r}' for key, value in {'name': name, **attributes}.items())})"
        for name, attributes in targets.items()
    ]
    lines.append(f'model(name = "model", src = "model.onnx", targets = {[f":{name}" for name in targets]})')
    workspace = Workspace(subject)
    workspace.model.with_name("BUILD").write_text("\n".join(lines) + "\n")
    return workspace
