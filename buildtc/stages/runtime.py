"""The object file that every CPU library shares. It runs on any CPU of the architecture."""

from __future__ import annotations

from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains import cpu_runtime
from buildtc.toolchains.llvm import compile_object


def run(params: Params, inputs: Inputs) -> Outcome:
    return None, {"object": compile_object(cpu_runtime.source(), params["triple"])}
