"""`buildtc bench`: the latency of each target that runs here, and with `--profile` each kernel's time and rate."""

from __future__ import annotations

import json
import sys
from argparse import Namespace

from buildtc.cli.subject import Subject
from buildtc.cli.survey import Record, operators
from buildtc.cli.text import counted, duration, figure, print_table, printable
from buildtc.cli.timing import measure
from buildtc.runtime import UnfitError


def bench_command(args: Namespace) -> None:
    subject = Subject(args)
    results = [measure(subject, subject.target(name), args, args.profile) for name in subject.target_names]
    reasons = [result["skipped"] for result in results if "skipped" in result]
    if len(reasons) == len(results) or (reasons and args.target):
        raise UnfitError.of(subject.name, reasons)
    if args.json:
        print(json.dumps({"artifact": subject.name, "digest": subject.digest, "targets": results}))
        return
    sys.stderr.writelines(f"note: {reason}\n" for reason in reasons)
    for number, result in enumerate(result for result in results if "skipped" not in result):
        print("\n" * bool(number) + printable(f"{subject.name} on {result['target']}: {conditions(result)}"))
        latency = result["latency_ms"]
        times = [duration(milliseconds / 1e3) for milliseconds in latency.values()]
        print_table([[*latency, "GFLOP/s"], [*times, rate(result)]], right=range(len(latency) + 1))
        if args.profile:
            _print_profile(result)


def conditions(result: Record) -> str:
    device = result["device"] or counted(result["threads"], "thread")
    return ", ".join([counted(result["runs"], "run"), device, *(f"{k} = {v}" for k, v in result["dims"].items())])


def rate(timed: Record) -> str:
    return "-" if timed["gflops"] is None else figure(timed["gflops"])


def share(part: float | None, whole: float) -> str:
    return f"{part / whole:.1%}" if part is not None and whole else "-"


def _print_profile(result: Record) -> None:
    kernels, peak = result["kernels"], result["peak_gflops"]
    total = sum(kernel["ms"] for kernel in kernels)
    print(f"\n  The kernels take {duration(total / 1e3)} in all. The measured peak is {figure(peak)} GFLOP/s.")
    rows = [["Step", "Kernel", "Time", "Share", "GFLOP/s", "Of peak", "ONNX nodes"]]
    for kernel in kernels:
        figures = [
            duration(kernel["ms"] / 1e3),
            share(kernel["ms"], total),
            rate(kernel),
            share(kernel["gflops"], peak),
        ]
        rows.append([kernel["step"], kernel["name"], *figures, f"{kernel['onnx_nodes'][0]} ({operators(kernel)})"])
    print_table(rows, right=(0, 2, 3, 4, 5))
