"""The cache as a command uses it: never written if it must not be, and trimmed when the command is done."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from buildtc.cache import ledger
from buildtc.cache.store import Store
from buildtc.errors import BuildtcError
from buildtc.workspace.root import SETTINGS_FILE, Workspace, cache_cap, default_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from buildtc.workspace.remotes import Remotes


class OpenStore:
    """With `scratch`, or if the cache is read-only, what is written goes to a temporary folder."""

    def __init__(self, workspace: Workspace, scratch: bool = False) -> None:
        self.store = Store(workspace.cache)
        if scratch or not os.access(workspace.cache, os.W_OK | os.X_OK):
            self.store.divert()

    def __enter__(self) -> Store:
        return self.store

    def __exit__(self, *_: object) -> None:
        self.store.close()


def remotes_of(workspace: Workspace, args: Namespace) -> Remotes | None:
    """None if the build is to use this machine alone."""
    asked = any(getattr(args, option, None) for option in ("remote_cache", "remote_upload", "scheduler"))
    if not (asked or workspace.remote or any(map(os.environ.get, ("BUILDTC_REMOTE_CACHE", "BUILDTC_SCHEDULER")))):
        return None
    from buildtc.workspace.remotes import Remotes

    remotes = Remotes(vars(args), workspace.remote, workspace.root)
    if remotes.guarded and workspace.cache != default_cache():
        raise BuildtcError(
            f"{SETTINGS_FILE}: cache.dir is refused in a build that signs or requires signatures, since a clone could "
            "supply that cache's entries. Set BUILDTC_CACHE to a folder of your own."
        )
    if remotes.signs:  # A build that signs believes only what is signed, or it would vouch for anyone's work.
        from buildtc.cache.signing import Signer

        remotes.keys = sorted({*remotes.keys, Signer.from_environment().public})
    return remotes


def tidy(workspace: Workspace, store: Store, started_ns: int) -> None:
    """Keeps the cache under its cap, but spares all that has been used since `started_ns`."""
    cap = cache_cap(workspace.max_size)
    if ledger.asks_for_scan(store.folder, cap):
        from buildtc.cache.upkeep import trim

        try:
            trim(store, cap, started_ns)
        except OSError as error:
            print(f"note: the cache could not be trimmed: {error.filename}: {error.strerror}.", file=sys.stderr)
