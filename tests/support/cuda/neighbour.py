"""Another library on the same GPU, as PyTorch is. It follows dlpack.h by itself, with none of the loader's code."""

import ctypes
import struct
from ctypes import c_char_p, c_int, c_void_p, py_object

import numpy as np

_MANAGED = struct.Struct("<QiiiBBHQQQQQ")  # DLManagedTensor.
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_name_capsule = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_OFFSET = 12  # Not a multiple of 16, as with a slice of a tensor.


class Neighbour:
    """While it is open, its device's primary context is current on this thread."""

    def __init__(self, driver, device=0):
        self.driver, self.device, self._allocations = driver, device, []

    def __enter__(self):
        self.driver.cuCtxPushCurrent(self.driver.cuDevicePrimaryCtxRetain(self.device))
        self.stream = self.driver.cuStreamCreate(1)
        return self

    def __exit__(self, *_):
        self.driver.cuStreamDestroy(self.stream)
        for address in self._allocations:
            self.driver.cuMemFree(address)
        assert self.driver.cuCtxPopCurrent() == self.device + 1
        self.driver.cuDevicePrimaryCtxRelease(self.device)

    def array(self, values, strides=None):
        """Its values are still on their way, on the neighbour's stream."""
        self._allocations.append(self.driver.cuMemAlloc(_OFFSET + values.nbytes))
        self.driver.cuMemcpyHtoDAsync(self._allocations[-1] + _OFFSET, values.ctypes.data, values.nbytes, self.stream)
        return _Array(self, self._allocations[-1], values, strides)

    def take(self, array):
        """As from_dlpack does. Returns host memory, which a queued copy will fill, and the call that lets go."""
        capsule = array.__dlpack__(stream=self.stream, max_version=(1, 0))
        managed = _open_capsule(capsule, b"dltensor")
        _name_capsule(capsule, b"used_dltensor")
        data, *device, ndim, code, bits, lanes, shape, strides, offset, _, deleter = _MANAGED.unpack(
            ctypes.string_at(managed, _MANAGED.size)
        )
        assert tuple(device) == array.__dlpack_device__() == (2, self.device)
        assert (code, bits, lanes) == (2, 32, 1)
        values = np.zeros((ctypes.c_int64 * ndim).from_address(shape)[:], np.float32)
        assert not strides or [4 * s for s in (ctypes.c_int64 * ndim).from_address(strides)] == list(values.strides)
        self.driver.cuMemcpyDtoHAsync(values.ctypes.data, data + offset, values.nbytes, self.stream)
        return values, lambda: ctypes.CFUNCTYPE(None, c_void_p)(deleter)(managed)


class _Array:
    def __init__(self, owner, address, values, strides):
        self._owner, self._values = owner, values
        self._shape, self._strides = np.array(values.shape), strides and np.array(strides)
        kind = ({"i": 0, "f": 2}[values.dtype.kind], values.itemsize * 8, 1)
        layout = (self._shape.ctypes.data, self._strides.ctypes.data if strides else 0, _OFFSET)
        managed = _MANAGED.pack(address, *self.__dlpack_device__(), values.ndim, *kind, *layout, 0, 0)
        self._managed = ctypes.create_string_buffer(managed)

    def __dlpack_device__(self):
        return 2, self._owner.device

    def __dlpack__(self, *, stream=None):
        """Makes the consumer's stream wait for ours."""
        self._owner.driver.order(self._owner.stream, stream)
        return _new_capsule(self._managed, b"dltensor", None)
