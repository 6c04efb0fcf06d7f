"""`load`, and the model that it returns."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any, Literal, NoReturn, cast

from buildtc.artifacts.cpu_abi import MAX_THREADS
from buildtc.errors import ArtifactError, UsageError, suggestion
from buildtc.runtime.artifact import Artifact
from buildtc.runtime.backend import Backend, Rejected, Request, Runner, Shortcut, Unfit, UnfitError
from buildtc.runtime.cores import usable_cores

_KINDS = ("cuda", "cpu", "opencl")  # In the order in which they are tried.


class Model:
    """A loaded model. It is safe to use from several threads at once and, on the CPU, after a fork."""

    def __init__(self, target: str, threads: int, runner: Runner) -> None:
        self.target, self.threads, self.metadata = target, threads, runner.metadata
        self._runner: Runner | None = runner
        self._shortcut: Shortcut | None = getattr(runner, "shortcut", None)
        self._inputs = dict.fromkeys(info.name for info in self.metadata.inputs).keys()
        self._outputs = [info.name for info in self.metadata.outputs]

    @property
    def runner(self) -> Runner:
        """The back end's own object, for buildtc's tools."""
        runner = self._runner
        if runner is None:
            raise UsageError("the model is closed. Load it again.")
        return runner

    def run(self, feeds: Mapping[str, Any], output: Literal["numpy", "dlpack"] = "numpy") -> dict[str, Any]:
        """From the ONNX file's input names to arrays. Returns new arrays, by its output names.

        With `output="dlpack"` they stay on the device, for another library's `from_dlpack`.
        """
        shortcut = self._shortcut
        if shortcut and output == "numpy" and (outputs := shortcut(feeds)):
            return outputs
        runner = self.runner
        if output not in ("numpy", "dlpack"):
            raise UsageError(f'output is {output!r}. Give "numpy" or "dlpack".')
        if not isinstance(feeds, Mapping) or feeds.keys() != self._inputs:
            raise self._wrong_names(feeds)
        results = runner.run([feeds[name] for name in self._inputs], output == "dlpack")
        return dict(zip(self._outputs, results, strict=True))

    def close(self) -> None:
        """Gives back the model's threads and memory, once any runs in progress have finished."""
        self._runner = self._shortcut = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError("a model cannot be copied or pickled. Call load() in each process that needs it.")

    def _wrong_names(self, feeds: object) -> UsageError:
        names = list(self._inputs)
        if not isinstance(feeds, Mapping):
            return UsageError(f"run() takes a dict from input names to arrays. The inputs are: {', '.join(names)}.")
        for name in feeds:
            if name not in self._inputs:
                return UsageError(f"the model has no input {name!r}. {suggestion(str(name), names, 'inputs')}")
        missing = next(info for info in self.metadata.inputs if info.name not in feeds)
        return UsageError(f"input {missing.name!r} is missing. Pass a {missing.dtype} array of shape {missing.shape}.")


def load(
    source: str | os.PathLike[str], *, target: str | None = None, threads: int | None = None, device: int | None = None
) -> Model:
    """Load a label's last build, an artifact's folder or archive, or `sha256:...` from the cache.

    `target` defaults to the best that runs here: CUDA, then the CPU, then OpenCL. `threads` is for the CPU, and
    defaults to the usable physical cores. `device` is a GPU's number, as `buildtc devices` prints it.
    """
    if threads is None:
        threads = min(usable_cores(), MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise UsageError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}.")
    if device is not None and (not isinstance(device, Integral) or int(device) < 0):
        raise UsageError(f"device is {device!r}. Give its number, as `buildtc devices` prints it.")
    while True:
        artifact = Artifact(source)
        try:
            return _load(artifact, target, int(threads), None if device is None else int(device))
        except ArtifactError:
            if not artifact.superseded:
                raise


def _load(artifact: Artifact, wanted: str | None, threads: int, device: int | None) -> Model:
    manifest = artifact.manifest()
    if wanted is not None:
        artifact.check_target(manifest, wanted)
    reasons, rejected = [], False
    for kind in _KINDS:
        if targets := [t for t in manifest.targets if t["kind"] == kind and wanted in (None, t["name"])]:
            backend = cast(Backend, importlib.import_module(f"buildtc.runtime.{kind}"))
            for target in sorted(targets, key=backend.preference, reverse=True):
                request = Request(partial(artifact.files, manifest, target["name"]), manifest.mod_name, threads, device)
                try:
                    return Model(target["name"], threads, backend.open_target(target, request))
                except Unfit as reason:
                    reasons.append(f"target {target['name']!r} {reason}")
                    rejected |= isinstance(reason, Rejected)
    reasons += [f"target {name!r} was left out by --target. Build again without it." for name in manifest.omitted]
    raise UnfitError.of(artifact.name, reasons, rejected)
