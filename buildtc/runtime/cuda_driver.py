"""The CUDA driver: finding a device, calls whose status is always checked, and ownership of what they create."""

from __future__ import annotations

import ctypes
import os
import warnings
from functools import cache
from typing import Any, NamedTuple

from buildtc.artifacts.ptx import Version
from buildtc.errors import BuildtcError
from buildtc.runtime.backend import Unfit

_NAME_BYTES = 256
_AFTER_FORK = "CUDA does not work in a forked child. Start the process with multiprocessing's spawn method."
_FIXES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some of the GPU's memory, or build for smaller sizes.",
    "CUDA_ERROR_NO_DEVICE": "Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_NOT_INITIALIZED": _AFTER_FORK,
}


class DriverError(BuildtcError):
    """A driver call did not succeed."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


class Device(NamedTuple):
    number: int
    handle: Any
    name: str
    chip: Version  # Its compute capability.
    driver: int  # As cuDriverGetVersion counts.

    def __str__(self) -> str:
        return f"CUDA device {self.number} ({self.name}, sm_{self.chip[0]}{self.chip[1]}, CUDA {release(self.driver)})"


def release(driver: int) -> str:
    """12040 is 12.4."""
    return f"{driver // 1000}.{driver % 1000 // 10}"


@cache
def bindings() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")  # Asked first, since importing the bindings takes longer than a whole CPU load.
    except OSError:
        raise Unfit("needs NVIDIA's driver, and this machine has no libcuda.so.1.") from None
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Unfit("needs cuda-bindings. Install buildtc's `cuda` extra.") from None
    return driver


def call(function: str, *args: object) -> Any:
    """What the function writes to its output parameter, if it has one."""
    try:
        status, *results = getattr(bindings(), function)(*args)
    except RuntimeError as error:  # The driver lacks the function.
        raise DriverError(f"{function} failed: {error}. Upgrade NVIDIA's driver.") from None
    if status:
        fix = _FIXES.get(status.name, "Check the GPU and its driver with nvidia-smi.")
        raise DriverError(f"{function} failed with {status.name}. {fix}", status.name)
    return results[0] if results else None


def devices() -> list[Device]:
    """A device's number is its place in this list, as it is in PyTorch."""
    try:
        call("cuInit", 0)
        return [_describe(number) for number in range(call("cuDeviceGetCount"))]
    except DriverError as error:
        raise Unfit(f"needs a working NVIDIA GPU: {error}") from None


def _describe(number: int) -> Device:
    handle, attributes = call("cuDeviceGet", number), bindings().CUdevice_attribute
    name = call("cuDeviceGetName", _NAME_BYTES, handle).partition(b"\0")[0].decode(errors="replace")
    major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    return Device(number, handle, name, (major, minor), call("cuDriverGetVersion"))


class Context:
    """One hold on a device's primary context, which PyTorch uses too, and whatever is created through this hold.

    `with` makes it current on this thread, and then puts back the one that was.
    """

    def __init__(self, device: Device) -> None:
        self.device, self._process = device, os.getpid()
        self._handle = call("cuDevicePrimaryCtxRetain", device.handle)
        self._undo: list[tuple[Any, ...]] = []
        self.parts: dict[object, Context] = {}  # Holds that may end sooner, and that end with this one.

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise BuildtcError(f"the model was loaded before a fork. {_AFTER_FORK}")
        call("cuCtxPushCurrent", self._handle)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")

    def on_close(self, function: str, *args: object) -> None:
        """The last that is asked for is called first."""
        self._undo.append((function, *args))

    def create(self, function: str, destroy: str, *args: object) -> Any:
        handle = call(function, *args)
        self.on_close(destroy, handle)
        return handle

    def allocate(self, size: int) -> int:
        return int(self.create("cuMemAlloc", "cuMemFree", max(size, 1)))  # The driver refuses an empty allocation.

    def close(self) -> None:
        """Call it once. It runs in finalizers, so a failure is a warning, and the rest is still given back."""
        if os.getpid() != self._process:
            return
        while self.parts:
            self.parts.popitem()[1].close()
        if _attempt("cuCtxPushCurrent", self._handle):
            while self._undo:
                _attempt(*self._undo.pop())
            _attempt("cuCtxPopCurrent")
        _attempt("cuDevicePrimaryCtxRelease", self.device.handle)


def _attempt(function: str, *args: object) -> bool:
    try:
        call(function, *args)
    except DriverError as error:
        warnings.warn(f"buildtc could not give back a GPU resource: {error}", RuntimeWarning, stacklevel=1)
        return False
    return True
