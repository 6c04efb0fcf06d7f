"""Compares what buildtc computes with ONNX Runtime, or with given arrays."""

import ctypes
import importlib
import mmap

import numpy as np
import onnxruntime
import pytest

from buildtc.cache.store import Store
from buildtc.engine.engine import Engine
from buildtc.errors import BuildtcError
from buildtc.rules.build import build
from buildtc.runtime import ArtifactError, load
from buildtc.stages import STAGES
from buildtc.workspace.labels import Label
from buildtc.workspace.root import Workspace

TOLERANCE = 1e-4
TARGETS = {
    "host": 'cpu_target(name = "host")',
    "avx2": 'cpu_target(name = "avx2", cpu = "x86-64-v3")',
    "sse": 'cpu_target(name = "sse", cpu = "x86-64-v2")',
}


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def random_feeds(loaded, seed=1):
    random = np.random.default_rng(seed)
    return {info.name: random.standard_normal(info.shape).astype(info.dtype) for info in loaded.metadata.inputs}


def assert_close(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        found, wanted = outputs[name], np.asarray(array, np.float64)
        assert (found.shape, found.dtype) == (wanted.shape, np.float32)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[~finite], wanted[~finite])
        assert np.linalg.norm(found[finite] - wanted[finite]) <= TOLERANCE * np.linalg.norm(wanted[finite]), name


def assert_right(source, model, **options):
    with load(source, **options) as loaded:
        feeds = random_feeds(loaded)
        assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


def fenced(array, at_end):
    """A copy that touches a page which cannot be read, so that a kernel that reads beyond it crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, size + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def build_in_process(project, model, targets=("host",), attributes=""):
    """Workers fork from this process, which has the tools imported: five times quicker than the command."""
    for module in ("buildtc.toolchains.llvm", *(stage.module for stage in STAGES)):
        importlib.import_module(module)
    rules = [TARGETS.get(target, target) for target in targets]  # A target's text may declare its policy after it.
    names = [rule.split('"')[1] for rule in rules]
    project.add(model, "\n".join([*rules, f'model(name = "net", src = "net.onnx", targets = {names}, {attributes})']))
    workspace = Workspace()
    engine = Engine(Store(workspace.cache), 1, lambda *_: None)
    engine.build(lambda: build(workspace, engine, [(Label("", "net"), False)]))
    return names


def refusal(project, model, targets=("host",), attributes=""):
    with pytest.raises(BuildtcError) as caught:
        build_in_process(project, model, targets, attributes)
    assert "a fault in buildtc" not in str(caught.value)
    return str(caught.value)


def check(project, model, feeds=None, expected=None, targets=("host", "avx2")):
    """Right on every target that runs here, with no read outside an input and nothing left over from the run
    before, and the same to the bit whatever the number of threads."""
    for target in build_in_process(project, model, targets):
        try:
            alone, together = (load("//:net", target=target, threads=threads) for threads in (1, 3))
        except ArtifactError as error:
            assert "this CPU lacks" in str(error) and target != "host"
            continue
        feeds = feeds or random_feeds(alone)
        expected = expected or onnxruntime_outputs(model, feeds)
        alone.run({name: np.full_like(array, np.nan) for name, array in feeds.items()})
        outputs = alone.run({name: fenced(array, at_end=True) for name, array in feeds.items()})
        assert_close(outputs, expected)
        for name, array in together.run({name: fenced(a, at_end=False) for name, a in feeds.items()}).items():
            np.testing.assert_array_equal(array, outputs[name])


def seeds(quick, long):
    """The first seeds run by default, and the rest under `-m long`."""
    return [seed if seed < quick else pytest.param(seed, marks=pytest.mark.long) for seed in range(long)]
