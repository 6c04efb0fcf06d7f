"""`buildtc run` and `buildtc bench`, and finding the first wrong kernel, on every back end."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support.cuda.builds import PtxBuild, ptx_target
from support.cuda.child import with_driver
from support.cuda.driver import build_library
from support.cuda.retarget import host_library
from support.inside import HOSTILE, call, hostile, record
from support.nets import Net, small_encoder, small_mobilenet, tiny
from support.opencl import ALL_TEXTURES, POCL, device_number, target
from support.projects import ONE_MODEL
from support.random_graphs import random_graph
from support.reference import assert_close, build_in_process, onnxruntime_outputs, random_feeds, seeds

from buildtc.cli import peak
from buildtc.errors import UsageError
from buildtc.runtime import load
from buildtc.stages.comparison import compare
from buildtc.toolchains import ptx_printer

TWO_DIMS = 'dims = {"batch": up_to(3), "length": up_to(16)}'
QUICK = ("--runs", 3, "--seconds", 0)
X = np.linspace(-1, 1, 10, dtype=np.float32).reshape(2, 5)


def test_run_builds_first_and_writes_or_summarises(warm_project):
    project = warm_project
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    for seed in (0, 1):
        project.add(tiny(seed))
        result = project.run("run", ":net", "--input", "x=x.npy", "-o", "y.npy", "--json")
        expected = onnxruntime_outputs(tiny(seed), {"x": X})
        assert_close({"y": np.load("y.npy")}, expected)
        summary = json.loads(result.stdout)["outputs"]["y"]
        assert (summary["max"], summary["argmax"]) == (pytest.approx(expected["y"].max()), expected["y"].argmax())
    assert "float32[2, 3]" in call("run", "buildtc-out/net", "-i", "x.npy")
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(Path("x.npy").read_bytes())
        assert "float32[2, 3]" in call("run", ":net", "-i", f"x=/dev/fd/{reader}")
    np.save("nan.npy", X * np.nan)
    assert record("run", ":net", "-i", "nan.npy")["outputs"]["y"]["not_finite"] == 6
    np.save("double.npy", X.astype(np.float64))
    np.save("pickle.npy", np.array([{}]))
    for words, problem in (
        ([], "input 'x' is missing"),
        (["-i", "z=x.npy"], "no input 'z'"),
        (["-i", "x=none.npy"], "No such file"),
        (["-i", "x=pickle.npy"], "plain arrays"),
        (["-i", "x=double.npy"], "float64"),
        (["-i", "x.npy", "-i", "x.npy"], "twice"),
        (["--random", "--dim", "n=1"], "no run-time dimension"),
        (["--random", "-o", "z=z.npy"], "no output 'z'"),
    ):
        with pytest.raises(UsageError, match=problem):
            call("run", ":net", *words)
    project.write("net.onnx", b"broken")
    assert project.run("run", ":net", "--random").returncode == 1


def test_names_do_not_choose_where_outputs_go(warm_project):
    build_in_process(warm_project, hostile())
    np.save("x.npy", X)
    expected = onnxruntime_outputs(hostile(), {f"in={HOSTILE}": X})
    found = record("run", ":net", "-i", f"in={HOSTILE}=x.npy", "-o", "all.npz", "-o", "out")["outputs"]
    assert_close(dict(np.load("all.npz")), expected)
    assert sorted(Path(summary["files"][1]) for summary in found.values()) == sorted(Path("out").iterdir())


def check_profile(result):
    latency, kernels = result["latency_ms"], result["kernels"]
    assert result["runs"] == 3 and 0 < latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
    assert result["peak_gflops"] > 0 and result["flops"] == sum(kernel["flops"] for kernel in kernels) > 0
    assert all(kernel["gflops"] == pytest.approx(kernel["flops"] / kernel["ms"] / 1e6) for kernel in kernels)


def test_dimensions_are_chosen_or_follow_the_inputs(warm_project):
    build_in_process(warm_project, small_encoder(), attributes=TWO_DIMS)
    np.savez("ids.npz", ids=np.ones((2, 5), np.int64))
    assert record("run", ":net", "-i", "ids.npz", "--random")["outputs"]["y"]["shape"] == [2, 5, 10]
    (most,) = record("bench", ":net", *QUICK)["targets"]
    (less,) = record("bench", ":net", *QUICK, "--dim", "batch=1", "--profile", "--threads", 2)["targets"]
    assert (most["dims"], less["dims"]) == ({"batch": 3, "length": 16}, {"batch": 1, "length": 16})
    assert most["flops"] == 3 * less["flops"]
    check_profile(less)
    for words, problem in (
        (["--dim", "length=17"], "from 1 to 16"),
        (["--dim", "batch=1", "-i", "ids.npz"], "against"),
    ):
        with pytest.raises(UsageError, match=problem):
            call("bench", ":net", *words)
    with pytest.raises(UsageError, match=r"is missing.*int64\[2, length\]"):
        call("run", ":net", "--dim", "batch=2")
    np.savez("ids.npz", ids=np.full((2, 5), 50))
    with pytest.raises(UsageError, match="an index is out of range"):
        call("run", ":net", "-i", "ids.npz", "--random")


def verdict(artifact, model, target, arrays=None, tolerance=1e-4):
    """Of the artifact, against ONNX Runtime on a model that may be another."""
    folder = Path(artifact).parent.with_name("job")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(artifact, folder / "artifact")
    onnx.save(model, folder / "onnx")
    (folder / "data").mkdir()
    np.savez(folder / "data/case.npz", **arrays or {})
    return compare(folder, target, tolerance, ["case.npz"] if arrays else [])


def check_blame(artifact, make, target, op_types=("Conv", "Gemm", "MatMul"), every=1, tolerance=1e-4):
    """With one node's weights changed, its kernel is named, and so every kernel before it was read back right."""
    kernels = record("inspect", artifact, "--target", target)["targets"][0]["kernels"]
    weights = [tensor.name for tensor in make().graph.initializer]
    nodes = [node for node in make().graph.node if node.op_type in op_types and node.input[1] in weights]
    for node in nodes[::-every]:
        tensor = (model := make()).graph.initializer[weights.index(node.input[1])]
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 2, tensor.name))
        status, message = verdict(artifact, model, target, tolerance=tolerance)
        step = int(re.search(r"first kernel whose output differs is \w+ \(step (\d+)", message)[1])
        assert status == "failed" and node.name in kernels[step]["onnx_nodes"] and kernels[step]["name"] in message
    assert nodes


