"""Tests and times the folder from `python -m bench.gpu.prepare` on an NVIDIA GPU. Exits with 1 if a part fails.

It needs numpy, msgpack, xxhash, cuda-bindings and torch. Missing a speed target does not change the exit status.
"""

import argparse
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench import report
from bench.gpu.folder import DEFAULT_LOADS, LOADS, SUFFIX, Prepared
from bench.gpu.measures import burst_of, require_right
from bench.processes import Failure
from bench.rounds import OURS, interleave
from buildtc.artifacts.ptx import FIRST_DRIVER, parse_version, ptx_runs_on
from buildtc.runtime import BuildtcError, Model, load
from buildtc.runtime.artifact import Artifact
from buildtc.runtime.backend import Unfit
from buildtc.runtime.cuda_driver import Device, devices

PARTS = ("variants", "threads", "dlpack", "loads", "speed")
THREADS, RUNS_PER_CASE, ROUNDS = 4, 16, 30


class Checks:
    """Each part raises if it fails, and may return figures to print."""

    def __init__(self, prepared: Prepared, device: Device) -> None:
        self._prepared, self._source = prepared, f"sha256:{prepared.digest}"
        targets = Artifact(self._source).manifest().targets
        self._precisions = {target["name"]: target.get("precision") for target in targets}
        self._fits = {
            target["name"]: ptx_runs_on(target["sm"], device.chip)
            and FIRST_DRIVER[parse_version(target["ptx"])] <= device.driver
            for target in targets
        }

    def steps(self, parts: Sequence[str]) -> Iterator[tuple[str, Callable[[], str]]]:
        for part in parts:
            if part == "variants":
                yield from ((f"variant {name}", partial(self.variant, name)) for name in self._fits)
            else:
                yield part, getattr(self, part)

    def _load(self, target: str | None = None) -> Model:
        return load(self._source, target=target)

    def variant(self, name: str) -> str:
        if not self._fits[name]:
            return "not for this chip and driver"
        with self._load(name) as model:
            for feeds, expected in self._prepared.cases * 2:
                require_right(model.run(feeds), expected, self._precisions[name])
        return "passed"

    def threads(self) -> str:
        cases = self._prepared.cases * RUNS_PER_CASE
        with self._load() as one, self._load() as other, ThreadPoolExecutor(THREADS) as pool:
            runs = [(pool.submit(model.run, feeds), expected) for feeds, expected in cases for model in (one, other)]
            for future, expected in runs:
                require_right(future.result(), expected)
        return "passed"

    def dlpack(self) -> str:
        from bench.gpu import with_torch

        with_torch.check_dlpack(self._prepared, self._load())
        return "passed"

    def loads(self) -> str:
        """One of the four is the default itself, so its ratio shows the noise."""
        if not self._fits[DEFAULT_LOADS]:
            return "not for this chip and driver"
        models = {OURS: self._load(DEFAULT_LOADS)} | {name: self._load(name) for name in LOADS}
        feeds, _ = self._prepared.cases[0]
        turns = {name: partial(burst_of, partial(model.run, feeds)) for name, model in models.items()}
        row = report.Row("The default loads", interleave(turns, ROUNDS, warm_up=1), report.Target(1))
        return f"\n{report.render(row)}"

    def speed(self) -> str:
        from bench.gpu import with_torch

        return "".join(f"\n{report.render(row)}" for row in with_torch.speed(self._prepared, self._load(), ROUNDS))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.check", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args(arguments)
    models = sorted(args.folder.glob(f"*{SUFFIX}"))
    if not models:
        parser.error(f"{args.folder} has no prepared model. Run python -m bench.gpu.prepare first.")
    try:
        device = devices()[0]
    except Unfit as reason:
        print(f"error: this check {reason}", file=sys.stderr)
        return 1
    print(device)
    os.environ["BUILDTC_CACHE"] = str(args.folder.resolve())
    status = 0
    for path in models:
        for title, step in Checks(pickle.loads(path.read_bytes()), device).steps(args.only):
            try:
                outcome = step()
            except (Failure, BuildtcError, ImportError) as error:
                outcome, status = f"FAILED: {error}", 1
            print(f"{path.stem}: {title}: {outcome}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
