"""A recipe and weight values to weights.bin."""

from __future__ import annotations

from buildtc.graph import recipe
from buildtc.kernels.codec import decode
from buildtc.stages.signature import Inputs, Outcome, Params


def run(params: Params, inputs: Inputs) -> Outcome:
    places = decode(inputs["places"])

    def weight(number: int) -> memoryview:
        source, offset = places[number]
        return inputs[source][offset:]

    return None, {"weights": recipe.pack(decode(inputs["recipe"], *recipe.CLASSES), weight)}
