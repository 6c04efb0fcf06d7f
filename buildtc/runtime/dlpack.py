"""DLPack for CUDA memory: reads other libraries' arrays in place, and lends ours to them.

Both ways use the unversioned capsule, which every producer and consumer knows.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from buildtc.errors import UsageError
from buildtc.runtime.backend import check_input
from buildtc.runtime.metadata import TensorInfo

CUDA = 2  # DLPack's number for the kind of device.
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(ctypes.Structure):
    """DLTensor, with which the structure in a capsule starts."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> str:
        name = _TYPE_CODES.get(self.code, f"DLPack type {self.code} of width ")
        return name + (str(self.bits) if name != "bool" else "") + (f"x{self.lanes}" if self.lanes != 1 else "")

    @property
    def contiguous(self) -> bool:
        """The stride of a dimension of one element means nothing, and producers differ on it."""
        step = 1
        for dim in reversed(range(self.ndim if self.strides else 0)):
            if self.shape[dim] > 1 and self.strides[dim] != step:
                return False
            step *= self.shape[dim]
        return True


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def cuda_device_of(value: Any) -> int | None:
    """The number of the CUDA device that an array is on, if it is on one."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, number = value.__dlpack_device__()
    return int(number) if kind == CUDA else None


def borrow(info: TensorInfo, value: Any, stream: int) -> tuple[int, object]:
    """The address of a checked input, and what keeps it valid. Work put on `stream` from now on sees its values."""
    try:
        capsule = value.__dlpack__(stream=stream)  # It is never marked as used, so dropping it ends the loan.
        tensor = _tensor_in(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"input {info.name!r} cannot be read through DLPack ({error}). Pass a plain array.") from None
    check_input(info, tensor.dtype, tuple(tensor.shape[: tensor.ndim]))
    if not tensor.contiguous and 0 not in info.shape:
        raise UsageError(
            f"input {info.name!r} is on the GPU with strides {tuple(tensor.strides[: tensor.ndim])}. "
            "Make it contiguous, as with PyTorch's contiguous()."
        )
    return tensor.data + tensor.byte_offset, capsule


class DeviceArray:
    """A finished result in GPU memory, for another library's `from_dlpack`. Each borrower keeps it alive."""

    def __init__(self, info: TensorInfo, address: int, device: int) -> None:
        self.shape, self.dtype = info.shape, np.dtype(info.dtype)
        self._address, self._device = address, device

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """The values are complete, so no stream has anything to wait for."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"this array is on CUDA device {self._device}. Take it as it is, and then copy it.")
        # numpy makes the capsule, and never reads the memory. Its deleter is C, so unlike a ctypes callback it is
        # safe while an exception is in flight, and at exit.
        layout = {"version": 3, "data": (self._address, False), "shape": self.shape, "typestr": self.dtype.str}
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self)).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"this array is on CUDA device {self._device}, for from_dlpack")
