"""Runs one target of an artifact against its references, in a process of its own: see `comparison`."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from buildtc.cache.scratch import Scratch
from buildtc.stages import TEST_FAILED
from buildtc.stages.signature import Inputs, Outcome, Params

_MAX_SECONDS = 900
_LOG_BYTES_SHOWN = 2000


def run(params: Params, inputs: Inputs) -> Outcome:
    """The inputs are under `artifact/`, `model/` and `data/`. The value has a `status` and a `message`."""
    with Scratch("test") as scratch:
        for name, content in inputs.items():
            # External data goes beside the model, whose own name must be one that no location has.
            path = Path(scratch, name.replace("model/external/", "model/", 1) if name != "model/onnx" else "onnx")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        cases = [name.removeprefix("data/") for name in inputs if name.startswith("data/")]
        job = {"folder": scratch, "target": params["target"], "tolerance": params["tolerance"], "cases": cases}
        command = [sys.executable, "-P", "-m", "buildtc.stages.comparison"]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        try:
            child = subprocess.run(
                command, input=json.dumps(job).encode(), capture_output=True, env=environment, timeout=_MAX_SECONDS
            )
        except subprocess.TimeoutExpired:
            return {"status": TEST_FAILED, "message": f"it did not finish in {_MAX_SECONDS} seconds."}, {}
        if (verdict := Path(scratch, "verdict.json")).exists():
            return json.loads(verdict.read_text()), {}
    cause = signal.strsignal(-child.returncode) if child.returncode < 0 else f"exit status {child.returncode}"
    log = child.stderr[-_LOG_BYTES_SHOWN:].decode(errors="replace").strip()
    return {"status": TEST_FAILED, "message": f"the process that ran it died ({cause}). {log}".strip()}, {}
