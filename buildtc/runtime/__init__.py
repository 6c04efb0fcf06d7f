"""The loader: runs a built model, with numpy, msgpack and xxhash and none of the compiler."""

from buildtc.errors import ArtifactError, BuildtcError, UsageError
from buildtc.runtime.backend import UnfitError
from buildtc.runtime.metadata import ConstantInfo, Metadata, TensorInfo
from buildtc.runtime.model import Model, load

__all__ = [
    "ArtifactError",
    "BuildtcError",
    "ConstantInfo",
    "Metadata",
    "Model",
    "TensorInfo",
    "UnfitError",
    "UsageError",
    "load",
]
