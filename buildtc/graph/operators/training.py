"""What training leaves in a model."""

from __future__ import annotations

from buildtc.graph.operators.call import Call, operator
from buildtc.graph.views import View


@operator("Dropout")
def dropout(call: Call) -> list[View]:
    x = call.input()
    call.attribute("ratio", float, 0.5)
    call.attribute("seed", int, 0)
    ratio = call.optional(1)
    drops = call.optional(2) and call.known(2).any() and (not ratio or call.known(1).any())
    call.require(not drops, "training mode is not supported. Export the model in evaluation mode")
    return [x, call.graph.literal(1, "bool" if call.opset >= 10 else x.dtype).broadcast(x.shape)]
