"""The rows about size: a workspace of many models, and one model with many weights. They make their own models."""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.builds import SETTLING_SECONDS
from bench.processes import Failure, console_script, run
from bench.report import Row, Target
from bench.rounds import OURS, Results, interleave
from bench.subject import Subject

PACKAGES, MODELS_EACH = 10, 100
SIDE, LAYERS = 4096, 16  # 1 GiB of float32.
MEMORY_LIMIT = 1.5e9
NOISE = 1.15  # What "the same cost" allows.


def many_models(subject: Subject, rounds: int) -> Iterator[Row]:
    large, small, bazel_root = (subject.new_folder() for _ in range(3))
    _write_workspace(large, PACKAGES, MODELS_EACH)
    _write_workspace(small, 1, 1)

    @cache
    def prepare(root: Path) -> None:
        _build(root, "//...")
        time.sleep(SETTLING_SECONDS)

    def no_op(root: Path, label: str) -> float:
        prepare(root)
        seconds, ran = _build(root, label)
        if ran:
            raise Failure(f"nothing changed, yet {ran} actions ran")
        return seconds

    turns = {OURS: partial(no_op, large, "//p0:m0"), "with one model": partial(no_op, small, "//p0:m0")}
    title = f"Nothing changed, among {PACKAGES * MODELS_EACH} models"
    yield Row(f"{title}: one label", interleave(turns, rounds, warm_up=1), Target(NOISE, allowance=True))

    _write_bazel_workspace(bazel_root / "workspace")
    bazel = partial(_bazel, bazel_root)
    try:
        turns = {OURS: partial(no_op, large, "//..."), "Bazel": partial(bazel, "build", "//...")}
        # The first turn builds, and the rest of the warm-up lets Bazel's virtual machine compile itself.
        yield Row(f"{title}: //...", interleave(turns, rounds, warm_up=20), Target(2))
    finally:
        with suppress(Failure):
            bazel("shutdown")


def many_weights(subject: Subject, rounds: int) -> Iterator[Row]:
    roots = {layers: subject.new_folder() for layers in (LAYERS, LAYERS // 4)}
    for layers, root in roots.items():
        _write_chain(root / "model.onnx", layers, SIDE, seed=0)
        (root / "buildtc.toml").touch()
        (root / "BUILD").write_text('model(name = "model", src = "model.onnx")\n')

    def cold(layers: int) -> tuple[float, float]:
        """The seconds and the peak of memory, for as many cold builds as make 1 GiB. Nothing is deleted until they are
        all done: a small build that reuses the pages of the last is quicker for that alone."""
        folders = [subject.new_folder() for _ in range(LAYERS // layers)]
        try:
            for folder in folders:
                shutil.copytree(roots[layers], folder, copy_function=os.link, dirs_exist_ok=True)
            peak, seconds = _peak_memory(lambda: sum(_build(folder, "//...")[0] for folder in folders))
        finally:
            for folder in folders:
                shutil.rmtree(folder)
        return seconds, peak

    results = interleave({OURS: partial(cold, LAYERS), "in four models": partial(cold, LAYERS // 4)}, rounds)
    yield Row("1 GiB of weights: cold build", results.map(lambda s: s[0]), Target(NOISE, allowance=True))
    if OURS in results.samples:
        memory = Results({OURS: [peak for _, peak in results.samples[OURS]], "the limit": [MEMORY_LIMIT]}, {})
        yield Row("1 GiB of weights: memory beyond mapped files", memory, Target(1, allowance=True), unit="bytes")


def _build(root: Path, label: str) -> tuple[float, int]:
    """The seconds, and the number of actions that ran."""
    finished = run([console_script("buildtc"), "build", label, "--json"], root, BUILDTC_CACHE=str(root / ".cache"))
    return finished.seconds, sum(counts["run"] for counts in json.loads(finished.stdout)["actions"].values())


def _bazel(folder: Path, *words: str) -> float:
    if not (program := shutil.which("bazel")):
        raise Failure("not installed: there is no bazel on PATH. Debian's package is bazel-bootstrap")
    options = [f"--output_user_root={folder / 'output'}", "--max_idle_secs=120"]
    return run([program, *options, *words], folder / "workspace").seconds


def _write_chain(path: Path, layers: int, side: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    ports = [helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, side]) for n in (0, layers)]
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(layers)]
    model = helper.make_model(helper.make_graph(nodes, "chain", ports[:1], ports[1:]))
    for number in range(layers):
        model.graph.initializer.append(numpy_helper.from_array(random.random((side, side), np.float32), f"w{number}"))
    onnx.save(model, path)


def _write_workspace(root: Path, packages: int, each: int) -> None:
    """Each model has its own file and weights."""
    (root / "buildtc.toml").touch()
    for package in range(packages):
        (folder := root / f"p{package}").mkdir()
        for number in range(each):
            _write_chain(folder / f"m{number}.onnx", 1, 8, seed=package * each + number)
        (folder / "BUILD").write_text("".join(f'model(name = "m{n}", src = "m{n}.onnx")\n' for n in range(each)))


def _write_bazel_workspace(root: Path) -> None:
    for package in range(PACKAGES):
        (folder := root / f"p{package}").mkdir(parents=True)
        for number in range(MODELS_EACH):
            (folder / f"m{number}.in").write_text(f"{package} {number}")
        rule = 'genrule(name = "m{0}", srcs = ["m{0}.in"], outs = ["m{0}.out"], cmd = "cp $< $@")\n'
        (folder / "BUILD").write_text("".join(map(rule.format, range(MODELS_EACH))))
    (root / "WORKSPACE").touch()


def _peak_memory(work: Callable[[], float]) -> tuple[float, float]:
    """The most anonymous memory that our descendants held together, sampled every 10 ms, and the work's result."""
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(_anonymous_bytes_below(Path("/proc/self")))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result = work()
    finally:
        done.set()
        sampler.join()
    return max(samples), result


def _anonymous_bytes_below(process: Path) -> int:
    total = 0
    with suppress(OSError):
        for number in (n for task in process.glob("task/*/children") for n in task.read_text().split()):
            lines = (child := Path("/proc", number)).joinpath("status").read_text().splitlines()
            total += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))
            total += _anonymous_bytes_below(child)
    return total
