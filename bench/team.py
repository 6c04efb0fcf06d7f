"""Times a team's builds of many models: from a warm remote cache, and on Dask. `python -m bench.team MODEL.onnx...`"""

import argparse
import heapq
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench import report, servers
from bench.__main__ import count, dimension
from bench.processes import Failure, console_script, run
from bench.report import Row, Target
from bench.rounds import OURS, interleave
from bench.subject import prepare
from bench.workspace import compile_bytecode

LATENCY_SECONDS = 0.05
ONE_TARGET = 'cpu_target(name = "cpu")\nTARGETS = [":cpu"]\n'
THREE_TARGETS = (
    'cpu_target(name = "cpu")\nptx_target(name = "ptx", sm = "sm_80")\nopencl_target(name = "cl")\n'
    'TARGETS = [":cpu", ":ptx", ":cl"]\n'
)
Span = dict[str, Any]


class Zoo:
    """Each build has an empty local cache, and no outputs yet."""

    def __init__(self, root: Path, models: Sequence[Path], targets: str) -> None:
        self._root, self._digests = root, None
        root.mkdir()
        (root / "buildtc.toml").touch()
        for number, model in enumerate(models):
            (root / f"{number}.onnx").hardlink_to(model)
            targets += f'model(name = "m{number}", src = "{number}.onnx", targets = TARGETS)\n'
        (root / "BUILD").write_text(targets)
        self.kernels: dict[str, int] = {}

    def build(self, *options: str) -> float:
        command = [str(console_script("buildtc")), "build", "//:all", "--json", *options]
        finished = run(command, self._root, BUILDTC_CACHE=str(self._root / "cache"))
        for made in ("cache", "buildtc-out"):
            shutil.rmtree(self._root / made)
        summary = json.loads(finished.stdout)
        self.kernels, self._digests = summary["actions"]["kernel"], self._digests or summary["outputs"]
        if summary["outputs"] != self._digests:
            raise Failure("the artifacts differ from those of the first build")
        return finished.seconds

    def from_remote(self, port: int) -> float:
        seconds = self.build("--remote-cache", f"http://{servers.HOST}:{port}")
        if self.kernels["run"]:
            raise Failure(f"the remote was warm, yet {self.kernels['run']} kernels were compiled")
        return seconds


def remote_cache(models: Sequence[Path], scratch: Path, rounds: int) -> None:
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        raise Failure("nginx is not installed")
    with servers.nginx(program, scratch / "nginx") as port:
        zoo, first = Zoo(scratch / "zoo", models, ONE_TARGET), Zoo(scratch / "first", models[:1], ONE_TARGET)
        for each in (zoo, first):
            each.build("--remote-cache", f"http://{servers.HOST}:{port}", "--remote-upload")
        results = interleave({OURS: lambda: zoo.from_remote(port), "cold": zoo.build}, rounds)
        print(report.render(Row("Empty local cache, warm remote", results, Target(5))), flush=True)
        held: list[float] = []
        with servers.delayed(port, LATENCY_SECONDS, held) as far:
            for each in (first, zoo):
                held.clear()
                seconds = each.from_remote(far)
                print(
                    f"    with 50 ms added, {each.kernels['cached']:4} kernels: {seconds:.2f} s, {len(held)} requests, "
                    f"at most {longest_sequence(held)} in sequence",
                    flush=True,
                )


def longest_sequence(starts: list[float]) -> int:
    """The most requests that could each have waited for the answer to the one before."""
    length, answered = 0, 0.0
    for start in starts:
        if start >= answered:
            length, answered = length + 1, start + LATENCY_SECONDS
    return length


def cluster(models: Sequence[Path], scratch: Path, rounds: int) -> None:
    zoo, trace = Zoo(scratch / "three", models, THREE_TARGETS), scratch / "trace.json"

    def on_dask() -> float:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
            address, _ = stack.enter_context(servers.dask_scheduler(folder))
            for name in ("one", "two"):
                stack.enter_context(servers.dask_worker(address, folder / name))
            return zoo.build("-j", "2", "--scheduler", address)

    results = interleave({OURS: on_dask, "-j 2": lambda: zoo.build("-j", "2", "--trace", str(trace))}, rounds)
    print(report.render(Row("Three targets on two Dask workers", results, Target(1.25, allowance=True))), flush=True)
    if "-j 2" not in results.failures:
        spans = [span for span in json.loads(trace.read_text())["traceEvents"] if "key" in span["args"]]
        seconds, path = critical_path(spans)
        stages = ", ".join(f"{span['name']} {span['dur'] / 1e6:.2f}" for span in path)
        print(f"    {len(spans)} actions, {sum(span['dur'] for span in spans) / 1e6:.1f} s of work")
        print(f"    critical path {seconds:.2f} s: {stages}")
        for workers in (2, 16, 64):
            print(f"    {workers:2} workers and -j 2, simulated with no overhead: {simulate(spans, workers, 2):.2f} s")


def critical_path(spans: list[Span]) -> tuple[float, list[Span]]:
    """The longest chain of actions that each wait for the one before."""
    chains: dict[str, tuple[float, list[Span]]] = {}
    for span in sorted(spans, key=lambda span: span["ts"]):
        before = [chains[key] for key in span["args"]["needs"] if key in chains]
        seconds, path = max(before, key=lambda chain: chain[0], default=(0.0, []))
        chains[span["args"]["key"]] = (seconds + span["dur"] / 1e6, [*path, span])
    return max(chains.values(), key=lambda chain: chain[0])


def simulate(spans: list[Span], workers: int, local: int) -> float:
    """Each action, as soon as it is ready, takes the first free worker of its kind for the time that it took."""
    free = {True: [0.0] * workers, False: [0.0] * local}
    waiting = {span["args"]["key"]: span for span in sorted(spans, key=lambda span: span["ts"])}
    needs = {key: waiting.keys() & span["args"]["needs"] for key, span in waiting.items()}
    ends: dict[str, float] = {}
    while waiting:
        ready = {k: max((ends[n] for n in needs[k]), default=0.0) for k in waiting if needs[k] <= ends.keys()}
        span = waiting.pop(key := min(ready, key=ready.__getitem__))
        pool = free[span["args"]["travels"]]
        ends[key] = max(ready[key], heapq.heappop(pool)) + span["dur"] / 1e6
        heapq.heappush(pool, ends[key])
    return max(ends.values())


def main() -> int:
    parts = {"remote": remote_cache, "dask": cluster}
    parser = argparse.ArgumentParser(prog="python -m bench.team", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=count, default=3, metavar="N")
    parser.add_argument("--dim", type=dimension, action="append", default=[], metavar="NAME=SIZE")
    args = parser.parse_args()
    print(", ".join(f"{key}: {value}" for key, value in report.setting(None).items()), flush=True)
    compile_bytecode()
    with tempfile.TemporaryDirectory(prefix="buildtc-bench-") as scratch:
        try:
            models = [prepare(p, dict(args.dim), None, Path(tempfile.mkdtemp(dir=scratch))).model for p in args.models]
            for name in [args.only] if args.only else parts:
                parts[name](models, Path(scratch), args.rounds)
        except Failure as failure:
            print(failure, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
