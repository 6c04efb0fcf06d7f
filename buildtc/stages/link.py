"""A model's kernels to one shared library, one PTX module or one OpenCL program."""

from __future__ import annotations

from buildtc.kernels.codec import decode
from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains import linker


def run(params: Params, inputs: Inputs) -> Outcome:
    """Every input but a CPU's `program` is a compiled kernel, or the CPU's runtime."""
    objects = [content for name, content in inputs.items() if name != "program"]
    if params["kind"] != "cpu":
        return None, {"code": linker.link_ptx(objects) if params["kind"] == "cuda" else b"\n".join(objects)}
    from buildtc.toolchains import cpu_entry, llvm

    entry = llvm.compile_object(cpu_entry.source(params["mod_name"], decode(inputs["program"])), params["triple"])
    return None, {"code": linker.link_library([entry, *objects])}
