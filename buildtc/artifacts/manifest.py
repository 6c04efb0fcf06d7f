"""manifest.msgpack: an artifact's targets and files. Its SHA-256 names the artifact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgpack

from buildtc.artifacts.blobs import Blob, checksum
from buildtc.errors import ArtifactError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = 2  # The latest. It adds 16-bit tensors, and an artifact without a precision stays at 1.
MANIFEST = "manifest.msgpack"
MAX_MANIFEST_BYTES = 16 << 20
GRAPH = "graph.json"
METADATA = "metadata.json"
WEIGHTS = "weights.bin"
PTX, CUBIN = "kernels.ptx", "kernels.cubin"
OPENCL_SOURCE, OPENCL_BINARY = "kernels.cl", "kernels.clbin"


def library_name(mod_name: str) -> str:
    return f"lib{mod_name}.so"


def header_name(mod_name: str) -> str:
    return f"{mod_name}.h"


class Manifest:
    """Each target has a `name`, a `kind` and what that kind needs. `files` goes by path within the artifact.
    `omitted` names the declared targets that `--target` left out."""

    def __init__(
        self, mod_name: str, targets: Sequence[Mapping[str, Any]], omitted: Sequence[str], files: Mapping[str, Blob]
    ) -> None:
        self.mod_name, self.targets, self.omitted, self.files = mod_name, targets, omitted, files

    def encode(self) -> bytes:
        files = {path: blob._asdict() for path, blob in sorted(self.files.items())}
        needed = FORMAT if any("precision" in target for target in self.targets) else 1
        record = {"format": needed, "mod_name": self.mod_name, "targets": self.targets}
        record |= {"omitted": self.omitted, "files": files}
        return bytes(msgpack.packb({**record, "checksum": checksum(msgpack.packb(record))}))

    @staticmethod
    def decode(content: bytes | memoryview) -> Manifest:
        """Raises ValueError if any byte is not as it was written."""
        try:
            record = msgpack.unpackb(content)
            if record["format"] > FORMAT:
                raise ArtifactError(
                    f"the artifact has format {record['format']}, and this loader reads up to {FORMAT}. "
                    "Upgrade buildtc."
                )
            files = {path: Blob(**fields) for path, fields in record["files"].items()}
            for path, blob in files.items():
                if list(map(type, blob)) != [str, int, str] or blob.size < 0 or {"", ".", ".."} & set(path.split("/")):
                    raise ValueError(f"the entry of {path} is malformed")
            manifest = Manifest(record["mod_name"], record["targets"], record["omitted"], files)
            if manifest.encode() != content:
                raise ValueError("the checksum does not match")
        except (KeyError, TypeError, AttributeError, msgpack.UnpackException) as error:
            raise ValueError(error) from error
        return manifest
