"""Runs the onnx package's node tests through the build and the loader: `python tests/conformance.py --help`."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter, deque
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import onnx
from support import opencl
from support.cuda.builds import PtxBuild, ptx_target
from support.node_cases import node_cases
from support.projects import REPOSITORY, Project
from support.reference import build_in_process

from buildtc.errors import BuildtcError
from buildtc.graph.operators import OPERATORS
from buildtc.graph.support import OPSETS
from buildtc.runtime import load

PASSED, REFUSED, WRONG, CRASHED = VERDICTS = ("passed", "refused", "wrong", "crashed")
MANUAL, HEADING = REPOSITORY / "docs/operators.md", "## Conformance\n"


def _on_cpu(project, model):
    build_in_process(project, model)
    return lambda: load("//:net", threads=1)


def _on_opencl(project, model):
    build_in_process(project, model, [opencl.BUFFERS])
    return lambda: load("//:net", device=opencl.device_number(opencl.OCLGRIND))


def _on_ptx(project, model):
    """It is assembled, and the IR that it came from runs on the host."""
    build = PtxBuild(project, model, [ptx_target("gpu", "sm_80", cubin=True)])
    return lambda: build.on_host("gpu")


TARGETS = {"cpu": _on_cpu, "opencl": _on_opencl, "ptx": _on_ptx}


def judge(project, case, target):
    """The verdict, and what to say about it. Only the planner may refuse, and it must name the node."""
    try:
        try:
            loader = TARGETS[target](project, case.model)
        except BuildtcError as error:
            clean = re.search(r"\bnodes? '", str(error)) and not re.search("a fault in buildtc|died", str(error))
            return REFUSED if clean else CRASHED, str(error).partition("net.onnx: ")[2] or str(error)
        outputs = loader().run(case.feeds)
    except Exception:
        return CRASHED, traceback.format_exc(limit=-3)
    difference = _difference(case, outputs, case.expected)
    return WRONG if difference else PASSED, difference


def _difference(case, outputs, expected):
    try:
        assert list(outputs) == list(expected), f"the outputs are {list(outputs)}"
        for name, wanted in expected.items():
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], wanted, case.rtol, case.atol, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(outputs[name], wanted, err_msg=name, strict=True)
    except AssertionError as error:
        return str(error)
    return ""


def _serve(connection, cases, target, folder):
    project = Project(Path(tempfile.mkdtemp(dir=folder)), None)
    os.chdir(project.root)
    while (number := connection.recv()) is not None:
        connection.send(judge(project, cases[number], target))


def judge_all(cases, target, jobs):
    """Yields each case with its verdict and message. A process that dies costs only the case that it was on."""
    context, waiting, busy = multiprocessing.get_context("fork"), deque(range(len(cases))), {}
    with tempfile.TemporaryDirectory() as folder:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, cases, target, folder))
                process.start()
                theirs.close()
                ours.send(waiting[0])
                busy[ours] = process, waiting.popleft()
            for connection in wait(list(busy)):
                process, number = busy.pop(connection)
                try:
                    verdict = connection.recv()
                    connection.send(waiting[0] if waiting else None)
                    if waiting:
                        busy[connection] = process, waiting.popleft()
                except EOFError:
                    verdict = CRASHED, "the process died"
                if connection not in busy:
                    process.join()
                yield cases[number], *verdict


def summary(verdicts):
    counts = Counter(verdicts)
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS)


def table(verdicts):
    """The manual's last section. A test of a function's body counts for the function."""
    counts = Counter((case.operator, verdicts[case.name]) for case in node_cases())
    lines = [
        HEADING,
        f"Of the {len(verdicts):,} node tests of onnx {onnx.__version__} with plain tensors in the default domain:",
        f"**{summary(verdicts.values())}**, on the CPU. `python tests/conformance.py --write` runs them",
        "and writes this section.",
        "",
        "| Operator | Opsets | Passed | Refused |",
        "|---|---|--:|--:|",
    ]
    for name in sorted({*OPERATORS, *(case.operator for case in node_cases())}):
        opsets = [opset for opset in OPSETS if onnx.defs.has(name, opset) and (name, opset) != ("Scan", 8)]
        if name in OPERATORS or (opsets and counts[name, PASSED]):
            support = f"from {opsets[0]}{'' if name in OPERATORS else ', as a function'}"
        else:
            support = "not supported"
        lines.append(f"| `{name}` | {support} | {counts[name, PASSED]} | {counts[name, REFUSED]} |")
    return "\n".join([*lines, ""])


def main():
    parser = argparse.ArgumentParser(description="Runs the onnx package's node tests.")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for test names or operators")
    parser.add_argument("--target", choices=TARGETS, default="cpu")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only every Nth test")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--write", action="store_true", help="put the results in docs/operators.md")
    options = parser.parse_args()
    if options.write and (options.pattern or options.every != 1 or options.target != "cpu"):
        parser.error("--write needs every test, on the CPU")
    cases = [case for case in node_cases() if any(re.search(options.pattern, s) for s in (case.name, case.operator))]
    verdicts = {}
    for case, verdict, message in judge_all(cases[:: options.every], options.target, options.jobs):
        verdicts[case.name] = verdict
        if verdict != PASSED:
            print(f"{verdict} {case.name}: {' '.join(message.split())[:500]}", flush=True)
    print(summary(verdicts.values()))
    if options.write:
        MANUAL.write_text(MANUAL.read_text().partition(HEADING)[0] + table(verdicts))
    return not {WRONG, CRASHED}.isdisjoint(verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
