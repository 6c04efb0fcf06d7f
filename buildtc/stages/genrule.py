"""Runs a genrule's command in a scratch folder that holds copies of its declared inputs, and nothing else.

This keeps honest commands from depending on what they did not declare. It is no sandbox.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import site
import subprocess
from pathlib import Path
from subprocess import DEVNULL, PIPE

from buildtc.artifacts.blobs import map_file
from buildtc.cache.scratch import Scratch
from buildtc.errors import BuildtcError
from buildtc.stages.signature import Inputs, Outcome, Params

_LOG_BYTES_SHOWN = 4000
_UMASK = 0o022
_GUARD = 'read -r group && { read -r; kill -KILL -- "-$group"; }'
_GUARDED = 'echo $$ >&0 && exec "$0" -euo pipefail "$1" </dev/null'
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "LC_ALL": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
}


def run(params: Params, inputs: Inputs) -> Outcome:
    """The value lists the outputs that are executable."""
    with Scratch("genrule") as scratch:
        work, home = Path(scratch, "work"), Path(scratch, "home")
        for folder in (home, *((work / path).parent for path in (*inputs, *params["outs"]))):
            folder.mkdir(parents=True, exist_ok=True)
        for above, names, _ in os.walk(scratch):
            for name in names:
                Path(above, name).chmod(0o777 & ~_UMASK)
        for path, content in inputs.items():
            (work / path).write_bytes(content)
            (work / path).chmod(0o755 if path in params["executable"] else 0o644)
        environment = _ENVIRONMENT | {"HOME": str(home), "TMPDIR": str(home)}
        environment |= {name: os.fsdecode(value) for name, value in params["env"].items()}
        if params["python"]:
            # $(PYTHON) expands to this variable, and still finds what `pip install --user` put in the real home.
            environment |= {
                "BUILDTC_PYTHON": os.fsdecode(params["python"]),
                "PYTHONUSERBASE": site.getuserbase(),
            }
        script, log = Path(scratch, "cmd"), Path(scratch, "log")
        script.write_text(params["cmd"], encoding="utf-8")
        status = _execute(script, work, environment, log)
        missing = [path for path in params["outs"] if not (work / path).is_file()]
        if status or missing:
            cause = (
                f"failed with status {status}" if status else f"did not write {missing[0]}. Write it to $@ or $(OUTS)"
            )
            output = bytes(map_file(str(log))[-_LOG_BYTES_SHOWN:]).decode(errors="replace").rstrip()
            note = "It sees only the files in srcs, and the variables in env."
            raise BuildtcError(f"the command {cause}. {note}" + (f" Its output:\n{output}" if output else ""))
        executable = [path for path in params["outs"] if (work / path).stat().st_mode & 0o100]
        return executable, {path: map_file(str(work / path)) for path in params["outs"]}


def _execute(script: Path, folder: Path, environment: dict[str, str], log: Path) -> int:
    """Nothing that the command starts may outlive it, or write to an output while that is read. A guard learns its
    process group, and kills that when our end of a pipe closes, which it does however this process ends."""
    bash, command = shutil.which("bash") or "/bin/bash", None
    guard = subprocess.Popen([bash, "--norc", "-c", _GUARD], env={}, stdin=PIPE, stderr=DEVNULL, start_new_session=True)
    try:
        with log.open("wb") as output:
            words = [bash, "-c", _GUARDED, bash, os.path.relpath(script, folder)]
            command = subprocess.Popen(
                words,
                cwd=folder,
                env=environment,
                stdin=guard.stdin,
                stdout=output,
                stderr=output,
                start_new_session=True,
                umask=_UMASK,
            )
        return command.wait()
    finally:
        guard.communicate()
        with contextlib.suppress(ChildProcessError):
            command.wait() if command else os.wait()  # A signal may have come before Popen returned.
