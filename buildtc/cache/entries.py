"""An action's record as a remote cache holds it: sealed to its key, inside one of Bazel's ActionResults.

The seal is the result's `stdoutRaw`, and all that is read back. `outputFiles` tells a server which blobs to keep.
Whatever is not exactly right raises ValueError.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgpack

from buildtc.artifacts.blobs import Blob, checksum

if TYPE_CHECKING:
    from buildtc.cache.signing import Signer

MAX_BYTES = 64 << 20
_STDOUT_RAW = 5  # The field's number in remote_execution.proto.


def seal(key: str, record: Mapping[str, Any], signer: Signer | None) -> bytes:
    body = msgpack.packb({"value": record["value"], "outputs": record["outputs"]})
    message = _message(key, body)
    signed = [signer.public, signer.sign(message)] if signer else [None, None]
    return bytes(msgpack.packb([body, checksum(message), *signed]))


def unseal(key: str, sealed: bytes) -> tuple[dict[str, Any], str | None]:
    """The record, and the public key that signed it."""
    try:
        body, check, signer, signature = msgpack.unpackb(sealed)
        if checksum(message := _message(key, body)) != check:
            raise ValueError("it is damaged, or another action's")
        if signer is not None:
            from buildtc.cache.signing import is_signed

            if not is_signed(signer, signature, message):
                raise ValueError("its signature is false")
        return checked(msgpack.unpackb(body)), signer
    except (TypeError, KeyError, AttributeError, msgpack.UnpackException) as error:
        raise ValueError(error) from error


def checked(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of a record from another machine. Its names and digests become paths here."""
    for name, (digest, size, fast) in record["outputs"].items():
        if {"", ".", ".."} & set(name.split("/")) or "\0" in name or type(size) is not int or size < 0:
            raise ValueError("an output is out of bounds")
        if not re.fullmatch("[0-9a-f]{64}", digest) or not re.fullmatch("[0-9a-f]{32}", fast):
            raise ValueError("an output has no digest")
    return {"value": record["value"], "outputs": record["outputs"]}


def wrap(payload: bytes, outputs: Mapping[str, Blob]) -> bytes:
    files = [{"path": name, "digest": {"hash": b.digest, "sizeBytes": str(b.size)}} for name, b in outputs.items()]
    return json.dumps({"outputFiles": files, "stdoutRaw": base64.b64encode(payload).decode()}).encode()


def unwrap(content: bytes) -> bytes:
    """A plain server gives back the JSON that it took, and bazel-remote the same message as protobuf."""
    try:
        if content.lstrip().startswith(b"{"):
            return base64.b64decode(json.loads(content)["stdoutRaw"], validate=True)
        from google.protobuf import empty_pb2, unknown_fields

        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(content))
        (payload,) = (f.data for f in fields if f.field_number == _STDOUT_RAW and isinstance(f.data, bytes))
        return payload
    except Exception as error:
        raise ValueError(error) from error


def _message(key: str, body: bytes) -> bytes:
    return b"buildtc result\0" + key.encode() + body
