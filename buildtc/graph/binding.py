"""Gives every input a shape, from the file and from the `dims` and `shapes` of its rule.

A size is a number, or `{"up_to": n}` for a dimension that each call chooses.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from buildtc.artifacts.expressions import Dim, dimension
from buildtc.errors import BuildtcError, suggestion
from buildtc.graph.structure import Port
from buildtc.graph.views import Shape

Size = int | Mapping[str, int]
Dims = Mapping[str, Size]
Shapes = Mapping[str, Sequence[Size]]

_NAMELESS = ("", "?")  # Some exporters write "?" for every open dimension, whether or not they are equal.
_USUAL_SIDE = 224  # Suggested for an open dimension that is not the first. Most convolutional models take it.


class _Bounded(NamedTuple):
    name: str
    most: int


_Extents = Sequence[int | str | _Bounded]  # A string is a dimension that is still open.


def bind(ports: Sequence[Port], dims: Dims, shapes: Shapes) -> tuple[dict[str, Shape], list[tuple[str, int]]]:
    """The shapes, and the name and the bound of each run-time dimension in them."""
    extents = _extents(ports, dims, shapes)
    if lines := lines_to_add(ports, dims, shapes):
        unbound = [f"input {name!r} is {_spelled(shape)}" for name, shape in extents.items() if _is_open(shape)]
        advice = "Add this to the model rule, with the sizes that you will use, or up_to(the most):"
        raise BuildtcError("\n".join([f"unbound dimensions: {'; '.join(unbound)}. {advice}", *lines]))
    bounded = list(dict.fromkeys(n for shape in extents.values() for n in shape if isinstance(n, _Bounded)))

    def size(extent: int | str | _Bounded) -> Dim:
        return dimension(bounded.index(extent), extent.most) if isinstance(extent, _Bounded) else int(extent)

    return {name: tuple(map(size, shape)) for name, shape in extents.items()}, list(bounded)


def lines_to_add(ports: Sequence[Port], dims: Dims, shapes: Shapes) -> list[str]:
    """The attributes that would bind every dimension that is still open, as lines of a BUILD file."""
    guesses: dict[str, int] = {}
    new_dims = {name: _spelled_size(size) for name, size in dims.items()}
    new_shapes = {name: _spelled(shape) for name, shape in shapes.items()}
    for name, shape in _extents(ports, dims, shapes).items():
        guessed = list(shape)
        for position, extent in enumerate(shape):
            if isinstance(extent, str):
                guess = _USUAL_SIDE if position else 1
                guessed[position] = guess if extent in _NAMELESS else guesses.setdefault(extent, guess)
        if any(extent in _NAMELESS for extent in shape):
            new_shapes[name] = _spelled(guessed)
        else:
            new_dims |= {extent: str(guesses[extent]) for extent in shape if isinstance(extent, str)}
    return [
        f"    {attribute} = {_spelled_dict(new)},"
        for attribute, given, new in (("dims", dims, new_dims), ("shapes", shapes, new_shapes))
        if len(new) > len(given)
    ]


def _extents(ports: Sequence[Port], dims: Dims, shapes: Shapes) -> dict[str, _Extents]:
    """Each input's shape, with a size wherever one is given. An unknown rank counts as one open dimension."""
    by_name = {port.name: port for port in ports}
    named = list(dict.fromkeys(d for port in ports for d in port.shape or () if d and isinstance(d, str)))
    for name in dims:
        if name not in named:
            hint = suggestion(name, named, "named dimensions")
            raise BuildtcError(f"dims: no input has a dimension {name!r}. {hint}")
    sizes = {name: _size(name, size) for name, size in dims.items()}
    given = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise BuildtcError(f"shapes: the model has no input {name!r}. {suggestion(name, list(by_name), 'inputs')}")
        given[name] = _matched(by_name[name], shape, sizes)
    declared = {port.name: given.get(port.name, ("",) if port.shape is None else port.shape) for port in ports}
    return {name: [sizes.get(d, d) if isinstance(d, str) else d for d in shape] for name, shape in declared.items()}


def _size(name: str, size: Size) -> int | _Bounded:
    return size if isinstance(size, int) else _Bounded(name, size["up_to"]) if size["up_to"] > 1 else 1


def _is_open(shape: _Extents) -> bool:
    return any(isinstance(extent, str) for extent in shape)


def _matched(port: Port, shape: Sequence[Size], sizes: dict[str, int | _Bounded]) -> _Extents:
    """Check a given shape against the file's, and learn the sizes of its named dimensions."""
    declared = ("",) * len(shape) if port.shape is None else port.shape
    if len(shape) != len(declared) or any(isinstance(d, int) and d != n for d, n in zip(declared, shape, strict=True)):
        raise BuildtcError(
            f"shapes: {_spelled(shape)} does not fit input {port.name!r}, which the file declares as "
            f"{_spelled(declared)}. Change only its dynamic dimensions."
        )
    result = []
    for position, (name, size) in enumerate(zip(declared, shape, strict=True)):
        if isinstance(name, int) or name in _NAMELESS:
            result.append(_size(f"{port.name}[{position}]", size))
            continue
        result.append(sizes.setdefault(name, _size(name, size)))
        if result[-1] != _size(name, size):
            raise BuildtcError(
                f"shapes: input {port.name!r} makes dimension {name!r} {_spelled_size(size)}, but it is "
                f"{_spelled_size(result[-1])} elsewhere. Give it one size."
            )
    return result


def _spelled_size(size: Size | str | _Bounded) -> str:
    if isinstance(size, int | str):
        return str(size) or "?"
    return f"up_to({size.most if isinstance(size, _Bounded) else size['up_to']})"


def _spelled_dict(entries: Mapping[str, str]) -> str:
    return f"{{{', '.join(f'{json.dumps(key, ensure_ascii=False)}: {value}' for key, value in entries.items())}}}"


def _spelled(shape: Sequence[Size | str | _Bounded]) -> str:
    return f"[{', '.join(map(_spelled_size, shape))}]"
