"""Finding, checking and running an artifact."""

import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
import pytest
from onnx import TensorProto
from support.nets import Net, small_mobilenet, tiny
from support.reference import assert_right, build_in_process, random_feeds

from buildtc.runtime import ArtifactError, UsageError, load
from buildtc.runtime import cpu as cpu_runner
from buildtc.runtime.cores import usable_cores

X = np.ones((2, 5), np.float32)


@pytest.fixture
def built(warm_project):
    build_in_process(warm_project, tiny())
    return warm_project


@pytest.fixture
def threaded(warm_project):
    """A model that is large enough to use its pool, with inputs and the outputs that they give."""
    build_in_process(warm_project, small_mobilenet(side=128))
    with load("//:net", threads=3) as model:
        feeds = [random_feeds(model, seed) for seed in range(6)]
        yield model, [(feed, model.run(feed)["y"]) for feed in feeds]


def python(script, *launcher):
    return subprocess.run([*launcher, sys.executable, "-c", script], capture_output=True, text=True, timeout=100)


def threads():
    return set(os.listdir("/proc/self/task"))


def test_by_label_folder_and_digest(built, tmp_path):
    digest = built.build().digest()
    shutil.copytree(built.out("net"), tmp_path / "copy")
    for source in ("//:net", ":net", "buildtc-out/net", tmp_path / "copy", digest):
        assert_right(source, tiny())
    shutil.rmtree(built.root / "buildtc-out")
    assert_right(digest, tiny())
    assert_right(tmp_path / "copy", tiny())


@pytest.mark.parametrize(
    ("source", "fix"), [("//:other", "buildtc build //:other"), ("nowhere", "cp -rL"), ("sha256:" + "0" * 64, "Build")]
)
def test_no_such_artifact(built, source, fix):
    with pytest.raises(ArtifactError, match=f"no artifact.*{fix}"):
        load(source)


def test_it_imports_none_of_the_compiler_and_maps_the_weights(built):
    script = "import sys; from buildtc.runtime import load; m = load('//:net'); print(*sys.modules)"
    output = python(f"{script}; print(open('/proc/self/maps').read())").stdout
    assert "host/weights.bin" in output
    assert not {"onnx", "llvmlite", "pydantic", "rich", "starlark", "buildtc.engine"} & set(output.split())


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"X": X}, "no input 'X'. The inputs are: x"),
        ({"x": X, "extra": X}, "no input 'extra'"),
        ({}, "input 'x' is missing"),
        (X, "takes a dict"),
        ({"x": X[:1]}, r"has shape \(1, 5\), but the model was built for \(2, 5\)"),
        ({"x": X.astype(np.float64)}, "is float64, but the model takes float32"),
        ({"x": X.astype(">f4")}, "is >f4"),
    ],
)
def test_wrong_inputs(built, feeds, message):
    with pytest.raises(UsageError, match=message):
        load("//:net").run(feeds)


def test_wrong_calls(built):
    for options in ({"threads": 0}, {"threads": 1.5}, {"target": "gpu"}):
        with pytest.raises(UsageError, match=next(iter(options))):
            load("//:net", **options)
    model = load("//:net")
    model.close()
    with pytest.raises(UsageError, match="closed"):
        model.run({"x": X})


def test_any_strides_and_outputs_that_the_caller_owns(built):
    model = load("//:net")
    x = random_feeds(model)["x"]
    first = model.run({"x": x})["y"]
    expected = first.copy()
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (np.asfortranarray(x), x.repeat(2, axis=1)[:, ::2], x[::-1].copy()[::-1], unaligned):
        np.testing.assert_array_equal(model.run({"x": view})["y"], expected)
    model.run({"x": X})
    model.close()
    np.testing.assert_array_equal(first, expected)


@pytest.mark.parametrize(
    "name", ["manifest.msgpack", "host/graph.json", "host/metadata.json", "host/weights.bin", "host/libnet.so"]
)
def test_a_damaged_artifact_is_refused(built, name):
    file = built.out(f"net/{name}")
    good = file.read_bytes()
    flips = [good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(0, len(good), len(good) // 500 + 1)]
    for content in (b"", good[:-1], good + b"\0", bytes(len(good)), *flips, None):
        file.unlink() if content is None else file.write_bytes(content)
        with pytest.raises(ArtifactError, match=name):
            load("//:net")


def test_a_newer_format_is_refused(built):
    built.out("net/manifest.msgpack").write_bytes(msgpack.packb({"format": 99}))
    with pytest.raises(ArtifactError, match=r"format 99.*Upgrade"):
        load("//:net")


def test_a_cpu_that_lacks_features_gets_an_error_or_a_lower_target(warm_project, tool):
    avx512 = 'cpu_target(name = "avx512", cpu = "x86-64-v4")'
    build_in_process(warm_project, tiny(), ["sse", avx512, "avx2"])
    script = (
        "import numpy as np; from buildtc.runtime import load\n"
        "model = load('//:net'); model.run({'x': np.ones((2, 5), 'f')}); print(model.target)\n"
        "load('//:net', target='avx512')"
    )
    for cpu, best in (("Haswell,-f16c", "sse"), ("Haswell", "avx2")):
        result = python(script, tool("qemu-x86_64"), "-cpu", cpu)
        assert result.stdout == f"{best}\n"
        assert "UnfitError" in result.stderr and "avx512f" in result.stderr and "this CPU lacks" in result.stderr


def test_a_rebuild_gives_new_code_and_leaves_the_old_running(built):
    old = load("//:net")
    before = old.run({"x": X})["y"]
    net = Net(5)
    changed = net.model(net.Tanh(net.MatMul(net.input(2, 5), net.weight(5, 3))))
    build_in_process(built, changed)
    assert_right("//:net", changed)
    np.testing.assert_array_equal(old.run({"x": X})["y"], before)


def test_runs_from_several_threads(threaded):
    model, cases = threaded
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda case: np.array_equal(model.run(case[0])["y"], case[1]), cases * 100))


