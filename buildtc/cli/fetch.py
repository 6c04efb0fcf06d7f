"""`buildtc fetch`: a pinned artifact, from the remote cache to a folder. The digest vouches for every byte, so no
signature is needed. The folder appears whole or not at all, and only an artifact is ever replaced."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from argparse import Namespace

from buildtc.artifacts.blobs import Blob, blob_path, map_file
from buildtc.artifacts.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest
from buildtc.cache.atomic import TEMPORARY_PREFIX
from buildtc.cache.entries import checked
from buildtc.cache.files import is_intact
from buildtc.cache.store import Store
from buildtc.engine.remote_cache import RemoteCache
from buildtc.errors import BuildtcError, UsageError
from buildtc.workspace.remotes import Remotes
from buildtc.workspace.root import Workspace, find_root


def fetch_command(args: Namespace) -> None:
    if not (found := re.fullmatch("sha256:([0-9a-f]{64})", args.digest.lower())):
        raise UsageError(f"{args.digest!r} is not a digest. Give sha256: and 64 digits, as `build --json` prints.")
    root = find_root(os.getcwd())
    remotes = Remotes(vars(args) | {"scheduler": ""}, Workspace().remote if root else {}, root or "")
    if not remotes.cache:
        raise UsageError("there is no remote cache to fetch from. Pass --remote-cache, or set BUILDTC_REMOTE_CACHE.")
    destination = os.path.realpath(args.output)
    if destination == os.getcwd():
        raise UsageError(f"{args.output} is the current folder, which cannot be replaced. Give -o one inside it.")
    if os.path.lexists(destination) and not _is_replaceable(destination):
        raise UsageError(f"{args.output} holds something other than an artifact. Give -o a new or empty folder.")
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=os.path.dirname(destination)) as scratch:
        store, staged = Store(f"{scratch}/blobs"), f"{scratch}/new"
        files = _download(store, remotes, found[1])
        for path, blob in files.items():
            os.makedirs(os.path.dirname(f"{staged}/{path}"), exist_ok=True)
            shutil.copyfile(store.path(blob), f"{staged}/{path}")
        if os.path.isdir(destination) and os.listdir(destination):
            if all(is_intact(store, f"{destination}/{path}", blob) for path, blob in files.items()):
                staged = destination
            else:
                os.rename(destination, f"{scratch}/old")
        os.rename(staged, destination)
    print(f"Fetched {args.digest} to {args.output}: {sum(b.size for b in files.values()):,} bytes.", file=sys.stderr)


def _download(store: Store, remotes: Remotes, digest: str) -> dict[str, Blob]:
    remote = RemoteCache(store, remotes)

    def await_all() -> None:
        while remote.is_awaited:
            if not all(answer[2] for answer in remote.answers(block=True)):
                raise BuildtcError(
                    f"sha256:{digest} cannot be fetched from {remotes.origins()[0]}: {remote.trouble}. "
                    "Check the cache, and that the model was built with --remote-upload."
                )

    try:
        remote.download_unsized(digest, MAX_MANIFEST_BYTES)
        await_all()
        content = map_file(blob_path(store.folder, digest))
        try:
            files = dict(Manifest.decode(content).files)
            checked({"value": None, "outputs": files})
        except (ValueError, TypeError):
            raise BuildtcError(f"sha256:{digest} is not an artifact. Give the digest of a model rule.") from None
        for blob in set(files.values()):
            remote.download(blob)
        await_all()
    finally:
        remote.close()
    return files | {MANIFEST: Blob.of(content)}


def _is_replaceable(folder: str) -> bool:
    """Whether it is a folder with no file but those that its manifest lists."""
    try:
        listed = {MANIFEST, *Manifest.decode(map_file(f"{folder}/{MANIFEST}")).files}
    except (OSError, ValueError):
        return os.path.isdir(folder) and not os.listdir(folder)
    paths = (os.path.join(above, name) for above, _, names in os.walk(folder) for name in names)
    return all(os.path.relpath(path, folder) in listed for path in paths)
