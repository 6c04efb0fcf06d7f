"""A remote cache's files, through obstore. Its errors can quote tokens and a server's words, so none is passed on."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from http import HTTPStatus
from typing import Any

import obstore
from obstore import store as stores

from buildtc.workspace.remotes import AZURE, FOLDER, GCS, HTTP, PASSWORD, S3, TOKEN, USER, Location

_CHUNK_BYTES = 1 << 18
_RETRIES = 2
_NO_DEADLINE = timedelta(days=1)  # Whoever waits for a transfer bounds it, by its progress.
# With none of these set, requests are anonymous: obstore would otherwise ask a cloud's metadata address.
_CREDENTIALS = {
    S3: "AWS_(ACCESS_KEY_ID|WEB_IDENTITY_TOKEN_FILE|CONTAINER_CREDENTIALS_.*|METADATA_ENDPOINT)",
    GCS: "GOOGLE_(SERVICE_ACCOUNT.*|APPLICATION_CREDENTIALS|BEARER_TOKEN)",
    AZURE: "AZURE_(STORAGE_)?((ACCOUNT|ACCESS|MASTER|SAS)_KEY|(SAS_)?TOKEN|CLIENT_SECRET|FEDERATED_.*|MSI_ENDPOINT)",
}
_CAUSES = {
    "refused": "it refuses connections",
    "certificate": "its certificate is not trusted",
    "dns error": "its name is unknown",
    "no space": "it is full",
    "permission denied": "permission is denied",
    "body": "it cut an answer short",
}


class Unavailable(Exception):
    """The remote did not do as it was asked. The message is a clause, in our own words."""


class Bucket:
    def __init__(self, location: Location) -> None:
        self._location = location
        try:
            self._store = _open(location)
        except Exception:
            folder = location.kind == FOLDER
            raise Unavailable("it is not a folder" if folder else "its variables are incomplete or wrong") from None

    def read(self, path: str, limit: int) -> Iterator[bytes]:
        """Raises FileNotFoundError if there is none, and ValueError after `limit` bytes."""
        with self._asking():
            for chunk in obstore.get(self._store, path).stream(_CHUNK_BYTES):
                if (limit := limit - len(chunk)) < 0:
                    break
                yield chunk
        if limit < 0:
            raise ValueError("it is too long")

    def size(self, path: str) -> int | None:
        try:
            with self._asking():
                return obstore.head(self._store, path)["size"]
        except FileNotFoundError:
            return None

    def write(self, path: str, content: bytes | memoryview, media_type: str) -> None:
        kind = self._location.kind
        attributes = None if kind == FOLDER else {"Content-Type": media_type}
        multipart = kind != HTTP and len(content) > 1 << 30
        try:
            with self._asking():
                obstore.put(self._store, path, content, attributes=attributes, use_multipart=multipart)
        except FileNotFoundError:
            raise Unavailable("it has no such bucket or path") from None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:
            raise Unavailable(self._cause(str(error))) from None

    def _cause(self, text: str) -> str:
        found = re.search(r"status code: (\d{3})", text)
        for status in (status for status in HTTPStatus if found and status == int(found[1])):
            withheld = status in (401, 403) and self._location.kind == HTTP and not self._location.by_user
            hint = "; credentials go only to a cache that --remote-cache or BUILDTC_REMOTE_CACHE names"
            return f"it answered {status.value} {status.phrase}{hint * withheld}"
        return next((cause for word, cause in _CAUSES.items() if word in text.lower()), "a request failed")


def _open(location: Location) -> Any:
    if location.kind == FOLDER:
        parent = os.path.dirname(location.origin)
        return stores.LocalStore(location.origin, mkdir=location.is_written and os.path.isdir(parent))
    server = location.server
    if server and server.is_loopback:  # Or a proxy would carry plain HTTP off this machine.
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = f"*,{server.host.strip('[]')}"
    client: Any = {"allow_http": bool(server and server.scheme == "http"), "timeout": _NO_DEADLINE}
    options: Any = {"client_options": client, "retry_config": {"max_retries": _RETRIES}}
    if location.kind == HTTP:
        if location.by_user and (authorization := _authorization()):
            client["default_headers"] = {"Authorization": authorization}
        return stores.HTTPStore(location.origin, **options)
    config: dict[str, object] = {}
    if not any(value and re.fullmatch(_CREDENTIALS[location.kind], name) for name, value in os.environ.items()):
        config["skip_signature"] = True
    if server:
        config["base_url" if location.kind == GCS else "endpoint"] = server.url
    opener: Any = {S3: stores.S3Store, GCS: stores.GCSStore, AZURE: stores.AzureStore}[location.kind]
    return opener(location.address.host, prefix=location.address.path or None, config=config, **options)


def _authorization() -> str | None:
    if token := os.environ.get(TOKEN, "").strip():
        return f"Bearer {token}"
    if user := os.environ.get(USER):
        return "Basic " + base64.b64encode(os.fsencode(f"{user}:{os.environ.get(PASSWORD, '')}")).decode()
    return None
