"""The GPU benchmarks, and the tests that need a real NVIDIA GPU."""
