"""kernels.ptx to machine code for one generation of chips."""

from __future__ import annotations

from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.toolchains.ptxas import assemble


def run(params: Params, inputs: Inputs) -> Outcome:
    return None, {"cubin": assemble(inputs["ptx"], params["sm"], params["ptx"])[0]}
