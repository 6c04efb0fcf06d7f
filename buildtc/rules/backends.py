"""For each kind of target, the actions that turn planned kernels into the files that hold its code."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from buildtc import stages
from buildtc.artifacts.blobs import Blob
from buildtc.artifacts.manifest import CUBIN, OPENCL_BINARY, OPENCL_SOURCE, PTX, header_name, library_name
from buildtc.engine.actions import Result, Stage
from buildtc.engine.tasks import Future
from buildtc.errors import BuildtcError
from buildtc.rules.rule import Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Submit = Callable[[Stage, Mapping[str, object], Mapping[str, Blob]], Future]


class Backend:
    """It is made before the model is imported, so that work which needs no plan can start at once."""

    def __init__(self, submit: Submit, target: Target, mod_name: str) -> None:
        self._submit, self._target, self._mod_name = submit, target, mod_name
        self._kind, self._codegen = target.resolved["kind"], target.resolved["codegen"]
        self.description: dict[str, Any] = {"name": target.name, "kind": self._kind, **self._codegen}
        self.description |= {"precision": target.precision} if target.precision else {}

    async def code(self, plan: Result) -> dict[str, Blob]:
        raise NotImplementedError

    async def _kernels(self, plan: Result) -> dict[str, Blob]:
        target = {"kind": self._kind, **self._codegen}
        futures = {kernel["name"]: self._submit(stages.KERNEL, kernel | target, {}) for kernel in plan.value}
        return {name: (await future).outputs["object"] for name, future in futures.items()}

    async def _link(self, params: Mapping[str, object], inputs: Mapping[str, Blob]) -> Mapping[str, Blob]:
        result: Result = await self._submit(stages.LINK, {"kind": self._kind, **params}, inputs)
        return result.outputs


class _Cpu(Backend):
    def __init__(self, submit: Submit, target: Target, mod_name: str) -> None:
        super().__init__(submit, target, mod_name)
        self._runtime = submit(stages.RUNTIME, {"triple": self._codegen["triple"]}, {})

    async def code(self, plan: Result) -> dict[str, Blob]:
        inputs, runtime = await self._kernels(plan), (await self._runtime).outputs
        inputs |= {"runtime": runtime["object"], "libc": runtime["libc"], "program": plan.outputs["program"]}
        linked = await self._link(self._codegen | {"mod_name": self._mod_name}, inputs)
        return {library_name(self._mod_name): linked["code"], header_name(self._mod_name): linked["header"]}


class _Cuda(Backend):
    async def code(self, plan: Result) -> dict[str, Blob]:
        self.description["cubin"] = self._target.resolved["cubin"]
        files = {PTX: (await self._link({}, await self._kernels(plan)))["code"]}
        if self._target.resolved["cubin"]:
            files[CUBIN] = (await self._submit(stages.CUBIN, self._codegen, {"ptx": files[PTX]})).outputs["cubin"]
        return files


class _OpenCl(Backend):
    async def code(self, plan: Result) -> dict[str, Blob]:
        resolved = self._target.resolved
        self.description |= {"options": resolved["options"], "device": None}
        files = {OPENCL_SOURCE: (await self._link({}, await self._kernels(plan)))["code"]}
        if resolved["device"] is not None:
            from buildtc.stages.clbin import find_device

            try:
                self.description["device"] = find_device(resolved["device"])
            except BuildtcError as error:
                raise self._target.rule.error(error) from None
            params = {name: self.description[name] for name in ("device", "options")}
            inputs = {"source": files[OPENCL_SOURCE], "graph": plan.outputs["graph"]}
            files[OPENCL_BINARY] = (await self._submit(stages.CLBIN, params, inputs)).outputs["binary"]
        return files


BACKENDS: dict[str, type[Backend]] = {"cpu": _Cpu, "cuda": _Cuda, "opencl": _OpenCl}
