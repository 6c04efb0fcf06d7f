"""Finds an artifact by label, folder or digest, and hands out its files only after checking them."""

from __future__ import annotations

import os
import re

from buildtc.artifacts.blobs import blob_path, map_file, sha256, touch
from buildtc.artifacts.manifest import MANIFEST, Manifest
from buildtc.errors import ArtifactError, UsageError
from buildtc.workspace.labels import OUT, parse_label
from buildtc.workspace.root import Workspace, default_cache, find_root

_DIGEST_PREFIX = "sha256:"


class Artifact:
    """One version of an artifact. A link is followed once, so a rebuild cannot mix two versions."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self._digest = self._folder = self._link = ""
        if isinstance(source, str) and source.startswith(_DIGEST_PREFIX):
            self._digest = source.removeprefix(_DIGEST_PREFIX).lower()
            if not re.fullmatch("[0-9a-f]{64}", self._digest):
                raise UsageError(f"{source!r} is not a digest. One has 64 hexadecimal digits after {_DIGEST_PREFIX}")
            self._cache = Workspace().cache if find_root(os.getcwd()) else default_cache()
            self._fix = f"Build the model that has this digest, with the cache at {self._cache}."
            return
        self._link, self._fix = self.name, "Build it again, or copy it again with `cp -rL`."
        if isinstance(source, str) and source.startswith(("//", ":")):
            workspace = Workspace()
            label = parse_label(source, workspace.current_package)
            self._link, self._fix = workspace.path(OUT, label.path), f"Run `buildtc build {label}`."
        self._folder = os.path.realpath(self._link)

    @property
    def superseded(self) -> bool:
        """Whether a build has replaced this version, and so may be deleting its files."""
        return bool(self._link) and os.path.realpath(self._link) != self._folder

    def manifest(self) -> Manifest:
        try:
            content = map_file(self._path(MANIFEST, self._digest))
        except OSError as error:
            raise ArtifactError(f"{self.name}: no artifact: {error.filename}: {error.strerror}. {self._fix}") from None
        try:
            if self._digest and sha256(content) != self._digest:
                raise ValueError("the digest does not match")
            return Manifest.decode(content)
        except ValueError:
            raise self._damaged(MANIFEST, "does not match its checksum") from None
        except ArtifactError as error:
            raise ArtifactError(f"{self.name}: {error}") from None

    def files(self, manifest: Manifest, target: str) -> dict[str, memoryview]:
        """Every file of a target, by name, mapped into memory."""
        files = {}
        for path, blob in manifest.files.items():
            folder, _, name = path.partition("/")
            if folder == target:
                try:
                    files[name] = map_file(self._path(path, blob.digest))
                except OSError as error:
                    raise self._damaged(path, f"cannot be read ({error.strerror})") from None
                if not blob.describes(files[name]):
                    raise self._damaged(path, "does not match its checksum")
        return files

    def _path(self, path: str, digest: str) -> str:
        if not self._digest:
            return os.path.join(self._folder, path)
        touch(blob := blob_path(self._cache, digest))  # Clean-up keeps what is being loaded.
        return blob

    def _damaged(self, path: str, cause: str) -> ArtifactError:
        return ArtifactError(f"{self.name}: the artifact is damaged: {path} {cause}. {self._fix}")
