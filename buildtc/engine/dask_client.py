"""Gets actions run by a Dask scheduler's workers, and their outputs into the store, checked against their digests.

A task names its inputs by digest. Small ones go with it, and large ones only once a worker says that it lacks them.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Coroutine
from typing import Any

import msgpack
from distributed import Client, KilledWorker, Security

from buildtc.artifacts.blobs import Blob
from buildtc.cache import entries
from buildtc.cache.store import BadRead, Store
from buildtc.engine.sidecar import Tell
from buildtc.engine.worker import failure_of, read_inputs

_SMALL_BYTES = 1 << 18
_MAX_BATCH = 8  # Actions in one task. A task costs Dask about a fifth of what a kernel costs to compile.
_PULSE_SECONDS = 0.5

# It travels as source: a worker with another Python, or with no buildtc, can still run it and say so.
_TASK = """
def task(request, contents):
    from distributed import get_worker

    worker = get_worker()
    about = {"address": worker.address, "name": worker.address}
    if worker.name != worker.address:
        about["name"] = f"{worker.name} ({worker.address})"
    try:
        from buildtc.engine.dask_worker import run_jobs
    except ImportError:
        return about | {"refused": "it does not have this version of buildtc"}
    return about | run_jobs(str(worker.name), request, contents)
"""
_CALL = "exec(source, scope) or scope['task'](request, contents)"


class _Lost(Exception):
    """The cluster cannot go on. The message is a clause."""


class Dispatcher:
    """A job is an action's key, its compiler, and a local worker's request. Each is answered with
    ["done", key, reply, lane, start, end]."""

    def __init__(self, tell: Tell, store: Store, address: str, timeout: float) -> None:
        self._tell, self._store, self._address, self._timeout = tell, store, address, timeout
        self._build = os.urandom(8).hex()
        self._threads: dict[str, int] = {}  # Of each worker, by its address.
        self._refused: dict[str, str] = {}
        self._client: Any = None
        self._connected = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._loop.call_soon_threadsafe(self._start, self._follow())

    def run(self, jobs: list[list[Any]]) -> None:
        self._loop.call_soon_threadsafe(self._start, self._divide(jobs))

    def _start(self, routine: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await routine
            except _Lost as error:
                self._tell(["down", str(error)])
            except BaseException as error:
                cause = "the connection to it was lost" if self._connected.is_set() else "it cannot be reached"
                self._tell(["down", f"{cause} ({type(error).__name__})"])

        self._tasks.add(task := self._loop.create_task(guarded()))
        task.add_done_callback(self._tasks.discard)

    async def _follow(self) -> None:
        """Dask itself would wait for ever, for a scheduler to return or for a worker to join."""
        security = Security(require_encryption=True) if self._address.startswith("tls:") else Security()
        if security.require_encryption and not (security.tls_ca_file and security.tls_client_cert):
            raise _Lost("it needs Dask's TLS settings: distributed.comm.tls.ca-file, client.cert and client.key")
        options = {"security": security, "timeout": self._timeout, "set_as_default": False, "direct_to_workers": False}
        self._client = await asyncio.wait_for(Client(self._address, asynchronous=True, **options), self._timeout)
        staffed_at = time.monotonic()
        while self._client.status == "running":
            self._threads = await asyncio.wait_for(self._client.scheduler.ncores(), self._timeout)
            self._connected.set()
            if self._threads:
                staffed_at = time.monotonic()
            elif time.monotonic() - staffed_at > self._timeout:
                raise _Lost(f"it has had no worker for {self._timeout:g} s")
            await asyncio.sleep(_PULSE_SECONDS)
        raise _Lost("the connection to it was lost")

    async def _divide(self, jobs: list[list[Any]]) -> None:
        await self._connected.wait()
        alike: dict[str, list[list[Any]]] = {}
        for job in jobs:
            key, _, module, params, inputs, _ = job
            alike.setdefault(key if inputs or "cmd" in params else module, []).append(job)
        for group in alike.values():
            size = max(1, min(_MAX_BATCH, len(group) // (2 * sum(self._threads.values()) or 1)))
            for start in range(0, len(group), size):
                self._start(self._run(group[start : start + size]))

    async def _run(self, jobs: list[list[Any]]) -> None:
        limit: float = _SMALL_BYTES
        while True:
            try:
                contents = {digest: content for job in jobs for digest, content in self._contents(job, limit).items()}
            except (BadRead, OSError) as error:
                return self._fail(jobs, failure_of(error))
            try:
                answer = await self._ask(msgpack.packb([self._build, [job[1:5] for job in jobs]]), contents)
            except KilledWorker:
                return self._fail(jobs, {"error": "each Dask worker that ran it died. Give the workers more memory."})
            if "refused" in answer:
                if answer["address"] not in self._refused:
                    self._refused[answer["address"]] = (
                        f"the Dask worker {answer['name']} is refused: {answer['refused']}"
                    )
                    if self._threads.keys() - self._refused.keys():
                        self._tell(["refused", self._refused[answer["address"]]])
            elif "lacks" in answer and limit == _SMALL_BYTES:
                limit = float("inf")
            elif "results" in answer:
                break
            elif answer:
                return self._fail(jobs, {"error": f"on the Dask worker {answer['name']}: {answer.get('error')}"})
        for job, (reply, start_ns, end_ns) in zip(jobs, msgpack.unpackb(answer["results"]), strict=True):
            self._tell(["done", job[0], self._take_in(reply, answer), answer["lane"], start_ns, end_ns])

    def _contents(self, job: list[Any], limit: float) -> dict[str, bytes]:
        inputs = {name: Blob(*fields) for name, fields in job[4].items() if fields[1] <= limit}
        return {inputs[name].digest: bytes(c) for name, c in read_inputs(self._store, inputs, job[5]).items()}

    async def _ask(self, request: bytes, contents: dict[str, bytes]) -> dict[str, Any]:
        """Empty if the workers that it was kept to have all gone."""

        allowed = sorted(self._threads.keys() - self._refused.keys()) if self._refused else None
        if allowed == [] and self._threads:
            raise _Lost("no worker has this build's compiler: " + "; ".join(self._refused.values()))
        key = f"buildtc-{os.urandom(16).hex()}"
        names = {"source": _TASK, "scope": {}, "request": request, "contents": contents}
        future = self._client.submit(eval, _CALL, names, key=key, workers=allowed or None)
        result = asyncio.ensure_future(future.result())
        while not (await asyncio.wait([result], timeout=_PULSE_SECONDS))[0]:
            if allowed and not self._threads.keys() & set(allowed):
                result.cancel()
                return {}
        return dict(result.result())

    def _take_in(self, reply: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
        if "outputs" not in reply:
            return {"error": f"on the Dask worker {answer['name']}: {reply.get('error') or reply.get('bad_read')}"}
        try:
            for fields in entries.checked(reply)["outputs"].values():
                if self._store.put(answer["contents"][fields[0]]) != Blob(*fields):
                    raise ValueError("not the blob")
        except (ValueError, KeyError, TypeError):
            return {"error": f"the Dask worker {answer['name']} sent an output that is not as named. Take it away."}
        except OSError as error:
            return failure_of(error)
        return entries.checked(reply)

    def _fail(self, jobs: list[list[Any]], reply: dict[str, Any]) -> None:
        for job in jobs:
            self._tell(["done", job[0], reply, "dask", time.time_ns(), time.time_ns()])
