"""Bazel for model kernels. Programs that run a built model import `buildtc.runtime`."""
