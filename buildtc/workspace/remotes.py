"""Which other machines a build may use, and whose results it trusts. Nothing here contacts any of them.

A buildtc.toml may have come with a stranger's repository. It can name a cache to read and narrow what is trusted.
Only the user, by an option or a variable, can send credentials to a host, upload, or do without TLS.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from buildtc.errors import BuildtcError, UsageError
from buildtc.workspace.root import SETTINGS_FILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HTTP, S3, GCS, AZURE, FOLDER = "http", "s3", "gs", "az", "folder"
TOKEN, USER, PASSWORD = "BUILDTC_REMOTE_TOKEN", "BUILDTC_REMOTE_USER", "BUILDTC_REMOTE_PASSWORD"
SIGNING_KEY = "BUILDTC_SIGNING_KEY"
_TRUSTED_KEYS = "BUILDTC_TRUSTED_KEYS"
_KINDS = {"http": HTTP, "https": HTTP, "s3": S3, "gs": GCS, "gcs": GCS, "az": AZURE, "azure": AZURE}
_ENDPOINTS = {
    S3: ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    GCS: ("GOOGLE_BASE_URL",),
    AZURE: ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_DEFAULT_SECONDS, _MAX_SETTING_SECONDS = 10, 60
# Narrow, so that no other parser can find another host in it.
_URL = r"(?ai)([a-z0-9]+)://([a-z0-9][\w.-]*|\[[0-9a-f:]+\])(?::(\d{1,5}))?((?:/[\w.~%+=,-]*)*)"
_LOOPBACK = r"(?ai)localhost|\[::1\]|127(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}"


class Address:
    """A checked URL. Its errors never quote it, since a bad one may hold a password."""

    def __init__(self, text: str, place: str) -> None:
        found = re.fullmatch(_URL, text)
        if not found or int(found[3] or 0) > 65535:
            raise _error(
                place,
                "this is not a plain URL. Write scheme://host:port/path, with no user, password or query: "
                f"credentials go in the environment, as {TOKEN} does.",
            )
        self.scheme, self.host, self.port = found[1].lower(), found[2], found[3]
        self.path, self._place = found[4].strip("/"), place
        self.url = f"{self.scheme}://{self.host}{f':{self.port}' if self.port else ''}/{self.path}".rstrip("/")
        self.is_loopback = bool(re.fullmatch(_LOOPBACK, self.host))

    def require_tls(self, allow_plain: bool) -> None:
        if self.scheme not in ("https", "tls") and not self.is_loopback and not allow_plain:
            plain, secure = ("TCP", "tls") if self.scheme == "tcp" else ("HTTP", "https")
            raise _error(
                self._place,
                f"{self.url} is plain {plain} beyond loopback, so anyone on the way could change the code that it "
                f"sends. Use {secure}://, or pass --remote-allow-http.",
            )


class Location:
    """A remote cache. `server` is None for a folder and for a cloud's own endpoint. `origin` is its one name."""

    def __init__(self, text: str, place: str, root: str, allow_plain: bool) -> None:
        self.server: Address | None = None
        self.is_written = False
        self.by_user = not place.startswith(SETTINGS_FILE)
        if "://" not in text or text.startswith("file://"):
            from urllib.parse import unquote

            path = unquote(text.removeprefix("file://")) if "://" in text else os.path.expanduser(text)
            if "\0" in path:
                raise _error(place, "a folder's name cannot hold NUL. Correct it.")
            self.kind, self.origin = FOLDER, os.path.realpath(os.path.join("" if self.by_user else root, path))
            return
        self.address = Address(text, place)
        self.kind, self.origin = _KINDS.get(self.address.scheme, ""), self.address.url
        if not self.kind or (self.kind != HTTP and (self.address.port or "[" in self.address.host)):
            raise _error(place, f"{self.origin} is no cache. Use https://HOST, s3://BUCKET, gs://, az:// or a folder.")
        if self.kind == HTTP:
            self.server = self.address
        elif variable := next(filter(os.environ.get, _ENDPOINTS[self.kind]), None):
            self.server = Address(os.environ[variable], variable)
            self.origin += f" at {self.server.url}"
        elif self.kind == AZURE:
            self.origin += f" of {os.environ.get('AZURE_STORAGE_ACCOUNT_NAME', 'no account')}"
        if self.server:
            self.server.require_tls(allow_plain)


