"""Sums of products over named dimensions, and Einsum, which spells them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from buildtc.artifacts.expressions import ZERO, Dim, same
from buildtc.graph.operators.call import Call, operator
from buildtc.graph.operators.reduction import reduced
from buildtc.graph.primitives import Graph
from buildtc.graph.views import View, whole
from buildtc.kernels.nest import Reduction, axes_of, indices

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Term(NamedTuple):
    """A tensor, with a label for each dimension. Dimensions with one label go in step, and a 1 broadcasts."""

    view: View
    labels: Sequence[Hashable]


def _sizes(graph: Graph, terms: Sequence[Term]) -> dict[Hashable, Dim]:
    sizes: dict[Hashable, Dim] = {}
    for view, labels in terms:
        for label, size in zip(labels, view.shape, strict=True):
            (sizes[label],) = graph.broadcast_shape((sizes.get(label, 1),), (size,))
    return sizes


def _spread(term: Term, labels: Sequence[Hashable], sizes: dict[Hashable, Dim]) -> View:
    """The term, seen with exactly these dimensions."""
    shape = [sizes[label] for label in labels]
    index = dict(zip(labels, whole(shape), strict=True))
    return term.view.mapped(
        shape, [ZERO if n == 1 else index[a] for a, n in zip(term.labels, term.view.shape, strict=True)]
    )


def contracted(graph: Graph, left: Term, right: Term, labels: Sequence[Hashable]) -> View:
    """The product, summed over every label that the result lacks. `right` is the one that may be weights."""
    sizes = _sizes(graph, [left, right])
    summed = [label for label in sizes if label not in labels]
    first, second = (_spread(term, [*labels, *summed], sizes) for term in (left, right))
    if all(sizes[label] == 1 for label in summed):
        return graph.apply("mul", *(view.reshaped(view.shape[: len(labels)]) for view in (first, second)))
    shape, axes = [sizes[label] for label in labels], axes_of([sizes[label] for label in summed], "r")
    index = [*whole(shape), *indices(axes)]
    channel = max((dim for dim, size in enumerate(shape) if size != 1), default=None)
    return graph.reduce(shape, first.dtype, Reduction("add", axes, (first.at(index), second.at(index))), channel)


def _summed(graph: Graph, term: Term, wanted: set[Hashable]) -> Term:
    """Takes the diagonals, and sums over the labels that nothing else needs."""
    sizes = _sizes(graph, [term])
    total = reduced(
        graph, "add", _spread(term, list(sizes), sizes), [d for d, a in enumerate(sizes) if a not in wanted]
    )
    kept = [label for label in sizes if label in wanted]
    return Term(total.reshaped([sizes[label] for label in kept]), kept)


def _labels(call: Call, text: str, rank: int) -> list[Hashable]:
    """The dimensions under an ellipsis are numbered from the right, as broadcasting pairs them."""
    match = _TERM.fullmatch(text)
    call.require(match, f"{text!r} is not a term of an equation")
    assert match
    hidden = rank - len(match[1] + match[3])
    call.require(hidden >= 0 if match[2] else hidden == 0, f"the term {text!r} does not describe {rank} dimensions")
    return [*match[1], *range(-hidden, 0), *match[3]]


@operator("Einsum")
def einsum(call: Call) -> View:
    graph, views = call.graph, [call.numbers(number) for number in range(len(call.inputs()))]
    given, arrow, result = call.attribute("equation", str).replace(" ", "").partition("->")
    call.require(given.count(",") + 1 == len(views), f"the equation must have a term for each of {len(views)} inputs")
    terms = [Term(view, _labels(call, text, view.rank)) for view, text in zip(views, given.split(","), strict=True)]
    for view, labels in terms:
        for label, size in zip(labels, view.shape, strict=True):
            call.require(same(size, view.shape[labels.index(label)]), f"the diagonal {label!r} is not square")
    sizes, uses = _sizes(graph, terms), Counter(label for term in terms for label in term.labels)
    if not arrow:
        result = "..." + "".join(sorted(label for label, n in uses.items() if isinstance(label, str) and n == 1))
    hidden = sum(isinstance(label, int) for label in sizes) * ("..." in result)
    wanted = _labels(call, result, len(result.replace("...", "")) + hidden)
    call.require(len(set(wanted) & set(sizes)) == len(wanted), "each letter of the result must name a dimension, once")

    last_use = {label: number for number, term in enumerate(terms) for label in term.labels}
    needed = {label for label in sizes if last_use[label] > 0}.union(wanted)
    total = _summed(graph, terms[0], needed)
    for number, term in enumerate(terms[1:], 1):
        needed = {label for label in sizes if last_use[label] > number}.union(wanted)
        term = _summed(graph, term, needed.union(total.labels))
        # Shared dimensions, then rows, then columns: the order of a batch of matrix products.
        kept = [label for label in dict.fromkeys([*total.labels, *term.labels]) if label in needed]
        kept.sort(key=lambda label: not (label in total.labels and label in term.labels))
        total = Term(contracted(graph, total, term, kept), kept)
    return _spread(total, wanted, sizes)
