"""A model's inputs from the command line: `--input` files, and seeded noise of the sizes that `--dim` gives."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from buildtc.artifacts.expressions import from_plain
from buildtc.cli.subject import Target
from buildtc.cli.text import printable, tensor_type
from buildtc.errors import UsageError, suggestion
from buildtc.runtime.feeds import Arrays, seeded_feeds


def feeds_for(target: Target, files: Sequence[str], sizes: Sequence[str], fill: bool) -> Arrays:
    """With `fill`, an input that has no file is noise. A dimension that nothing gives takes its bound."""
    inputs, ours = target.metadata.inputs, target.graph["metadata"]
    given, chosen = _read_all(files, [info.name for info in inputs]), _chosen(target, sizes)
    shapes = {info.name: list(map(from_plain, shape)) for info, shape in zip(inputs, ours["input_shapes"], strict=True)}
    bounds, dims = target.signature.bounds, dict(chosen)
    for name, array in given.items():
        for symbol, size in zip(map(repr, shapes[name]), array.shape, strict=False):
            if chosen.get(symbol, size) != size:
                raise UsageError(f"input {name!r} has shape {array.shape}, against --dim. Leave --dim out.")
            if 1 <= size <= bounds.get(symbol, 0):  # The loader refuses any other.
                dims.setdefault(symbol, size)
    missing = [
        info._replace(shape=tuple(extent.evaluate(bounds | dims) for extent in shapes[info.name]))
        for info in inputs
        if info.name not in given
    ]
    if missing and not fill:
        name, _, dtype = missing[0]
        names = dict(zip(bounds, (each["name"] for each in ours["dimensions"]), strict=True))
        shape = [(names | dims).get(size, size) for size in map(repr, shapes[name])]
        raise UsageError(
            f"input {name!r} is missing. Give --input NAME=FILE.npy with a {printable(tensor_type(dtype, shape))}, "
            "or --random for seeded noise."
        )
    return given | seeded_feeds(missing)


def dimensions_of(target: Target, feeds: Arrays) -> dict[str, int]:
    """By symbol."""
    return target.signature.sizes([feeds[info.name] for info in target.metadata.inputs]).dims


def split_named(word: str, names: Sequence[str]) -> tuple[str | None, str]:
    """NAME=PATH, where either may hold an equals sign, or else a path alone."""
    name = max((name for name in names if word.startswith(f"{name}=")), key=len, default=None)
    return (None, word) if name is None else (name, word[len(name) + 1 :])


def _chosen(target: Target, sizes: Sequence[str]) -> dict[str, int]:
    bounds, chosen = target.signature.bounds, {}
    symbols = dict(zip((each["name"] for each in target.graph["metadata"]["dimensions"]), bounds, strict=True))
    for word in sizes:
        name, equals, size = word.rpartition("=")
        if not equals:
            raise UsageError(f"--dim is {word!r}. Give NAME=SIZE.")
        if name not in symbols:
            hint = suggestion(name, list(symbols), "run-time dimensions")
            raise UsageError(f"--dim: the model has no run-time dimension {name!r}. {hint}")
        if not (size.isdecimal() and len(size) < 20 and 1 <= int(size) <= bounds[symbols[name]]):
            raise UsageError(f"--dim {name} is {size!r}. Give a number from 1 to {bounds[symbols[name]]}.")
        chosen[symbols[name]] = int(size)
    return chosen


def _read_all(words: Sequence[str], names: list[str]) -> Arrays:
    given: Arrays = {}
    for word in words:
        name, path = split_named(word, names)
        if name is None and "=" in word and not os.path.exists(word):
            raise _unknown("--input", word.partition("=")[0], names)
        content = _read(os.path.expanduser(path))
        if isinstance(content, dict):  # As `model_test` takes it, or with plain names.
            keys = {key: key if key in names else key.removeprefix("in:") for key in content}
            arrays = {keys[key]: content[key] for key in content if key in names or not key.startswith("out:")}
            if name is not None:
                if name not in arrays:
                    raise UsageError(f"{path} has no array {name!r}. {suggestion(name, list(arrays), 'arrays')}")
                arrays = {name: arrays[name]}
        elif name is None and len(names) != 1:
            raise UsageError(
                f"--input {path}: say which input it is, as NAME={path}. {suggestion('', names, 'inputs')}"
            )
        else:
            arrays = {names[0] if name is None else name: content}
        for name, array in arrays.items():
            if name not in names:
                raise _unknown(path, name, names)
            if name in given:
                raise UsageError(f"input {name!r} is given twice. Leave one out.")
            given[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return given


def _unknown(place: str, name: str, names: list[str]) -> UsageError:
    return UsageError(f"{place}: the model has no input {name!r}. {suggestion(name, names, 'inputs')}")


def _read(path: str) -> Any:
    """An array, or a dict of them."""
    try:
        with open(path, "rb") as file:
            content = np.load(file if file.seekable() else io.BytesIO(file.read()), allow_pickle=False)
            return content if isinstance(content, np.ndarray) else {key: np.asarray(content[key]) for key in content}
    except OSError as error:
        raise UsageError(f"--input {path}: {error.strerror or error}. Give the path of an .npy file.") from None
    except Exception:  # What numpy, zipfile and zlib raise for a bad file has no narrower base.
        raise UsageError(f"{path} is not an .npy or .npz file of plain arrays. Write it with numpy.save.") from None
