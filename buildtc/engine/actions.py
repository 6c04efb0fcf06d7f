"""An action is a stage applied to parameters and blobs. Its key covers all that can change its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from buildtc.artifacts.blobs import Blob
from buildtc.engine.compiler import source_digest, tool_version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.engine.executor import Finished

# How far an action reaches: nowhere, to a remote cache, or also to another machine that runs it.
LOCAL, SHARED, ANYWHERE = "local", "shared", "anywhere"


class Stage:
    """A pure function, `run(params, inputs)` in the named module, that returns a value and named outputs.

    `sources` are the other modules and packages of buildtc that it imports, and `tools` the distributions.
    An `analysis` stage decides what other actions there are, so even a dry run runs it. `lasts` tells from a value
    whether the result may be cached, and `shares` whether it may go to or come from a remote cache.
    `unkeyed_inputs` are those that another input vouches for.
    """

    def __init__(
        self,
        name: str,
        module: str,
        sources: Sequence[str] = (),
        tools: Sequence[str] = (),
        *,
        analysis: bool = False,
    ) -> None:
        self.name, self.module, self.sources, self.tools = name, module, sources, tools
        self.analysis = analysis
        self.lasts: Callable[[Any], bool] = lambda _: True
        self.shares: Callable[[Any], bool] = lambda _: True
        self.unkeyed_inputs: Sequence[str] = ()
        self.reach = LOCAL
        self._compiler: dict[str, str] | None = None

    def compiler(self) -> dict[str, str]:
        if self._compiler is None:
            self._compiler = {source: source_digest(source) for source in (self.module, *self.sources)}
            self._compiler |= {tool: tool_version(tool) for tool in ("python", *self.tools)}
        return self._compiler


class Action:
    """`place` starts any error message, and `title` is shown as progress. `unkeyed` parameters are those
    that cannot change the result, such as where a tool is installed. The engine passes `about` on to its log."""

    def __init__(
        self,
        stage: Stage,
        params: Mapping[str, Any],
        inputs: Mapping[str, Blob] | None = None,
        *,
        place: str,
        title: str,
        unkeyed: Mapping[str, Any] | None = None,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        self.stage, self.params, self.inputs = stage, params, inputs or {}
        self.place, self.title, self.unkeyed, self.about = place, title, unkeyed or {}, about or {}
        self.reach = stage.reach

    def description(self) -> dict[str, Any]:
        """What the key hashes."""
        inputs = {name: blob.digest for name, blob in self.inputs.items() if name not in self.stage.unkeyed_inputs}
        return {
            "stage": self.stage.name,
            "compiler": self.stage.compiler(),
            "params": self.params,
            "inputs": inputs,
        }


class Result:
    def __init__(self, record: Mapping[str, Any]) -> None:
        self.value: Any = record["value"]
        self.outputs = {name: Blob(*fields) for name, fields in record["outputs"].items()}


class Step:
    """What became of one action in one build. The `outcome` is None until it has one."""

    def __init__(self, key: str, action: Action) -> None:
        self.key, self.action = key, action
        self.outcome: str | None = None
        self.result: Result | None = None
        self.runs: list[Finished] = []
