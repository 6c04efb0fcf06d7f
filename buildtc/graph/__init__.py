"""From an ONNX file to kernel specs, a memory plan and a weight recipe."""
