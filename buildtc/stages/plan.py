"""Structure to kernel specs, a weight recipe, and the documents that describe them."""

from __future__ import annotations

import json

from buildtc.graph import documents, structure
from buildtc.graph.plan import plan
from buildtc.kernels.codec import decode, encode
from buildtc.kernels.cpu.tiling import Machine
from buildtc.stages.signature import Inputs, Outcome, Params


def run(params: Params, inputs: Inputs) -> Outcome:
    """The value has each kernel's name, spec and number of operands."""
    model = decode(inputs["structure"], *structure.CLASSES)
    planned = plan(model, params["dims"], params["shapes"], Machine(**params["machine"]))
    operands = {name: len(step.operands) for name, step in planned.launches}
    kernels = [{"name": name, "spec": spec, "operands": operands[name]} for name, spec in planned.kernels.items()]
    return kernels, {
        "recipe": encode(planned.recipe),
        "program": encode(documents.program(planned)),
        "graph": json.dumps(documents.graph_json(planned)).encode(),
        "metadata": encode(documents.metadata(planned)),
    }
