"""`load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from buildtc.artifacts.cpu_abi import MAX_THREADS
from buildtc.artifacts.manifest import METADATA, WEIGHTS, library_name
from buildtc.errors import ArtifactError, UsageError, suggestion
from buildtc.runtime.artifact import Artifact
from buildtc.runtime.cores import usable_cores
from buildtc.runtime.cpu import CpuRunner, Library, wrong_architecture
from buildtc.runtime.metadata import Metadata, TensorInfo, parse_metadata


class Model:
    """A loaded model. It is safe to use from several threads at once, and after a fork."""

    def __init__(self, target: str, threads: int, metadata: Metadata, runner: CpuRunner) -> None:
        self.target, self.threads, self.metadata = target, threads, metadata
        self._runner: CpuRunner | None = runner
        self._names = {info.name for info in metadata.inputs}

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """From the ONNX file's input names to arrays. Returns new arrays, by its output names."""
        runner = self._runner
        if runner is None:
            raise UsageError("the model is closed. Load it again.")
        if not isinstance(feeds, Mapping) or feeds.keys() != self._names:
            raise self._wrong_names(feeds)
        inputs = [_checked(info, feeds[info.name]) for info in self.metadata.inputs]
        outputs = {info.name: np.empty(info.shape, info.dtype) for info in self.metadata.outputs}
        runner.run([*inputs, *outputs.values()])
        return outputs

    def close(self) -> None:
        """Gives back the model's threads and memory, once any runs in progress have finished."""
        self._runner = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wrong_names(self, feeds: object) -> UsageError:
        names = [info.name for info in self.metadata.inputs]
        if not isinstance(feeds, Mapping):
            return UsageError(f"run() takes a dict from input names to arrays. The inputs are: {', '.join(names)}.")
        for name in feeds:
            if name not in self._names:
                return UsageError(f"the model has no input {name!r}. {suggestion(str(name), names, 'inputs')}")
        missing = next(info for info in self.metadata.inputs if info.name not in feeds)
        return UsageError(f"input {missing.name!r} is missing. Pass a {missing.dtype} array of shape {missing.shape}.")


def _checked(info: TensorInfo, value: ArrayLike) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype != info.dtype:
        raise UsageError(
            f"input {info.name!r} is {array.dtype}, but the model takes {info.dtype}. Convert it with astype."
        )
    if array.shape != info.shape:
        raise UsageError(
            f"input {info.name!r} has shape {array.shape}, but the model was built for {info.shape}. "
            "Pass that shape, or build with other dims or shapes."
        )
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def load(source: str | os.PathLike[str], *, target: str | None = None, threads: int | None = None) -> Model:
    """Load a label's last build, an artifact's folder, or `sha256:...` from the cache.

    `target` defaults to the one that makes the most of this CPU, and `threads` to the usable physical cores.
    """
    if threads is None:
        threads = min(usable_cores(), MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise UsageError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}.")
    while True:
        artifact = Artifact(source)
        try:
            return _load(artifact, target, int(threads))
        except ArtifactError:
            if not artifact.superseded:
                raise


def _load(artifact: Artifact, wanted: str | None, threads: int) -> Model:
    manifest = artifact.manifest()
    names = [target["name"] for target in manifest.targets]
    if wanted is not None and wanted not in names:
        raise UsageError(f"{artifact.name} has no target {wanted!r}. {suggestion(str(wanted), names, 'targets')}")
    needs = []
    candidates = [target for target in manifest.targets if wanted in (None, target["name"])]
    for target in sorted(candidates, key=lambda target: -len(target["features"])):
        if wrong_architecture(target):
            needs.append(f"target {target['name']!r} is for {target['triple']}")
            continue
        files = artifact.files(manifest, target["name"])
        library = Library(files[library_name(manifest.mod_name)], manifest.mod_name)
        if missing := library.missing(target["features"]):
            needs.append(f"target {target['name']!r} needs {', '.join(missing)}, which this CPU lacks")
            continue
        metadata = parse_metadata(files[METADATA])
        tensors, workspace_bytes = (
            len(metadata.inputs + metadata.outputs),
            metadata.workspace_pools[0].shape[0],
        )
        return Model(
            target["name"],
            threads,
            metadata,
            CpuRunner(library, files[WEIGHTS], tensors, workspace_bytes, threads),
        )
    raise ArtifactError(
        f"{artifact.name} cannot run on this machine: {'; '.join(needs)}. "
        'Build it here, or add a target that this CPU has, such as cpu_target(cpu = "x86-64-v2").'
    )
