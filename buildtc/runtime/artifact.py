"""Finds an artifact by label, folder, archive or digest, and hands out its files only after checking them."""

from __future__ import annotations

import mmap
import os
import re

from buildtc.artifacts import archive
from buildtc.artifacts.blobs import Blob, blob_path, map_file, sha256, touch
from buildtc.artifacts.manifest import MANIFEST, Manifest
from buildtc.errors import ArtifactError, UsageError, suggestion
from buildtc.runtime.backend import cache_folder
from buildtc.workspace.labels import OUT, parse_label
from buildtc.workspace.root import Workspace

_DIGEST_PREFIX = "sha256:"


class Artifact:
    """One version of an artifact. A link is followed once, so a rebuild cannot mix two versions."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
        if not self.name or "\0" in self.name:
            raise UsageError(f"{source!r:.80} names no artifact. Give a label, a folder, an archive or a digest.")
        self._digest = self._folder = self._link = ""
        self._members: dict[Blob, memoryview] | None = None  # Of an archive.
        if isinstance(source, str) and source.startswith(_DIGEST_PREFIX):
            self._digest = source.removeprefix(_DIGEST_PREFIX).lower()
            if not re.fullmatch("[0-9a-f]{64}", self._digest):
                raise UsageError(f"{source!r} is not a digest. One has 64 hexadecimal digits after {_DIGEST_PREFIX}")
            self._cache = cache_folder()
            self._fix = f"Build the model that has this digest, with the cache at {self._cache}."
            return
        self._link, self._fix = self.name, "Build it again, or copy it again with `cp -rL`."
        if isinstance(source, str) and source.startswith(("//", ":")):
            workspace = Workspace()
            label = parse_label(source, workspace.current_package)
            self._link, self._fix = workspace.path(OUT, label.path), f"Run `buildtc build {label}`."
        elif os.path.isfile(source):
            self._fix = "Write it again with `buildtc export`, or copy it again."
        elif os.path.isfile(os.path.join(source, os.pardir, MANIFEST)):
            self._fix = "Give the folder above it, which holds all the targets."
        self._folder = os.path.realpath(self._link)

    @property
    def place(self) -> str:
        """The real path of its folder or archive. Empty for one in the cache."""
        return self._folder

    @property
    def superseded(self) -> bool:
        """Whether a build has replaced this version, and so may be deleting its files."""
        return bool(self._link) and os.path.realpath(self._link) != self._folder

    def manifest(self) -> Manifest:
        try:
            if os.path.isfile(self._folder):
                return self._open_archive()
            return self._decode(map_file(self._path(MANIFEST, self._digest)))
        except OSError as error:
            absent = self._link == self.name and not os.path.exists(self.name)
            cause = error.strerror if absent or not error.filename else f"{error.filename}: {error.strerror}"
            raise ArtifactError(f"{self.name}: no artifact: {cause}. {self._fix}") from None

    def check_target(self, manifest: Manifest, name: str) -> None:
        names = [target["name"] for target in manifest.targets]
        if name in manifest.omitted:
            raise ArtifactError(f"{self.name}: target {name!r} was left out by --target. Build again without it.")
        if name not in names:
            raise UsageError(f"{self.name} has no target {name!r}. {suggestion(str(name), names, 'targets')}")

    def files(self, manifest: Manifest, target: str) -> dict[str, memoryview]:
        """Every file of a target, by name, mapped into memory."""
        paths = {path.rpartition("/"): path for path in manifest.files}
        return {name: self.file(manifest, path) for (folder, _, name), path in paths.items() if folder == target}

    def file(self, manifest: Manifest, path: str) -> memoryview:
        blob = manifest.files[path]
        try:
            content = map_file(self._path(path, blob.digest)) if self._members is None else self._members[blob]
        except OSError as error:
            raise self._damaged(path, f"cannot be read ({error.strerror})") from None
        if not blob.describes(content):
            raise self._damaged(path, "does not match its checksum")
        return content

    def _decode(self, content: memoryview) -> Manifest:
        try:
            if self._digest and sha256(content) != self._digest:
                raise ValueError("the digest does not match")
            return Manifest.decode(content)
        except ValueError:
            raise self._damaged(MANIFEST, "does not match its checksum") from None
        except ArtifactError as error:
            raise ArtifactError(f"{self.name}: {error}") from None

    def _open_archive(self) -> Manifest:
        """It is mapped once, and only the pages of the targets that are used get read."""
        try:
            with open(self._folder, "rb", buffering=0) as file:
                whole = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ))
            content = archive.manifest_bytes(whole)
        except ValueError:
            if self.name.endswith(".onnx"):
                raise UsageError(
                    f"{self.name} is a model, and not yet an artifact. "
                    f"Run `buildtc init {self.name}`, build it, and give the label."
                ) from None
            raise ArtifactError(
                f"{self.name}: no artifact: this file is not an archive from `buildtc export`, or it is damaged. "
                "Give such an archive, not compressed, or an artifact's folder, or a label."
            ) from None
        manifest = self._decode(content)
        try:
            self._members = archive.members(whole, manifest)
        except ValueError as error:
            raise self._damaged("the archive", str(error)) from None
        return manifest

    def _path(self, path: str, digest: str) -> str:
        if not self._digest:
            return os.path.join(self._folder, path)
        touch(blob := blob_path(self._cache, digest))  # Clean-up keeps what is being loaded.
        return blob

    def _damaged(self, path: str, cause: str) -> ArtifactError:
        return ArtifactError(f"{self.name}: the artifact is damaged: {path} {cause}. {self._fix}")
