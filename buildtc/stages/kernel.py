"""One kernel spec to one object file, or to the PTX or OpenCL C of one kernel."""

from __future__ import annotations

from buildtc.kernels import spec
from buildtc.kernels.codec import decode
from buildtc.kernels.emit import emit
from buildtc.kernels.ir import Kernel
from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains import cpu_printer, opencl_printer, ptx_printer

_PRINTERS = {"cpu": cpu_printer.print_kernel, "cuda": ptx_printer.print_kernel, "opencl": opencl_printer.print_kernel}


def kernel_of(params: Params) -> Kernel:
    return emit(params["name"], decode(params["spec"], *spec.CLASSES))


def source(params: Params) -> str:
    """LLVM IR or OpenCL C."""
    return _PRINTERS[params["kind"]](kernel_of(params))


def run(params: Params, inputs: Inputs) -> Outcome:
    if params["kind"] == "opencl":
        return None, {"object": source(params).encode()}
    from buildtc.toolchains import llvm

    if params["kind"] == "cuda":
        return None, {"object": llvm.compile_ptx(source(params), params["sm"], params["ptx"]).encode()}
    return None, {"object": llvm.compile_object(source(params), params["triple"], params["features"])}
