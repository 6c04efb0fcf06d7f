"""Which nodes of a graph are needed, and in what order."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable

from buildtc.errors import BuildtcError
from buildtc.graph.structure import Body, Operation


def needed_in_order(body: Body, outputs: Iterable[str]) -> list[Operation]:
    """The nodes that the outputs depend on, each after its inputs, and otherwise in the file's order."""
    operations = body.operations
    given = {*body.inputs, *body.initializers}
    producers: dict[str, int] = {}
    for number, operation in enumerate(operations):
        for name in filter(None, operation.outputs):
            if name in producers or name in given:
                raise BuildtcError(f"node {operation.name!r} defines {name!r} a second time. Export the model again.")
            producers[name] = number

    waiting: dict[int, int] = {}
    consumers = defaultdict(list)
    stack = [producers[name] for name in outputs if name in producers]
    while stack:
        number = stack.pop()
        if number not in waiting:
            sources = {producers[name] for name in operations[number].reads if name in producers}
            waiting[number] = len(sources)
            stack += sources
            for source in sources:
                consumers[source].append(number)

    ready = sorted(number for number, count in waiting.items() if not count)
    order = []
    while ready:
        number = heapq.heappop(ready)
        order.append(operations[number])
        for consumer in consumers[number]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if stuck := [number for number, count in waiting.items() if count]:
        raise BuildtcError(f"node {operations[min(stuck)].name!r} depends on a cycle. Export the model again.")
    return order
