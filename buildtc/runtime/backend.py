"""What `load` expects of each kind of target. `cpu`, `cuda` and `opencl` are the modules that provide it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from buildtc.errors import ArtifactError, UsageError
from buildtc.runtime.metadata import Metadata, TensorInfo
from buildtc.workspace.root import Workspace, default_cache, find_root

Target = Mapping[str, Any]  # Its entry in the manifest.
# A runner may have a `shortcut`: from feeds to outputs by name, or to None if the feeds need checking or converting.
Shortcut = Callable[[Any], dict[str, Any] | None]


class UnfitError(ArtifactError):
    """The artifact is sound, but no target that was asked for runs on this machine."""

    reasons: Sequence[str] = ()  # One for each target.
    rejected = False  # Whether a driver refused code that its device should run.

    @staticmethod
    def of(artifact: str, reasons: Sequence[str], rejected: bool = False) -> UnfitError:
        error = UnfitError("\n    ".join([f"{artifact} cannot run on this machine:", *reasons]))
        error.reasons, error.rejected = reasons, rejected
        return error


class Unfit(Exception):
    """A target cannot run on this machine. The message finishes a sentence that starts with its name."""


class Rejected(Unfit):
    """The machine has all that the target needs, and yet its code does not compile or load. A test then fails."""


class Request(NamedTuple):
    files: Callable[[], dict[str, memoryview]]  # Maps and checks the target's files.
    mod_name: str
    threads: int
    device: int | None


class Runner(Protocol):
    metadata: Metadata

    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        """The inputs are as the caller gave them, in the metadata's order. `on_device` asks for DLPack outputs."""


class Backend(Protocol):
    def preference(self, target: Target) -> Any:
        """Targets of one kind are tried from the greatest of these down."""

    def open_target(self, target: Target, request: Request) -> Runner:
        """Raises Unfit, before it reads the files if it can."""


def cache_folder() -> str:
    """The workspace's, if the current folder is in one."""
    return Workspace().cache if find_root(os.getcwd()) else default_cache()


def when_dropped(owner: object, release: Callable[..., object], *args: object) -> None:
    """Not at exit, when a daemon thread may still be in the middle of a run."""
    weakref.finalize(owner, release, *args).atexit = False


def check_input(info: TensorInfo, dtype: Any, shape: tuple[int, ...]) -> None:
    if dtype != info.dtype:
        raise UsageError(f"input {info.name!r} is {dtype}, but the model takes {info.dtype}. Convert it with astype.")
    if shape != info.shape:
        raise UsageError(
            f"input {info.name!r} has shape {shape}, but the model was built for {info.shape}. "
            "Pass that shape, or build with other dims or shapes."
        )


def as_array(name: str, value: Any) -> NDArray[Any]:
    """The input with this name, unchecked."""
    try:
        only_dlpack = not hasattr(value, "__array__") and hasattr(value, "__dlpack__")
        return np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise UsageError(f"input {name!r} is not an array in host memory ({error}). Pass a numpy array.") from None


def host_array(info: TensorInfo, value: Any) -> NDArray[Any]:
    """A checked input, contiguous and aligned."""
    array = as_array(info.name, value)
    check_input(info, array.dtype, array.shape)
    if info.dtype == "bool":  # To numpy any byte but 0 is true, and Pillow's masks have 255. Kernels take only 1.
        return array.view(np.uint8).astype(bool, order="C")
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