def test_runs_after_a_fork_in_the_middle_of_runs(threaded):
    model, cases = threaded

    def right(case):
        return all(np.array_equal(model.run(case[0])["y"], case[1]) for _ in range(30))

    with ThreadPoolExecutor(1) as pool:
        background = pool.map(right, cases)
        children = []
        for case in cases:
            children.append(os.fork())
            if not children[-1]:
                status = 1
                try:
                    status = 0 if right(case) and len(threads()) == 3 else 1
                    model.close()
                finally:
                    os._exit(status)
        assert all(background)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(cases)


def test_a_run_releases_the_gil_and_survives_close(warm_project):
    net = Net()
    x = net.input(600, 600)
    build_in_process(warm_project, net.model(net.MatMul(net.MatMul(net.MatMul(x, x), x), x, output="y")))
    model, results = load("//:net", threads=2), []
    feeds = {"x": np.eye(600, dtype=np.float32)}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Now this thread goes on only if the other gives the GIL up.
    try:
        runner = threading.Thread(target=lambda: results.append(model.run(feeds)))
        runner.start()
        seen_running = not results
        model.close()
    finally:
        sys.setswitchinterval(interval)
    runner.join()
    assert seen_running
    np.testing.assert_array_equal(results[0]["y"], feeds["x"])


def test_idle_threads_sleep_and_close_gives_everything_back(threaded):
    def holdings():
        return threads(), len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("libnet.so")

    before = holdings()
    model = load("//:net", threads=4)
    model.run(threaded[1][0][0])
    workers = threads() - before[0]
    assert len(workers) == 3

    def activity():
        time.sleep(0.2)
        return [Path(f"/proc/self/task/{worker}/schedstat").read_text() for worker in workers]

    assert any(activity() == activity() for _ in range(20))
    model.close()
    time.sleep(0.05)  # A joined thread leaves /proc a moment later.
    assert holdings() == before


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 4),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "1:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
            },
            1,
        ),
    ],
)
def test_default_threads_are_the_physical_cores_within_the_quota(project, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for cpu in range(8):
        project.write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 4},{cpu % 4 + 4}\n")
    for path, content in files.items():
        project.write(path, content)
    assert usable_cores(f"{project.root}/") == cores


def test_a_python_with_no_memfd_create_or_another_layout_of_arrays(built, monkeypatch):
    expected = load("//:net").run({"x": X})["y"]
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(sys.implementation, "name", "other")
    monkeypatch.setattr(cpu_runner, "_DATA", cpu_runner._data_pointers())
    assert cpu_runner._DATA is None
    np.testing.assert_array_equal(load("//:net").run({"x": X})["y"], expected)


class Exported:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("size", ["3", "up_to(4)"])
def test_other_kinds_of_array_and_bools_that_are_not_1(warm_project, size):
    net = Net()
    model = net.model(net.Cast(net.input("n", dtype=TensorProto.BOOL), to=TensorProto.FLOAT, output="y"))
    warm_project.add(model, f'model(name = "net", src = "net.onnx", dims = {{"n": {size}}})')
    warm_project.build()
    mask = np.uint8([255, 0, 2]).view(bool)
    with load("//:net") as loaded:
        for value in (mask, mask.tolist(), Exported(mask), np.ma.array(mask), mask.view(np.recarray)):
            assert loaded.run({"x": value})["y"].tolist() == [1, 0, 1]
        with pytest.raises(UsageError, match="not an array"):
            loaded.run({"x": [[True], []]})


def test_what_is_not_an_artifact_and_what_a_model_is_not(built):
    for source, message in ((None, "names no"), ("", "names no"), ("a\0", "names no"), ("net.onnx", "buildtc init")):
        with pytest.raises(UsageError, match=message):
            load(source)
    with pytest.raises(ArtifactError, match="the folder above"):
        load("buildtc-out/net/host")
    with pytest.raises(UsageError, match="in each process"):
        pickle.dumps(load("//:net"))
