"""What a Dask worker does with a task. It keeps blobs in its own cache, and believes none that is not as named.

Each of its threads runs stages in a process of its own: LLVM has one lock, and its fatal errors end the process.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

import msgpack

from buildtc.artifacts.blobs import Blob
from buildtc.cache import ledger, upkeep
from buildtc.cache.store import BadRead, Store
from buildtc.engine import compiler
from buildtc.engine.worker import serve
from buildtc.errors import BuildtcError, describe
from buildtc.workspace.root import cache_cap, default_cache

_START = "import sys; sys.path[:] = sys.argv[2:]; from buildtc.engine.dask_worker import main; main()"
_QUIET_NS = 600 * 10**9  # Clean-up spares what was used this lately, since other builds may be running.
_own = threading.local()


class _Process:
    def __init__(self) -> None:
        self.build, self.identity = "", compiler.identity()
        self.connection, theirs = Pipe()
        command = [sys.executable, "-P", "-c", _START, str(theirs.fileno()), *sys.path]
        self.child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        theirs.close()

    def execute(self, request: list[Any]) -> dict[str, Any]:
        try:
            self.connection.send_bytes(msgpack.packb(request))
            return dict(msgpack.unpackb(self.connection.recv_bytes()))
        except (EOFError, OSError):
            return {"died": True, "error": f"the stage's process died, with status {self.child.wait()}."}

    def close(self) -> None:
        self.connection.close()
        self.child.wait()


def main() -> None:
    serve(Store(default_cache()), Connection(int(sys.argv[1])), (), ())


def run_jobs(name: str, request: bytes, contents: Mapping[str, bytes]) -> dict[str, Any]:
    build, jobs = msgpack.unpackb(request)
    try:
        store = Store(default_cache())
        _process(store, build)
        if difference := next(filter(None, (_difference(wanted, params) for wanted, _, params, _ in jobs)), None):
            return {"refused": difference}
        for content in contents.values():
            store.put(content)
        if not all(store.holds(Blob(*fields)) for *_, inputs in jobs for fields in inputs.values()):
            return {"lacks": True}
        results = []
        outputs: dict[str, bytes] = {}
        for _, module, params, inputs in jobs:
            start_ns = time.time_ns()
            own_python = {"python": os.fsencode(sys.executable)} if params.get("python") else {}
            job: list[Any] = [module, params | own_python, inputs, {}]
            if "died" in (reply := _process(store, build).execute(job)):
                reply = _process(store, build).execute(job)  # It may have been killed from outside.
            outputs |= {fields[0]: bytes(store.read(Blob(*fields))) for fields in reply.get("outputs", {}).values()}
            results.append([reply, start_ns, time.time_ns()])
    except (BuildtcError, OSError, BadRead) as error:
        return {"error": describe(error)}
    return {"results": msgpack.packb(results), "contents": outputs, "lane": f"dask {name} {threading.get_native_id()}"}


def _process(store: Store, build: str) -> _Process:
    """This thread's. At each new build it is checked to be the compiler that is on disk."""
    process: _Process | None = getattr(_own, "process", None)
    if not process or process.build != build:
        compiler.has_changed()
        if ledger.asks_for_scan(store.folder, cache_cap()):
            upkeep.trim(store, cache_cap(), time.time_ns() - _QUIET_NS)
    if process and (
        process.child.poll() is not None or (process.build != build and process.identity != compiler.identity())
    ):
        process.close()
        process = None
    process = _own.process = process or _Process()
    process.build = build
    return process


def _difference(wanted: Mapping[str, str], params: Mapping[str, Any]) -> str | None:
    """A command is also keyed by its processor, and by its interpreter's packages if it uses one."""
    for name, theirs in wanted.items():
        if name.startswith("buildtc."):
            try:
                same = compiler.source_digest(name) == theirs
            except OSError:
                same = False
            if not same:
                return f"it has another version of buildtc ({name} differs)"
        elif (ours := compiler.tool_version(name)) != theirs:
            return f"its version of {name} is {ours or 'none'}, and this build's is {theirs or 'none'}"
    if params.get("processor") not in (None, os.uname().machine):
        return f"its processor is {os.uname().machine}, and a genrule's is {params['processor']}"
    if params.get("python") and params["python packages"] != [sys.version, *compiler.installed()]:
        return "its Python packages are not those that a genrule's $(PYTHON) has"
    return None
