"""`buildtc keygen`: a private key in a new file that only its owner can read, and the public key on stdout."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from buildtc.cache.signing import Signer
from buildtc.errors import UsageError
from buildtc.workspace.remotes import SIGNING_KEY


def keygen_command(args: Namespace) -> None:
    if os.path.lexists(args.output):
        raise UsageError(f"{args.output} exists, and a key is never overwritten. Give -o a new file.")
    signer = Signer()
    with open(os.open(args.output, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(signer.pem())
    print(f"Wrote {args.output}, for the writer's {SIGNING_KEY}. For readers' trusted_keys:", file=sys.stderr)
    print(signer.public)
