"""Launches kernels that were retargeted to the host."""

import ctypes
from math import prod

import numpy as np

from buildtc.runtime.launches import read_graph
from buildtc.runtime.metadata import parse_metadata
from buildtc.runtime.signature import Signature

ALIGNMENT = 256  # Of what cuMemAlloc returns.


class KernelFault(Exception):
    pass


class Kernel:
    def __init__(self, library, name):
        self.name, self._launch = name, library.launch
        self._launch.restype = ctypes.c_char_p
        self._record = (ctypes.c_uint64 * 4).in_dll(library, f"{name}_kernel")
        *_, self.shared_bytes, self.parameters = self._record
        self.takes_step = ctypes.c_uint64.in_dll(library, f"{name}_takes_step").value  # As its last parameter.

    def launch(self, blocks, threads, pointers, bounds):
        """`bounds` has the start and end of the memory that each pointer may reach."""
        assert len(pointers) == len(bounds) == self.parameters
        pointers, bounds = np.array(pointers, np.uint64), np.array(bounds, np.uint64)
        if fault := self._launch(self._record, blocks, threads, pointers.ctypes, bounds.ctypes):
            raise KernelFault(f"{self.name}: {fault.decode()}")


def poisoned(size):
    """Aligned bytes that read as NaNs."""
    memory = np.full(size + ALIGNMENT, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


class HostModel:
    """A PTX target's folder, run with no loader and no driver. Each kernel is held to its own operands."""

    def __init__(self, folder, library):
        self._library = ctypes.CDLL(library)
        self.metadata = metadata = parse_metadata((folder / "metadata.json").read_bytes())
        self._storage, self._launches = read_graph((folder / "graph.json").read_bytes())
        self._signature = Signature(metadata, (folder / "graph.json").read_bytes())
        weights = np.fromfile(folder / "weights.bin", np.uint8)
        self._inputs, self._outputs = (
            {info.name: self._array(info) for info in infos} for infos in (metadata.inputs, metadata.outputs)
        )
        self._pools = [poisoned(weights.size), self._array(metadata.workspace_pools[0])]
        self._pools[0][:] = weights

    @staticmethod
    def _array(info):
        return poisoned(np.empty(info.shape, info.dtype).nbytes).view(info.dtype).reshape(info.shape)

    def run(self, feeds):
        sizes = self._signature.sizes([feeds[name] for name in self._inputs])
        words = np.array([0, *sizes.dims.values()], np.int32)
        for name, array in self._inputs.items():
            array.reshape(-1)[: np.size(feeds[name])] = np.ravel(feeds[name])
        arguments = [*self._inputs.values(), *self._outputs.values(), *self._pools]
        bounds = []
        for block in self._storage:
            argument = arguments[block.argument]
            assert block.byte_offset + block.size <= argument.nbytes
            start = argument.ctypes.data + block.byte_offset
            bounds.append((start, start + block.size))
        for step, launch in enumerate(self._launches, 1):
            kernel, operands = Kernel(self._library, launch.kernel), [bounds[number] for number in launch.operands]
            operands += [(words.ctypes.data, words.ctypes.data + words.nbytes), (step, step)] * launch.context
            if groups := launch.groups.evaluate(sizes.dims):
                kernel.launch(groups, launch.threads, [start for start, _ in operands], operands)
                assert kernel.shared_bytes == launch.shared_bytes
        if words[0]:
            raise self._signature.bad_index(int(words[0]) - 1)
        flat = {name: array.reshape(-1) for name, array in self._outputs.items()}
        return {info.name: flat[info.name][: prod(info.shape)].reshape(info.shape).copy() for info in sizes.outputs}
