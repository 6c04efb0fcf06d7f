"""Structure to kernel specs, a weight recipe, and the documents that describe them."""

from __future__ import annotations

import json

from buildtc.graph import documents, structure
from buildtc.graph.details import details
from buildtc.graph.plan import plan
from buildtc.graph.scopes import Policy
from buildtc.kernels.codec import decode, encode
from buildtc.kernels.cpu import Cpu
from buildtc.kernels.gpu.choices import Gpu
from buildtc.stages.signature import Inputs, Outcome, Params


def run(params: Params, inputs: Inputs) -> Outcome:
    """The value has each kernel's name and spec."""
    kind, model = params["kind"], decode(inputs["structure"], *structure.CLASSES)
    machine = (Cpu if kind == "cpu" else Gpu)(**decode(encode(params["machine"])))  # With tuples for lists.
    policy = Policy(**params["scopes"] or {}) if kind == "opencl" else None
    planned = plan(model, params["dims"], params["shapes"], machine, policy)
    outputs = {
        "recipe": encode(planned.recipe),
        "graph": json.dumps(documents.graph_json(planned, kind)).encode(),
        "details": encode(details(planned, model)),
        "metadata": encode(documents.metadata(planned)),
    }
    if kind == "cpu":
        outputs["program"] = encode(documents.program(planned))
    return [{"name": name, "spec": spec} for name, spec in planned.kernels.items()], outputs
