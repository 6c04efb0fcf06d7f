"""kernels.cl to a binary for one device.

The driver runs in a process of its own, this module's `main`: drivers start threads, which do not survive a fork.
"""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

import msgpack

from buildtc.cache.scratch import Scratch
from buildtc.errors import BuildtcError
from buildtc.stages.signature import Inputs, Outcome, Params


def find_device(name: str) -> dict[str, str]:
    """The identity of the first device with this in its name. It is asked afresh, since drivers get upgraded."""
    identities: list[dict[str, str]] = _ask_driver(None)
    for identity in identities:
        if name.lower() in identity["name"].lower():
            return identity
    found = ", ".join(repr(identity["name"]) for identity in identities)
    raise BuildtcError(f"no OpenCL device has {name!r} in its name. Use one of {found}, or leave device out.")


def run(params: Params, inputs: Inputs) -> Outcome:
    return None, {"binary": _ask_driver({**params, **inputs})}


def _ask_driver(job: dict[str, Any] | None) -> Any:
    command = [sys.executable, "-P", "-m", __name__]
    with Scratch("opencl") as scratch:
        # PoCL puts whatever its own cache has for a program into the binary.
        environment = os.environ | {"POCL_CACHE_DIR": scratch}
        result = subprocess.run(command, input=msgpack.packb(job), env=environment, capture_output=True)
    if result.returncode:
        raise BuildtcError(result.stderr.decode(errors="replace").strip()[-3000:] or "the OpenCL driver crashed.")
    return msgpack.unpackb(result.stdout)


def main() -> None:
    from buildtc.runtime import opencl_device
    from buildtc.runtime.backend import Unfit
    from buildtc.runtime.opencl_graph import DeviceGraph

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the driver prints stays out of the reply.
    job = msgpack.unpackb(sys.stdin.buffer.read())
    try:
        devices = opencl_device.devices()
        reply: Any = [opencl_device.identity(device) for device in devices]
        if job:
            if job["device"] not in reply:
                raise Unfit(f"needs {job['device']['name']}, which has gone or changed. Build again.")
            graph = DeviceGraph(devices[reply.index(job["device"])], job["graph"], {})
            graph.use(job["source"].decode(), job["options"])
            reply = graph.binary()
    except Unfit as reason:
        sys.exit(f"the OpenCL binary {reason}")
    with replies:
        replies.write(msgpack.packb(reply))


if __name__ == "__main__":
    main()
