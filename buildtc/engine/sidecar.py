"""A process that talks to the network for a build. The build stays free of threads, so it can fork, and can end
any wait by ending this process."""

from __future__ import annotations

import gc
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgpack

Tell = Callable[[list[Any]], None]


class Sidecar:
    """`make` runs in the new process. `call` runs a method of what it returns, and what that tells comes back from
    `messages`. The last message of a process that has failed is ["down", cause]."""

    def __init__(self, make: Callable[[Tell], object]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, theirs, self.connection), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, method: str, *args: object) -> None:
        with suppress(OSError):  # `messages` tells of its death.
            self.connection.send_bytes(msgpack.packb([method, args]))

    def messages(self) -> Iterator[list[Any]]:
        try:
            while not self.connection.closed and self.connection.poll():
                yield msgpack.unpackb(self.connection.recv_bytes())
        except (EOFError, OSError):
            yield ["down", "the process that talks to it died"]

    def close(self) -> None:
        self.connection.close()
        self._process.kill()
        self._process.join(1)  # One that is stuck on a dead mount cannot be waited for.


def _serve(make: Callable[[Tell], object], connection: Connection, other_end: Connection) -> None:
    other_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for stream in (1, 2):  # A library's log may quote a credential.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    turn = threading.Lock()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                requests.put(connection.recv_bytes())
        os._exit(0)

    def tell(message: list[Any]) -> None:
        with turn:
            connection.send_bytes(msgpack.packb(message))

    threading.Thread(target=listen, daemon=True).start()
    try:
        service = make(tell)
        while True:
            method, args = msgpack.unpackb(requests.get())
            getattr(service, method)(*args)
    except ImportError as error:
        tell(["down", f"the package {error.name} is missing: install buildtc's `dask` extra"])
    finally:
        os._exit(1)
