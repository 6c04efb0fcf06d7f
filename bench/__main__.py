"""Times buildtc beside its peers on any ONNX files. Exits with 1 if buildtc could not be measured.

A row's target is the one set for MobileNetV2, and the summary's are for a set of models. Missing one does not change
the exit status.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from bench import builds, deploy, report, runs, scale, sizes, watching
from bench.processes import Failure
from bench.rounds import OURS
from bench.subject import Subject, prepare
from bench.workspace import compile_bytecode

Benchmarks = Mapping[str, tuple[Callable[[Subject, int], Iterator[report.Row]], int]]

# Each benchmark, and its default number of rounds: few where a peer takes seconds.
BENCHMARKS: Benchmarks = {
    "cold": (builds.cold, 3),
    "noop": (builds.nothing_changed, 30),
    "weights": (builds.weights_changed, 3),
    "inference": (runs.inference, 30),
    "bfloat16": (runs.bfloat16, 20),
    "avx2": (runs.avx2, 30),
    "busy": (runs.busy, 10),
    "workspace": (deploy.workspace_size, 1),
    "load": (runs.first_result, 10),
    "watch": (watching.weights_saved, 3),
    "layer": (watching.layer_saved, 3),
    "call": (deploy.one_call, 30),
    "c": (deploy.first_result_in_c, 30),
    "many": (scale.many_models, 20),
    "dims": (sizes.run_time_dimensions, 20),
    "nodes": (sizes.many_nodes, 2),
    "large": (scale.many_weights, 2),
}
# These make their own models or need more options, so they run for the first model alone.
ONCE = ("many", "large", "dims", "nodes")
ON_REQUEST = (*ONCE, "bfloat16", "avx2", "busy")


def benchmark_names(benchmarks: Benchmarks, text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(benchmarks):
        raise argparse.ArgumentTypeError(f"choose from {','.join(benchmarks)}")
    return names


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError("write NAME=SIZE, such as batch=1")
    return name, count(size)


def parse_arguments(benchmarks: Benchmarks) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add, usual = parser.add_argument, [name for name in benchmarks if name not in ON_REQUEST]
    add("models", nargs="+", type=Path, metavar="MODEL.onnx")
    add("--only", type=partial(benchmark_names, benchmarks), default=usual, help=f"some of {','.join(benchmarks)}")
    add("--rounds", type=count, metavar="N", help="turns for each contestant (default: 3 to 30, by row)")
    add("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    add("--dim", type=dimension, action="append", default=[], metavar="NAME=SIZE", help="bind a dimension")
    add("--up-to", type=dimension, action="append", default=[], metavar="NAME=MOST", help="for the dims row")
    add("--cpu", help="what buildtc, IREE and TVM compile for (ONNX Runtime and OpenVINO use the host)")
    return parser.parse_args()


def main(benchmarks: Benchmarks) -> int:
    args = parse_arguments(benchmarks)
    setting = report.setting(args.cpu)
    print(", ".join(f"{key}: {value}" for key, value in setting.items()), flush=True)
    compile_bytecode()

    status = 0
    rows = []
    for path in args.models:
        print(f"\n{path}", flush=True)
        with tempfile.TemporaryDirectory(prefix="buildtc-bench-") as scratch:
            try:
                subject = prepare(path, dict(args.dim), args.cpu, Path(scratch), dict(args.up_to))
            except Failure as failure:
                print(f"{path}: {failure}", file=sys.stderr)
                status = 1
                continue
            for name in (name for name in args.only if name not in ONCE or path == args.models[0]):
                benchmark, default_rounds = benchmarks[name]
                for row in benchmark(subject, args.rounds or default_rounds):
                    print(report.render(row), flush=True)
                    rows.append((path, row))
                    if OURS in row.results.failures:
                        status = 1
    if len(args.models) > 1:
        print(f"\n{report.summary(row for _, row in rows)}")
    if args.json:
        records = [{"model": str(path), **report.record(row)} for path, row in rows]
        args.json.write_text(json.dumps({"setting": setting, "rows": records}, indent=1) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
