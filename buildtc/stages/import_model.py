"""ONNX to structure and weight values."""

from __future__ import annotations

from buildtc.graph.onnx_import import Importer, external_files, messages, parse
from buildtc.kernels.codec import encode
from buildtc.stages.signature import Inputs, Outcome, Params


def warm_up() -> None:
    messages()


def run(params: Params, inputs: Inputs) -> Outcome:
    """External data comes as inputs named `external/<location>`. Without them, the value lists the locations."""
    model, lifted = parse(inputs["onnx"])
    locations = external_files(model)
    if any(f"external/{location}" not in inputs for location in locations):
        return locations, {}
    imported = Importer(model, lifted, {location: inputs[f"external/{location}"] for location in locations})
    places = [("values" if file is None else f"external/{file}", offset) for file, offset in imported.places]
    return [], {
        "structure": encode(imported.structure),
        "places": encode(places),
        "values": imported.values,
    }
