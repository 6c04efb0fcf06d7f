"""A simplified ONNX graph as PyTorch calls, one for each node. Under a CUDA graph the interpreting costs nothing."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch.nn import functional

from bench.gpu.folder import Prepared
from bench.processes import Failure

Tensor = Any


def _padded(x: Tensor, pads: Sequence[int], fill: float, auto_pad: bytes) -> tuple[Tensor, Sequence[int]]:
    """PyTorch pads both sides alike, so only uneven padding needs a step of its own."""
    if auto_pad != b"NOTSET":
        raise Failure("auto_pad has no translation to PyTorch")
    return (x, pads[:2]) if pads[:2] == pads[2:] else (_pad(x, pads, fill), (0, 0))


def _pad(x: Tensor, pads: Sequence[int], fill: float = 0, mode: bytes = b"constant") -> Tensor:
    sides = len(pads) // 2
    return functional.pad(x, [n for dim in reversed(range(sides)) for n in pads[dim::sides]], mode.decode(), fill)


def _conv(x: Tensor, weight: Tensor, bias: Tensor = None, **a: Any) -> Tensor:
    x, pads = _padded(x, a.get("pads", [0] * 4), 0, a.get("auto_pad", b"NOTSET"))
    return functional.conv2d(x, weight, bias, a.get("strides", 1), pads, a.get("dilations", 1), a.get("group", 1))


def _max_pool(x: Tensor, **a: Any) -> Tensor:
    x, pads = _padded(x, a.get("pads", [0] * 4), -torch.inf, a.get("auto_pad", b"NOTSET"))
    strides, dilations = a.get("strides", 1), a.get("dilations", 1)
    return functional.max_pool2d(x, a["kernel_shape"], strides, pads, dilations, bool(a.get("ceil_mode")))


def _gemm(x: Tensor, y: Tensor, bias: Tensor = None, **a: Any) -> Tensor:
    x, y = x.T if a.get("transA") else x, y.T if a.get("transB") else y
    if bias is None:
        return x @ y * a.get("alpha", 1)
    return torch.addmm(bias, x, y, alpha=a.get("alpha", 1), beta=a.get("beta", 1))


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return functional.hardsigmoid(x) if abs(alpha - 1 / 6) + abs(beta - 0.5) < 1e-7 else (x * alpha + beta).clamp(0, 1)


def _reshape(x: Tensor, shape: Sequence[int], allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[dim] for dim, size in enumerate(shape)])


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    index = [slice(None)] * x.ndim
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        index[axes[number] if axes else number] = slice(start, end, steps[number] if steps else 1)
    return x[tuple(index)]


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda x, y: x + y,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Div": lambda x, y: x / y,
    "Flatten": lambda x, axis=1: x.reshape(prod(x.shape[:axis]), -1),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": functional.hardswish,
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "Mul": lambda x, y: x * y,
    "Pad": _pad,
    "ReduceMean": lambda x, axes=None, keepdims=1, **_: x.mean(axes, keepdim=bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Sub": lambda x, y: x - y,
    "Transpose": lambda x, perm: x.permute(perm),
}


class TorchModel:
    def __init__(self, prepared: Prepared, device: str, channels_last: bool) -> None:
        if unknown := {node.op_type for node in prepared.nodes} - set(OPERATORS):
            raise Failure(f"no translation to PyTorch for {', '.join(sorted(unknown))}")
        self._nodes, self._outputs = prepared.nodes, list(prepared.cases[0][1])
        self._device, self._channels_last = device, channels_last
        # Shapes and scalars stay on the host, as they are in a model written for PyTorch.
        self._constants = {
            name: self.place(array) if array.ndim and array.dtype.kind == "f" else array.tolist()
            for name, array in prepared.constants.items()
        }

    def place(self, array: Any) -> Tensor:
        tensor = torch.tensor(array, device=self._device)
        return tensor.to(memory_format=torch.channels_last) if self._channels_last and tensor.ndim == 4 else tensor

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = {"": None, **self._constants, **inputs}
        last_use = {name: node for node in self._nodes for name in node.inputs if name and name not in self._outputs}
        for node in self._nodes:
            values[node.output] = OPERATORS[node.op_type](*(values[name] for name in node.inputs), **node.attributes)
            for name in set(node.inputs):  # Reused memory stays in the GPU's cache.
                if last_use.get(name) is node:
                    del values[name]
        return {name: values[name] for name in self._outputs}
