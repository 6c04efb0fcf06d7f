"""Gives every input a fixed shape, from the file and from the `dims` and `shapes` of its rule."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from buildtc.errors import BuildtcError, suggestion
from buildtc.graph.structure import Port
from buildtc.graph.views import Shape

_Extents = Sequence[int | str]

_NAMELESS = ("", "?")  # Some exporters write "?" for every open dimension, whether or not they are equal.
_USUAL_SIDE = 224  # Suggested for an open dimension that is not the first. Most convolutional models take it.


def bind(ports: Sequence[Port], dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    extents = _extents(ports, dims, shapes)
    if lines := lines_to_add(ports, dims, shapes):
        unbound = [f"input {name!r} is {_spelled(shape)}" for name, shape in extents.items() if _is_open(shape)]
        advice = "Add this to the model rule, with the sizes that you will use:"
        raise BuildtcError("\n".join([f"unbound dimensions: {'; '.join(unbound)}. {advice}", *lines]))
    return {name: tuple(map(int, shape)) for name, shape in extents.items()}


def lines_to_add(ports: Sequence[Port], dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """The attributes that would bind every dimension that is still open, as lines of a BUILD file."""
    extents = _extents(ports, dims, shapes)
    sizes: dict[str, int] = {}
    new_dims: dict[str, int] = {}
    new_shapes: dict[str, list[int]] = {}
    for name, shape in extents.items():
        guesses = [_USUAL_SIDE if position else 1 for position in range(len(shape))]
        for position, extent in enumerate(shape):
            if extent not in _NAMELESS:
                guesses[position] = extent if isinstance(extent, int) else sizes.setdefault(extent, guesses[position])
        if any(extent in _NAMELESS for extent in shape):
            new_shapes[name] = guesses
        else:
            new_dims |= {extent: sizes[extent] for extent in shape if isinstance(extent, str)}
    return [
        f"    {attribute} = {json.dumps({**given, **new}, ensure_ascii=False)},"
        for attribute, given, new in (("dims", dims, new_dims), ("shapes", shapes, new_shapes))
        if new
    ]


def _extents(
    ports: Sequence[Port], dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> dict[str, _Extents]:
    """Each input's shape, with a size wherever one is given. An unknown rank counts as one open dimension."""
    by_name = {port.name: port for port in ports}
    named = list(dict.fromkeys(d for port in ports for d in port.shape or () if d and isinstance(d, str)))
    for name in dims:
        if name not in named:
            raise BuildtcError(
                f"dims: no input has a dimension {name!r}. {suggestion(name, named, 'named dimensions')}"
            )
    sizes = dict(dims)
    for name, shape in shapes.items():
        if name not in by_name:
            raise BuildtcError(f"shapes: the model has no input {name!r}. {suggestion(name, list(by_name), 'inputs')}")
        _match(by_name[name], shape, sizes)
    declared = {port.name: shapes.get(port.name, ("",) if port.shape is None else port.shape) for port in ports}
    return {name: [sizes.get(d, d) if isinstance(d, str) else d for d in shape] for name, shape in declared.items()}


def _is_open(shape: _Extents) -> bool:
    return any(isinstance(extent, str) for extent in shape)


def _match(port: Port, shape: Sequence[int], sizes: dict[str, int]) -> None:
    """Check a given shape against the file's, and learn the sizes of its named dimensions."""
    if port.shape is None:
        return
    if len(shape) != len(port.shape) or any(
        isinstance(declared, int) and declared != size for declared, size in zip(port.shape, shape, strict=True)
    ):
        raise BuildtcError(
            f"shapes: {list(shape)} does not fit input {port.name!r}, which the file declares as "
            f"{_spelled(port.shape)}. Change only its dynamic dimensions."
        )
    for declared, size in zip(port.shape, shape, strict=True):
        if isinstance(declared, str) and declared not in _NAMELESS and sizes.setdefault(declared, size) != size:
            raise BuildtcError(
                f"shapes: input {port.name!r} makes dimension {declared!r} {size}, but it is {sizes[declared]} "
                "elsewhere. Give it one size."
            )


def _spelled(shape: _Extents) -> str:
    return f"[{', '.join(str(extent) or '?' for extent in shape)}]"
