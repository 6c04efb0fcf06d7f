"""A model's program and its objects to one shared library."""

from __future__ import annotations

from buildtc.kernels.codec import decode
from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains import cpu_entry
from buildtc.toolchains.linker import link_library
from buildtc.toolchains.llvm import compile_object


def run(params: Params, inputs: Inputs) -> Outcome:
    """Every input but `program` is an object file."""
    entry = compile_object(cpu_entry.source(params["mod_name"], decode(inputs["program"])), params["triple"])
    return None, {"code": link_library([entry, *(inputs[name] for name in inputs if name != "program")])}
