"""What ONNX Runtime says of a model."""

from pathlib import Path

import onnxruntime

from bench.engine import Arrays, open_onnxruntime


def outputs(model: Path, feeds: Arrays) -> Arrays:
    return open_onnxruntime(str(model), feeds, 1)[1]()


def simplify(model: Path, destination: Path) -> None:
    """Folds constants and batch norms, and leaves only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(destination)
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