class Remotes:
    """From the command line's `options`, else the environment, else the `settings` of the workspace at `root`."""

    def __init__(self, options: Mapping[str, Any], settings: Mapping[str, Any], root: str) -> None:
        def chosen(option: str, setting: str) -> tuple[Any, str]:
            variable = f"BUILDTC_{option.upper()}"
            if options.get(option) is not None:
                return options[option], f"--{option.replace('_', '-')}"
            if variable in os.environ:
                return os.environ[variable], variable
            return settings.get(setting), f"{SETTINGS_FILE}: remote.{setting}"

        allow_plain = bool(options.get("remote_allow_http")) or os.environ.get("BUILDTC_REMOTE_ALLOW_HTTP") == "1"
        text, place = chosen("remote_cache", "cache")
        self.cache = Location(text, place, root, allow_plain) if text else None
        self.timeout = _seconds(*chosen("remote_timeout", "timeout"))
        self.upload = bool(options.get("remote_upload"))
        if self.upload and not self.cache:
            raise UsageError("--remote-upload has nowhere to write. Add --remote-cache, or set [remote] cache.")
        self.upload &= not options.get("dry_run")
        if self.cache:
            self.cache.is_written = self.upload
        own_keys = os.environ.get(_TRUSTED_KEYS, "").replace(",", " ").split()
        place = _TRUSTED_KEYS if own_keys else f"{SETTINGS_FILE}: remote.trusted_keys"
        self.keys = _public_keys(own_keys or settings.get("trusted_keys", []), place)
        self.signs = self.upload and bool(os.environ.get(SIGNING_KEY))
        self.guarded = bool(own_keys) or self.signs  # Then a cloned buildtc.toml may not say where results come from.
        text, place = chosen("scheduler", "scheduler")
        self.scheduler = _scheduler(text, place, allow_plain, self.guarded) if text else None

    def origins(self) -> list[str]:
        return [*([self.cache.origin] if self.cache else []), *([self.scheduler] if self.scheduler else [])]

    def trusts(self, origin: str, signer: str | None) -> bool:
        if self.cache and origin == self.cache.origin:
            return not self.keys or signer in self.keys
        return origin == self.scheduler


def _error(place: str, cause: str) -> BuildtcError:
    return (UsageError if place.startswith("--") else BuildtcError)(f"{place}: {cause}")


def _seconds(value: Any, place: str) -> float:
    limit = _MAX_SETTING_SECONDS if place.startswith(SETTINGS_FILE) else 3600
    try:
        seconds = float(_DEFAULT_SECONDS if value is None else value)
    except (TypeError, ValueError, OverflowError):
        seconds = 0
    if not 0 < seconds <= limit:
        raise _error(place, f"{value!r} is not a timeout. Give seconds, above 0 and at most {limit}.")
    return seconds


def _public_keys(keys: Sequence[str], place: str) -> list[str]:
    if not isinstance(keys, list) or not all(re.fullmatch("ed25519:[0-9a-f]{64}", str(key)) for key in keys):
        raise _error(place, 'this is not a list of public keys. Each is "ed25519:...", as `buildtc keygen` prints it.')
    return sorted(keys)


def _scheduler(text: str, place: str, allow_plain: bool, guarded: bool) -> str:
    """A `guarded` build has signatures to make or to demand, which an unvouched cluster would get around."""
    address = Address(text if "://" in text else f"tcp://{text}", place)
    if address.scheme not in ("tcp", "tls") or not address.port or address.path:
        raise _error(place, f"{address.url} is no Dask scheduler. Write tls://HOST:PORT or tcp://HOST:PORT.")
    if place.startswith(SETTINGS_FILE) and (guarded or not address.is_loopback):
        raise _error(
            place,
            f"a scheduler can run code on this machine, so this file alone cannot choose {address.url}. If you trust "
            f"it, pass --scheduler {address.url} or set BUILDTC_SCHEDULER to it. To build here, pass --scheduler ''.",
        )
    address.require_tls(allow_plain)
    return address.url
