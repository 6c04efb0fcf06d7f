"""One worker process: runs stages until its connection closes, and never outlives the build."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import msgpack

from buildtc.artifacts.blobs import Blob
from buildtc.cache import files
from buildtc.cache.store import BadRead, Store
from buildtc.errors import BuildtcError, describe

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_HELD_BYTES = 128 << 20
_NEXT_ACTION_SECONDS = 0.01  # An action that follows from the last one comes sooner than this.


def serve(store: Store, connection: Connection, inherited: Sequence[Connection], preload: Sequence[str]) -> None:
    """Whenever it has nothing to do, it imports the next module of `preload`, and calls any `warm_up` in that."""
    for other in inherited:  # Or the workers would keep each other alive after the build is killed.
        other.close()
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    # Nothing is sent during an action, so something to read then means that the build has died.
    signal.signal(signal.SIGIO, lambda *_: _stop() if busy and connection.poll() else None)
    busy = False
    flags = fcntl.fcntl(connection, fcntl.F_GETFL)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # No stage uses BLAS, whose threads spin as they start.
    gc.freeze()  # What the build owned is not ours to finalise.
    gc.set_threshold(50_000)  # Stages make many small objects, and few cycles.
    gc.enable()
    unloaded, pause = list(preload), 0.0
    with contextlib.suppress(EOFError, OSError):
        while True:
            while unloaded and not connection.poll(pause):
                _load(unloaded.pop(0), warm=True)
                pause = 0.0
            request = msgpack.unpackb(connection.recv_bytes())
            busy = True
            fcntl.fcntl(connection, fcntl.F_SETFL, flags | os.O_ASYNC)
            if connection.poll():
                return
            if request[0] not in sys.modules:
                _load(request[0], warm=False)
            reply = execute(store, *request)
            fcntl.fcntl(connection, fcntl.F_SETFL, flags)
            busy = False
            connection.send_bytes(msgpack.packb(reply))
            pause = _NEXT_ACTION_SECONDS


def _load(module: str, warm: bool) -> None:
    """What an import makes lives as long as the process, so the collector need never look at it."""
    gc.collect()  # Or the garbage of earlier actions would stay too.
    gc.disable()
    with contextlib.suppress(Exception):  # An action that needs it will say what is wrong.
        loaded = importlib.import_module(module)
        if warm and hasattr(loaded, "warm_up"):
            loaded.warm_up()
    gc.freeze()
    gc.enable()


def _stop(*_: object) -> None:
    """Unwinds, so that commands are ended and scratch folders removed. A second signal must not cut that short."""
    for number in (*_STOP_SIGNALS, signal.SIGIO):
        signal.signal(number, lambda *_: None)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Code that is interrupted mid-import may print a traceback.
    sys.exit(1)


def read_inputs(store: Store, inputs: Mapping[str, Blob], origins: Mapping[str, bytes]) -> dict[str, memoryview]:
    """Source files are read into memory while they fit. Larger ones are mapped from copies in the cache."""
    contents, room = {}, _MAX_HELD_BYTES
    for name, blob in inputs.items():
        if name in origins and blob.size <= room:
            contents[name], room = files.read(os.fsdecode(origins[name]), blob), room - blob.size
            continue
        if name in origins:
            files.take_in(store, os.fsdecode(origins[name]), blob)
        contents[name] = store.read(blob)
    return contents


def execute(
    store: Store, module: str, params: Mapping[str, Any], inputs: Mapping[str, Any], origins: Mapping[str, bytes]
) -> dict[str, Any]:
    try:
        contents = read_inputs(store, {name: Blob(*fields) for name, fields in inputs.items()}, origins)
        value, outputs = importlib.import_module(module).run(params, contents)
        return {"value": value, "outputs": {name: store.put(content) for name, content in outputs.items()}}
    except (BadRead, BuildtcError, OSError, MemoryError) as error:
        return failure_of(error)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return {"error": f"a fault in buildtc, at {frame.filename}:{frame.lineno}: {error!r}. Please report it."}


def failure_of(error: Exception) -> dict[str, Any]:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return {"error": describe(error), "full": os.fsencode(error.filename or "")}
    return {"bad_read" if isinstance(error, BadRead) else "error": describe(error)}
