"""ONNX to structure and weight values."""

from __future__ import annotations

from buildtc.artifacts.blobs import Blob
from buildtc.graph.onnx_import import EXTERNAL, MODEL, SMALL, Importer, external_files, messages, parse
from buildtc.kernels.codec import encode
from buildtc.stages.signature import Inputs, Outcome, Params


def warm_up() -> None:
    messages()


def run(params: Params, inputs: Inputs) -> Outcome:
    """External data comes as inputs named `external/<location>`. Without them, the value lists the locations.

    Large weights are not copied out of the file. `places` and `small` say where each one is, and `values` names them
    all: with the external data it decides what `pack` makes, wherever in the file they lie.
    """
    model, lifted = parse(inputs[MODEL])
    locations = external_files(model)
    if any(EXTERNAL + location not in inputs for location in locations):
        return locations, {}
    imported = Importer(model, lifted, inputs)
    outside = [place if place[0].startswith(EXTERNAL) else None for place in imported.places]
    values = Blob.of_chunks([encode([outside, list(map(len, imported.embedded))]), *imported.embedded])
    return [], {
        "structure": encode(imported.structure),
        "values": values.digest.encode(),
        "places": encode(imported.places),
        SMALL: memoryview(imported.small),
    }
