"""What every CPU library of an architecture is linked with: the shared code, and a stand-in for the C library."""

from __future__ import annotations

from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains import cpu_runtime
from buildtc.toolchains.linker import link_library
from buildtc.toolchains.llvm import compile_object


def run(params: Params, inputs: Inputs) -> Outcome:
    triple = params["triple"]
    libc = link_library([compile_object(cpu_runtime.libc_source(), triple)], cpu_runtime.LIBC)
    return None, {"object": compile_object(cpu_runtime.source(triple.partition("-")[0]), triple), "libc": libc}
