"""A model's kernels to one shared library and its header, one PTX module or one OpenCL program."""

from __future__ import annotations

from buildtc.artifacts.manifest import library_name
from buildtc.kernels.codec import decode
from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains import linker


def warm_up() -> None:
    from buildtc.toolchains import cpu_entry, cpu_header, llvm  # noqa: F401


def run(params: Params, inputs: Inputs) -> Outcome:
    """Every input but a CPU's `program` is a compiled kernel, or what the runtime stage made."""
    objects = [content for name, content in inputs.items() if name != "program"]
    if params["kind"] != "cpu":
        return None, {"code": linker.link_ptx(objects) if params["kind"] == "cuda" else b"\n".join(objects)}
    from buildtc.toolchains import cpu_entry, cpu_header, llvm

    mod_name, program = params["mod_name"], decode(inputs["program"])
    entry = llvm.compile_object(cpu_entry.source(mod_name, program, params["features"]), params["triple"])
    library = linker.link_library([entry, *objects], library_name(mod_name))
    return None, {"code": library, "header": cpu_header.source(mod_name, program).encode()}