def test_the_first_wrong_kernel_on_the_cpu(warm_project):
    build_in_process(warm_project, small_mobilenet())
    check_blame(warm_project.out("net"), small_mobilenet, "host")
    build_in_process(warm_project, small_encoder(), attributes=TWO_DIMS)
    check_blame(warm_project.out("net"), small_encoder, "host", every=2)


def test_the_command_names_the_kernel(warm_project):
    net = Net()
    exact = net.MaxPool(net.input(1, 4, 8, 8), kernel_shape=[2, 2])
    model = net.model(net.MaxPool(net.Tanh(net.conv(exact, 4, 8, (3, 3))), kernel_shape=[2, 2], output="y"))
    np.savez("case.npz", **{"in:x": np.zeros((1, 4, 8, 8), np.float32), "out:y": np.ones((1, 8, 4, 4), np.float32)})
    rules = 'model_test(name = "a", model = ":net", tolerance = 1e-12)\n'
    warm_project.add(model, ONE_MODEL + rules + 'model_test(name = "b", model = ":net", data = ["case.npz"])')
    result = warm_project.run("test", "//...", "--json")
    strict, data = (test["message"] for test in json.loads(result.stdout)["tests"])
    assert result.returncode == 1 and "nodes 'Conv1', 'Tanh2'" in strict and "MaxPool" not in strict
    assert "node 'MaxPool3'" in data and "Every kernel agrees with ONNX Runtime" in data


def four_layers():
    """The third result shares an image with the first, which is larger, and its channels end within a pixel."""
    net = Net()
    x = net.conv(net.Relu(net.conv(net.input(1, 3, 5, 7), 3, 12)), 12, 8, strides=[2, 2])
    return net.model(net.conv(net.conv(x, 8, 6), 6, 1))


def test_opencl(warm_project):
    device = device_number(POCL)
    build_in_process(warm_project, four_layers(), [target("textures", ALL_TEXTURES)])
    check_profile(*record("bench", ":net", "--profile", "--device", device, *QUICK)["targets"])
    check_blame(warm_project.out("net"), four_layers, "textures")


@pytest.mark.parametrize("precision", ["float16", pytest.param("bfloat16", marks=pytest.mark.long)])
def test_16_bit_images_are_read_back(warm_project, precision):
    device_number(POCL)
    build_in_process(warm_project, four_layers(), [target("textures", ALL_TEXTURES, precision=precision)])
    check_blame(warm_project.out("net"), four_layers, "textures", every=4, tolerance=2e-2)


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_a_right_kernel_is_never_blamed(warm_project, seed):
    build_in_process(warm_project, model := random_graph(seed))
    with load("//:net") as loaded:
        feeds = random_feeds(loaded)
    arrays = {f"in:{name}": array for name, array in feeds.items()}
    arrays |= {f"out:{name}": array * 2 + 1 for name, array in onnxruntime_outputs(model, feeds).items()}
    assert "Every kernel agrees" in verdict(warm_project.out("net"), model, "host", arrays)[1]


@pytest.fixture
def artifact(warm_project):
    return PtxBuild(warm_project, small_mobilenet(side=8), [ptx_target("gpu", "sm_80")])


@pytest.fixture
def folder(artifact, warm_project):
    return warm_project.out("net")


@pytest.fixture
def driver(artifact, tmp_path):
    graph = json.loads((artifact.folder / "gpu/graph.json").read_text())
    gpu = SimpleNamespace(kind="cuda", graph=graph, entry={"sm": "sm_80", "ptx": "7.0"})
    source = ptx_printer.print_kernel(peak.chains(4, peak._GPU_CHAINS, peak.gpu_threads(gpu)))
    (tmp_path / "peak.so").write_bytes(host_library([source]))
    ptx = peak.gpu_code(gpu, 4)
    return build_library(tmp_path), artifact.images() | {ptx.encode(): (ptx, str(tmp_path / "peak.so"))}


@with_driver
def test_cuda(driver, folder):
    check_profile(*record("bench", folder, "--profile", *QUICK)["targets"])
    assert record("run", folder, "--random")["target"] == "gpu"
    check_blame(folder, lambda: small_mobilenet(side=8), "gpu", every=3)
