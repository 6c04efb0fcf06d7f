"""The files of every target to an artifact: each target's metadata.json, and the manifest over them all."""

from __future__ import annotations

import json

import msgpack

from buildtc.artifacts.blobs import Blob
from buildtc.artifacts.manifest import MANIFEST, Manifest
from buildtc.stages.signature import Inputs, Outcome, Params


def run(params: Params, inputs: Inputs) -> Outcome:
    """The inputs are the planned metadata, by path. Of the other files only the identities are needed."""
    named = {"mod_name": params["mod_name"]}
    outputs = {path: json.dumps(msgpack.unpackb(planned) | named).encode() for path, planned in inputs.items()}
    files = {path: Blob(*fields) for path, fields in params["files"].items()}
    files |= {path: Blob.of(content) for path, content in outputs.items()}
    return None, outputs | {
        MANIFEST: Manifest(params["mod_name"], params["targets"], params["omitted"], files).encode()
    }
