"""Ed25519 keys and signatures. A private key never appears in a message."""

from __future__ import annotations

import os

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from buildtc.errors import BuildtcError
from buildtc.workspace.remotes import SIGNING_KEY

_PREFIX = "ed25519:"
_MAX_KEY_BYTES = 4096


class Signer:
    def __init__(self, key: Ed25519PrivateKey | None = None) -> None:
        """With no key, it makes a new one."""
        self._key = key or Ed25519PrivateKey.generate()
        self.public = _PREFIX + self._key.public_key().public_bytes_raw().hex()

    @staticmethod
    def from_environment() -> Signer:
        """The variable holds the key's text, or its file's path."""
        text = os.fsencode(os.environ[SIGNING_KEY])
        try:
            if b"-----BEGIN" not in text:
                with open(text, "rb") as file:
                    text = file.read(_MAX_KEY_BYTES)
            key = serialization.load_pem_private_key(text, None)
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise BuildtcError(
                f"{SIGNING_KEY}: this is neither an Ed25519 private key in PEM nor the path of one. "
                "Make one with `buildtc keygen -o FILE`."
            )
        return Signer(key)

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)

    def pem(self) -> bytes:
        form = serialization.PrivateFormat.PKCS8
        return self._key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())


def is_signed(public: str, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public[len(_PREFIX) :])).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return public.startswith(_PREFIX)
