"""The process that a `model_test` runs in: loads one target, and compares its outputs with what they should be.

Drivers and ONNX Runtime start threads, so none of this may happen in a process that forks.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.errors import BuildtcError, describe, suggestion
from buildtc.runtime import Model, UnfitError, load
from buildtc.runtime.artifact import Artifact
from buildtc.runtime.feeds import Arrays, seeded_feeds
from buildtc.stages import TEST_FAILED, TEST_PASSED, TEST_SKIPPED
from buildtc.stages.divergence import Kernels

_ORT = "ONNX Runtime's"


class _Mismatch(Exception):
    """Its message finishes a sentence that starts with a value's name."""


def compare(folder: Path, target: str, tolerance: float, cases: list[str]) -> tuple[str, str]:
    try:
        model = load(folder / "artifact", target=target)
    except UnfitError as error:
        return TEST_FAILED if error.rejected else TEST_SKIPPED, error.reasons[0]
    worst, failures = 0.0, []
    for case in cases or [""]:
        try:
            seeded = {} if case else seeded_feeds(model.metadata.inputs)
            feeds, expected = _read_case(folder / "data" / case, model) if case else (seeded, {})
            found, source = model.run(feeds), "the expected one" if expected else _ORT
            for name, wanted in (expected or _reference(folder, feeds)).items():
                try:
                    worst = max(worst, _error_within(tolerance, source, found[name], wanted))
                except _Mismatch as cause:
                    culprit = _culprit(folder, model, tolerance, feeds, name, expected)
                    raise BuildtcError(f"output {name!r} {cause} {culprit}") from None
        except BuildtcError as error:
            failures.append(f"{case}: {describe(error)}" if case else describe(error))
    return (TEST_FAILED, "\n".join(failures)) if failures else (TEST_PASSED, f"error {worst:.1e}")


def _culprit(folder: Path, model: Model, tolerance: float, feeds: Arrays, output: str, expected: Arrays) -> str:
    """Names the kernel behind a wrong output. Only ONNX Runtime knows what the values on the way should be."""
    artifact = Artifact(folder / "artifact")
    manifest = artifact.manifest()
    kind = next(target["kind"] for target in manifest.targets if target["name"] == model.target)
    kernels = Kernels(model, kind, artifact.files(manifest, model.target))
    last = f"The first kernel whose output is known to differ is the one that writes it: {kernels.writer_of(output)}."

    def judge(found: NDArray[Any], wanted: NDArray[Any]) -> str | None:
        try:
            _error_within(tolerance, _ORT, found, wanted)
        except _Mismatch as cause:
            return str(cause)
        return None

    try:
        reference = _reference(folder, feeds, kernels.value_names)
    except BuildtcError:
        return f"{last} Comparing the kernels before it needs an ONNX Runtime that runs the model."
    agrees = " Every kernel agrees with ONNX Runtime, so check the expected values." * bool(expected)
    return kernels.first_difference(feeds, reference, judge) or last + agrees


def _read_case(path: Path, model: Model) -> tuple[Arrays, Arrays]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive.files}
    except Exception:  # What numpy, zipfile and zlib raise for a bad file has no narrower base.
        raise BuildtcError("this is not an .npz file of plain arrays. Write it with numpy.savez.") from None
    inputs = {f"in:{info.name}": info.name for info in model.metadata.inputs}
    outputs = {f"out:{info.name}": info.name for info in model.metadata.outputs}
    for key, array in arrays.items():
        if key not in inputs | outputs:
            raise BuildtcError(
                f"the key {key!r} names no input or output. {suggestion(key, [*inputs, *outputs], 'keys')}"
            )
        if array.dtype.kind not in "biuf":
            raise BuildtcError(f"{key!r} is {array.dtype}. Save numbers.")
    if missing := [key for key in inputs if key not in arrays]:
        raise BuildtcError(f"the key {missing[0]!r} is missing. Save every input.")
    feeds = {name: arrays[key] for key, name in inputs.items()}
    return feeds, {name: arrays[key] for key, name in outputs.items() if key in arrays}


def _reference(folder: Path, feeds: Arrays, inner: Sequence[str] = ()) -> Arrays:
    """The outputs, and those of the `inner` values that the file names."""
    try:
        import onnxruntime
    except ImportError:
        raise BuildtcError(
            "there is nothing to compare with. Run `pip install 'buildtc[onnxruntime]'`, or give data with out: keys."
        ) from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (folder / "model").mkdir(exist_ok=True)
    with NamedTemporaryFile(dir=folder / "model", suffix=".onnx") as unused:
        path = unused.name
    if inner:
        Path(path).write_bytes(_exposing(folder / "onnx", inner))
    else:
        os.link(folder / "onnx", path)
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))
    except Exception as error:  # Its errors have no narrower base.
        raise BuildtcError(f"ONNX Runtime cannot run the model: {error}. Give data with out: keys.") from None


def _exposing(path: Path, names: Sequence[str]) -> bytes:
    """The model, with those values as further outputs."""
    import onnx

    model = onnx.load_model_from_string(path.read_bytes())
    hidden = {name for node in model.graph.node for name in node.output} - {port.name for port in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name in hidden)
    return bytes(model.SerializeToString())


def _error_within(tolerance: float, source: str, found: NDArray[Any], wanted: NDArray[Any]) -> float:
    """The L2 norm of the error over that of the reference. Infinities and NaNs must be the same in both."""
    if found.shape != wanted.shape:
        raise _Mismatch(f"has shape {found.shape}, but {wanted.shape} was expected.")
    if found.dtype.kind != "f" and not np.array_equal(found, wanted):
        raise _Mismatch(f"differs from {source} in {np.count_nonzero(found != wanted)} elements, and must be exact.")
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        raise _Mismatch("does not have its infinities and NaNs where they were expected.")
    error = float(np.linalg.norm(found[finite] - wanted[finite]) / (np.linalg.norm(wanted[finite]) or 1))
    if not error <= tolerance:
        raise _Mismatch(f"differs from {source} by {error:.1e}, over the tolerance {tolerance:g}.")
    return error


def main() -> None:
    job = json.load(sys.stdin)
    folder = Path(job.pop("folder"))
    try:
        status, message = compare(folder, **job)
    except (BuildtcError, OSError, MemoryError) as error:
        status, message = TEST_FAILED, describe(error)
    (folder / "verdict.json").write_text(json.dumps({"status": status, "message": message}))


if __name__ == "__main__":
    main()
