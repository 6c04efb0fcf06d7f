"""Writes MobileNetV2 as an ONNX file, from timm's `mobilenetv2_100` weights or from a seed.

It needs only numpy and onnx. Batch norms stay unfolded, and the same arguments give the same bytes.
"""

import argparse
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[np.float32]
Shape = tuple[int, ...]

# Each stage's expansion factor, output channels, number of blocks, and first block's stride.
STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
CLASSES = 1000
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")  # in the order of ONNX's inputs


@dataclass(frozen=True)
class Value:
    """An activation. `mean` and `variance` are rough figures for an input of unit variance."""

    name: str
    channels: int
    mean: float = 0.0
    variance: float = 1.0


class Weights(Protocol):
    def tensor(self, name: str, shape: Shape) -> Array:
        """The weights or bias that timm calls `name`."""

    def norm(self, name: str, kernel: Array, source: Value) -> list[Array]:
        """NORM_PARTS of the batch norm that follows the convolution of `source` with `kernel`."""


class Pretrained:
    """Weights from a safetensors file: an 8-byte length, a JSON index of that length, then raw data."""

    def __init__(self, path: Path) -> None:
        content = path.read_bytes()
        data_start = 8 + int.from_bytes(content[:8], "little")
        self._index = json.loads(content[8:data_start])
        self._data = content[data_start:]

    def tensor(self, name: str, shape: Shape) -> Array:
        entry = self._index.get(name)
        if entry is None or entry["dtype"] != "F32" or tuple(entry["shape"]) != shape:
            raise SystemExit(f"the weights are not mobilenetv2_100's: no float32 {name} of shape {shape}")
        start, end = entry["data_offsets"]
        return np.frombuffer(self._data[start:end], "<f4").reshape(shape)

    def norm(self, name: str, kernel: Array, source: Value) -> list[Array]:
        return [self.tensor(f"{name}.{part}", kernel.shape[:1]) for part in NORM_PARTS]


class Seeded:
    """Random weights, with batch norms that roughly standardise their inputs, as trained ones do.

    Arbitrary statistics would let each channel's offset swamp the signal, and every picture would give the
    same output. Only uniform draws and exactly rounded sums are used, so no machine's maths library shows.
    """

    def __init__(self, seed: int) -> None:
        self._random = np.random.RandomState(seed)  # unlike Generator's, its stream is fixed for good

    def tensor(self, name: str, shape: Shape) -> Array:
        bound = math.sqrt(3 / math.prod(shape[1:])) if len(shape) > 1 else 0.05
        return self._uniform(-bound, bound, shape)

    def norm(self, name: str, kernel: Array, source: Value) -> list[Array]:
        shape = kernel.shape[:1]
        filters = kernel.reshape(len(kernel), -1)
        return [
            self._uniform(0.8, 1.2, shape),
            self._uniform(-0.1, 0.1, shape),
            _row_sums(filters) * np.float32(source.mean),
            _row_sums(filters * filters) * np.float32(source.variance),
        ]

    def _uniform(self, low: float, high: float, shape: Shape) -> Array:
        return (low + (high - low) * self._random.random_sample(shape)).astype(np.float32)


def _row_sums(rows: Array) -> Array:
    return np.array([math.fsum(row) for row in rows.tolist()], np.float32)


@dataclass
class Network:
    """The graph so far. Nodes and weights carry timm's names."""

    weights: Weights
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)

    def constant(self, name: str, values: Array) -> str:
        self.constants[name] = values
        return name

    def weight(self, name: str, shape: Shape) -> str:
        return self.constant(name, self.weights.tensor(name, shape))

    def node(self, operator: str, name: str, inputs: list[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv_norm(
        self, source: Value, conv: str, norm: str, channels: int, size: int, stride: int = 1, groups: int = 1
    ) -> Value:
        kernel = self.weight(f"{conv}.weight", (channels, source.channels // groups, size, size))
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        self.node("Conv", conv, [source.name, kernel], group=groups, **window)
        parts = zip(NORM_PARTS, self.weights.norm(norm, self.constants[kernel], source), strict=True)
        statistics = [self.constant(f"{norm}.{part}", values) for part, values in parts]
        return Value(self.node("BatchNormalization", norm, [conv, *statistics], epsilon=1e-5), channels)

    def relu6(self, source: Value) -> Value:
        low = self.constant("zero", np.array(0, np.float32))
        high = self.constant("six", np.array(6, np.float32))
        clipped = self.node("Clip", f"{source.name}.act", [source.name, low, high])
        return Value(clipped, source.channels, mean=0.4, variance=0.34)  # a rectified unit normal's

    def block(self, source: Value, name: str, expansion: int, channels: int, stride: int) -> Value:
        """An inverted residual: widen (unless `expansion` is 1), filter each channel, narrow."""
        wide = source.channels * expansion
        norms = (f"{name}.bn{number}" for number in (1, 2, 3))
        value, narrowing = source, f"{name}.conv_pw"
        if expansion != 1:
            value = self.relu6(self.conv_norm(value, f"{name}.conv_pw", next(norms), wide, 1))
            narrowing = f"{name}.conv_pwl"
        value = self.relu6(self.conv_norm(value, f"{name}.conv_dw", next(norms), wide, 3, stride, wide))
        value = self.conv_norm(value, narrowing, next(norms), channels, 1)
        if stride != 1 or channels != source.channels:
            return value
        total = self.node("Add", f"{name}.add", [value.name, source.name])
        return Value(total, channels, variance=value.variance + source.variance)


def mobilenet_v2(weights: Weights) -> onnx.ModelProto:
    net = Network(weights)
    value = net.relu6(net.conv_norm(Value("input", 3), "conv_stem", "bn1", 32, 3, stride=2))
    for stage, (expansion, channels, blocks, stride) in enumerate(STAGES):
        for block in range(blocks):
            name = f"blocks.{stage}.{block}"
            value = net.block(value, name, expansion, channels, stride if block == 0 else 1)
    value = net.relu6(net.conv_norm(value, "conv_head", "bn2", 1280, 1))
    pooled = net.node("GlobalAveragePool", "global_pool", [value.name])
    features = net.node("Flatten", "flatten", [pooled])
    matrix = net.weight("classifier.weight", (CLASSES, value.channels))
    bias = net.weight("classifier.bias", (CLASSES,))
    net.nodes.append(helper.make_node("Gemm", [features, matrix, bias], ["output"], "classifier", transB=1))

    graph = helper.make_graph(
        net.nodes,
        "mobilenet_v2",
        [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, [1, CLASSES])],
        [numpy_helper.from_array(values, name) for name, values in net.constants.items()],
    )
    # Left out, both versions would follow the installed onnx.
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--weights", type=Path, help="model.safetensors of timm's mobilenetv2_100")
    source.add_argument("--seed", type=int, help="make the weights up from this seed")
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    args = parser.parse_args()
    weights = Pretrained(args.weights) if args.weights else Seeded(args.seed)
    args.output.write_bytes(mobilenet_v2(weights).SerializeToString(deterministic=True))


if __name__ == "__main__":
    main()
