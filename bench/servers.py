"""Real servers on loopback, for benchmarks and tests of remotes. Each ends with its `with` block."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.processes import Failure

HOST = "127.0.0.1"
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{ worker_connections 1024; }}
http {{
    log_format plain '$request_method $uri $status $http_authorization';
    access_log access.log plain;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen {host}:{port};
        root files; sendfile on; client_max_body_size 0; dav_methods PUT; create_full_put_path on;
        {more}
    }}
}}
"""


def free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def running(
    command: Sequence[str], folder: Path, port: int | None, variables: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """A process, once it listens on the port."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, **(variables or {})}
    with (folder / "log").open("ab") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while port:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"{command[0]} did not start: {(folder / 'log').read_text()[-300:]}")
            time.sleep(0.02)
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def nginx(program: str, folder: Path, more: str = "") -> Iterator[int]:
    """The port of a WebDAV server of `folder`/files, which logs to `folder`/access.log."""
    (folder / "files").mkdir(parents=True, exist_ok=True)
    (folder / "nginx.conf").write_text(_NGINX.format(host=HOST, port=(port := free_port()), more=more))
    with running([program, "-p", f"{folder}/", "-e", "error.log", "-c", "nginx.conf"], folder, port):
        yield port


@contextmanager
def dask_scheduler(
    folder: Path, scheme: str = "tcp", variables: Mapping[str, str] | None = None
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    port = free_port()
    command = _dask("scheduler", "--port", str(port), "--protocol", scheme)
    with running(command, folder, port, variables) as process:
        yield f"{scheme}://{HOST}:{port}", process


@contextmanager
def dask_worker(
    address: str, folder: Path, variables: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """One thread, with an empty cache of its own, named as its folder is."""
    command = _dask("worker", address, "--name", folder.name, "--nthreads", "1", "--no-nanny")
    own = {"BUILDTC_CACHE": str(folder / "cache"), "DASK_TEMPORARY_DIRECTORY": str(folder), **(variables or {})}
    with running(command, folder, None, own) as process:
        while "Registered to" not in (log := (folder / "log").read_text()):
            if process.poll() is not None:
                raise Failure(f"a Dask worker did not start: {log[-300:]}")
            time.sleep(0.02)
        yield process


def _dask(role: str, *words: str) -> list[str]:
    private = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
    return [sys.executable, "-m", f"distributed.cli.dask_{role}", *words, *private]


@contextmanager
def delayed(port: int, seconds: float, held: list[float]) -> Iterator[int]:
    """The port of a proxy that holds each request for `seconds`, and adds the time that it came to `held`."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
        with suppress(OSError):
            while chunk := await reader.read(1 << 20):
                if delay:
                    held.append(time.monotonic())
                    await asyncio.sleep(delay)
                writer.write(chunk)
                await writer.drain()
        writer.close()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection(HOST, port, limit=1 << 20)
        await asyncio.gather(carry(reader, requests, seconds), carry(answers, writer, 0))

    async def listen() -> None:
        async with await asyncio.start_server(serve, sock=listener, backlog=256):
            await asyncio.to_thread(stop.wait)

    listener, stop = socket.create_server((HOST, 0)), threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(listen()))
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        stop.set()
        thread.join()
