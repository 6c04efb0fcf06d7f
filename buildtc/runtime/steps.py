"""Runs a model one kernel at a time, to time each or to read what it wrote. `load` does not import this."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from buildtc.runtime.launches import Storage
from buildtc.runtime.model import Model

Bytes = NDArray[np.uint8]


class Stepper(Protocol):
    """One inference in progress. On a GPU it uses the model's own memory, so nothing else may run meanwhile."""

    def run(self, step: int) -> float:
        """The seconds that it took. The steps before it must have run, and it has ended when this returns."""

    def read(self, number: int, block: Storage) -> Bytes:
        """The memory of a storage id. An image has a row for each of its own."""


class DeviceStepper(Stepper, Protocol):
    lanes: int  # Of the float32 vectors that keep the device busy.

    def timer(self, code: str, kernel: str, threads: int) -> Callable[[int], float]:
        """For PTX or OpenCL C that is no part of the model, and whose one operand has a vector for each thread.
        The result launches that many groups, and gives the seconds."""


def stepper_of(model: Model, kind: str, feeds: Mapping[str, Any]) -> Stepper:
    made = cast(Any, model.runner).stepper([feeds[info.name] for info in model.metadata.inputs])
    return _HostStepper(*made) if kind == "cpu" else cast(Stepper, made)


class _HostStepper:
    def __init__(self, run_step: Callable[[int], None], arguments: Sequence[Bytes]) -> None:
        self._run_step, self._arguments = run_step, arguments

    def run(self, step: int) -> float:
        start = time.perf_counter()
        self._run_step(step)
        return time.perf_counter() - start

    def read(self, number: int, block: Storage) -> Bytes:
        return self._arguments[block.argument][block.byte_offset :][: block.size]
