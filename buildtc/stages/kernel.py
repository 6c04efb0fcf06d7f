"""One kernel spec to one object file."""

from __future__ import annotations

from buildtc.kernels.codec import decode
from buildtc.kernels.cpu.loops import emit
from buildtc.kernels.cpu.tiling import Scheduled, Tiling
from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains.llvm import compile_object
from buildtc.toolchains.llvm_printer import print_kernel


def run(params: Params, inputs: Inputs) -> Outcome:
    source = print_kernel(params["name"], emit(decode(params["spec"], Scheduled, Tiling)), params["operands"])
    return None, {"object": compile_object(source, params["triple"], params["features"])}
