"""`buildtc run`: one inference, with its outputs summarised, and written if asked."""

from __future__ import annotations

import io
import json
import os
import re
import zipfile
from argparse import Namespace
from collections.abc import Sequence
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.cli.feeds import feeds_for, split_named
from buildtc.cli.files import write_file
from buildtc.cli.subject import Subject
from buildtc.cli.text import print_table, tensor_type
from buildtc.errors import UsageError, suggestion

_VALUES_SHOWN = 8
_LONGEST_FILE_NAME = 60  # Characters, of up to four bytes each.


def run_command(args: Namespace) -> None:
    if len(set(args.target)) > 1:
        raise UsageError("run takes one --target. Leave the others out.")
    subject = Subject(args)
    with subject.load(args.target[0] if args.target else None) as model:
        files = _files(args.output, [info.name for info in model.metadata.outputs])
        for path in files:
            subject.check_destination(path)
        outputs = model.run(feeds_for(subject.target(model.target), args.input, args.dim, fill=args.random))
    for path, names in files.items():
        write_file(path, _npz({n: outputs[n] for n in names}) if path.endswith(".npz") else _npy(outputs[names[0]]))
    summaries: dict[str, dict[str, Any]] = {
        name: _summary(array) | {"files": [path for path in files if name in files[path]]}
        for name, array in outputs.items()
    }
    if args.json:
        print(json.dumps({"target": model.target, "outputs": summaries}))
        return
    rows = [[f"Output on {model.target}", "Type", "Min", "Max", "Mean", "Argmax", "Written to" if files else "Values"]]
    for name, summary in summaries.items():
        numbers = [_number(summary[key]) for key in ("min", "max", "mean", "argmax")]
        values = [*map(_number, summary["first"]), *["..."] * (outputs[name].size > _VALUES_SHOWN)]
        last = ", ".join(summary["files"]) if files else " ".join(values)
        warning = f" ({summary['not_finite']} not finite)" * bool(summary["not_finite"])
        rows.append([name, tensor_type(summary["dtype"], summary["shape"]), *numbers, last + warning])
    print_table(rows, right=range(2, 6), indent="")


def _summary(array: NDArray[Any]) -> dict[str, Any]:
    """The figures are of the finite elements. JSON has no NaN, so among the first values it is text."""
    flat = array.ravel()
    places = np.flatnonzero(np.isfinite(flat))
    finite, summary = flat[places], dict.fromkeys(("min", "max", "mean", "argmax"))
    if finite.size:
        summary = {"min": finite.min().item(), "max": finite.max().item(), "argmax": int(places[finite.argmax()])}
        summary["mean"] = float(np.sum(finite.astype(np.float64) / finite.size))
    first = [value if isfinite(value) else str(value) for value in flat[:_VALUES_SHOWN].tolist()]
    described = {"dtype": array.dtype.name, "shape": array.shape}
    return described | summary | {"not_finite": flat.size - finite.size, "first": first}


def _number(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else "-" if value is None else str(value)


def _files(words: Sequence[str], names: list[str]) -> dict[str, list[str]]:
    """From each path to the outputs that go there."""
    files: dict[str, list[str]] = {}
    for word in words:
        name, path = split_named(word, names)
        if name is None and re.fullmatch(r"[^/]*=.*\.npy", word):
            wrong = word.partition("=")[0]
            raise UsageError(f"--output: the model has no output {wrong!r}. {suggestion(wrong, names, 'outputs')}")
        path, chosen = os.path.expanduser(path), names if name is None else [name]
        if name is None and not path.endswith((".npy", ".npz")):
            for each in names:
                stem = re.sub(r"^\.|[^\w.-]", "_", each)[:_LONGEST_FILE_NAME] or "_"
                spellings = (os.path.join(path, f"{stem}{f'_{n}' * (n > 1)}.npy") for n in range(1, len(files) + 2))
                files[next(spelling for spelling in spellings if spelling not in files)] = [each]
            continue
        files[path] = list(dict.fromkeys(files.get(path, []) + chosen))
        if len(files[path]) > 1 and not path.endswith(".npz"):
            raise UsageError(f"--output {path} holds one array, and not several. Give an .npz, a folder or NAME=FILE.")
    return files


def _npy(array: NDArray[Any]) -> bytes:
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def _npz(arrays: dict[str, NDArray[Any]]) -> bytes:
    """`numpy.savez` takes names as keywords, and so not "file"."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array))
    return content.getvalue()
