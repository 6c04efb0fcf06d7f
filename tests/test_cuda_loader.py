"""The CUDA loader, through the real cuda-bindings, on a stand-in driver that runs the kernels on the host."""

import contextlib
import ctypes
import gc
import io
import os
import pickle
import subprocess
import sys
import warnings
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cuda.builds import PtxBuild, ptx_target
from support.cuda.child import with_driver
from support.cuda.driver import OUT_OF_MEMORY, UNKNOWN, build_library
from support.cuda.neighbour import Neighbour
from support.nets import Net, small_mobilenet
from support.projects import REPOSITORY, Project
from support.reference import assert_close, assert_right, onnxruntime_outputs, random_feeds

from bench import subject
from bench.gpu import check
from bench.gpu.prepare import write
from buildtc.artifacts.ptx import FIRST_DRIVER, spell
from buildtc.cli.devices import devices_command
from buildtc.runtime import BuildtcError, UnfitError, UsageError, load


def two_by_two():
    net = Net()
    a, b = net.input(1, 2, 5, name="a"), net.input(1, 2, 3, name="b")
    hidden = net.MatMul(a, net.weight(5, 3))
    return net.model(net.Softmax(net.Add(hidden, b), output="y"), net.Relu(hidden, output="z"))


def weightless():
    net = Net()
    return net.model(net.Relu(net.input(7), output="y"))


VARIANTS = [
    ptx_target("maxwell", "sm_52"),
    ptx_target("ampere", "sm_80", ptx="8.4", cubin=True),
    ptx_target("hopper", "sm_90"),
    ptx_target("hopper_only", "sm_90a"),
    ptx_target("blackwell_family", "sm_100f"),
]
MODELS = {
    "variants": (two_by_two, VARIANTS),
    "mobilenet": (small_mobilenet, [ptx_target("old", "sm_50"), ptx_target("new", "sm_80")]),
    "precisions": (two_by_two, [ptx_target("tensor", "sm_80", precision="bfloat16"), ptx_target("plain", "sm_80")]),
    "with_cpu": (weightless, [ptx_target("gpu", "sm_80"), "host"]),
}


@pytest.fixture(scope="module")
def builds(tmp_path_factory, shared_cache):
    built = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUILDTC_CACHE", str(shared_cache))
        for name, (make, targets) in MODELS.items():
            project = Project(tmp_path_factory.mktemp(name), shared_cache)
            patch.chdir(project.root)
            built[name] = PtxBuild(project, make(), targets)
    return built


@pytest.fixture(scope="module")
def built(builds):
    return {name: build.folder for name, build in builds.items()}


@pytest.fixture(scope="module")
def driver(builds, tmp_path_factory):
    images = {content: image for build in builds.values() for content, image in build.images().items()}
    return build_library(tmp_path_factory.mktemp("driver")), images


def case(model, seed=1):
    feeds = random_feeds(model, seed)
    return feeds, onnxruntime_outputs(two_by_two(), feeds)


def test_the_table_of_first_drivers_is_nvidias():
    from cuda.bindings.utils import get_minimal_required_cuda_ver_from_ptx_ver as first_driver

    assert {version: first_driver(spell(version)) for version in FIRST_DRIVER} == FIRST_DRIVER


def test_with_no_driver_the_cpu_runs_it_and_the_bindings_are_not_imported(built, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("An unloadable file hides any real driver.")
    script = """if True:
        import sys
        from buildtc.runtime import UnfitError, load
        print(load(sys.argv[1]).target, "cuda" in sys.modules)
        try:
            load(sys.argv[1], target="gpu")
        except UnfitError as error:
            print(error)
    """
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script, built["with_cpu"]], env=environment, capture_output=True, text=True
    )
    assert result.stdout.startswith("host False\n") and not result.stderr
    assert "'gpu' (sm_80, PTX 7.0) needs NVIDIA's driver" in result.stdout


@with_driver
def test_with_no_bindings_or_no_device_the_cpu_runs_it(driver, built):
    def reason(**options):
        assert load(built["with_cpu"], **options).target == "host"
        with pytest.raises(UnfitError) as caught:
            load(built["with_cpu"], target="gpu", **options)
        return str(caught.value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cuda.bindings", None)
        assert "Install buildtc's `cuda` extra" in reason()
    assert "needs CUDA device 1, and this machine has 1" in reason(device=1)
    driver.chips = []
    assert "CUDA_ERROR_NO_DEVICE" in reason()


@with_driver
def test_a_model_with_no_weights_and_no_workspace_prefers_the_gpu(driver, built):
    assert load(built["with_cpu"]).target == "gpu"
    assert_right(built["with_cpu"], weightless())


@with_driver
def test_an_inference_of_mobilenet_is_one_graph_launch(driver, built):
    for target in ("old", "new"):
        model = load(built["mobilenet"], target=target)
        for seed in (1, 2):
            driver.calls.clear()
            feeds = random_feeds(model, seed)
            assert_close(model.run(feeds), onnxruntime_outputs(small_mobilenet(), feeds))
            work = ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuStreamSynchronize"]
            assert driver.calls == ["cuCtxPushCurrent", *work, "cuCtxPopCurrent"]


@with_driver
def test_the_best_variant_for_the_chip_and_the_driver_is_chosen(driver, built):
    for chip, version, takes_cubins, target, image in [
        ((7, 5), 13000, True, "maxwell", "ptx"),
        ((8, 0), 13000, True, "ampere", "cubin"),
        ((8, 9), 13000, True, "ampere", "cubin"),
        ((8, 0), 13000, False, "ampere", "ptx"),
        ((8, 0), 12020, True, "ampere", "cubin"),  # Its PTX is too new, but a cubin needs no compiler.
        ((8, 0), 12020, False, "maxwell", "ptx"),
        ((9, 0), 13000, True, "hopper_only", "ptx"),
        ((10, 3), 13000, True, "blackwell_family", "ptx"),
        ((10, 0), 12080, True, "hopper", "ptx"),
        ((12, 0), 13000, True, "hopper", "ptx"),
    ]:
        driver.chips, driver.version, driver.takes_cubins = [chip], version, takes_cubins
        with load(built["variants"]) as model:
            assert (model.target, driver.loaded[-1]) == (target, image), (chip, version)
            feeds, expected = case(model)
            assert_close(model.run(feeds), expected)
        assert not driver.held
    assert_right(built["variants"], two_by_two(), target="ampere")
    assert driver.loaded[-1] == "ptx"


@with_driver
def test_with_no_fitting_variant_the_error_says_what_each_side_has(driver, built):
    driver.chips, driver.version = [(5, 0)], 12020
    with pytest.raises(UnfitError) as caught:
        load(built["variants"])
    assert str(caught.value).count("does not run on CUDA device 0 (Stand-in, sm_50, CUDA 12.2)") == len(VARIANTS)
    assert "'maxwell' (sm_52, PTX 4.1)" in str(caught.value)
    driver.chips, driver.takes_cubins = [(8, 6)], False
    with pytest.raises(UnfitError, match=r"needs a driver for CUDA 12\.4.*rejects its cubin.*at most 8\.2"):
        load(built["variants"], target="ampere")


@with_driver
def test_devices_prints_a_target_for_each_chip_and_driver(driver):
    driver.chips, driver.version = [(8, 6), (10, 3), (3, 7)], 12080
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        devices_command(Namespace())
    assert (
        '# CUDA device 0 (Stand-in, sm_86, CUDA 12.8)\nptx_target(name = "cuda0", sm = "sm_86", ptx = "7.1")\n'
        '# CUDA device 1 (Stand-in, sm_103, CUDA 12.8)\nptx_target(name = "cuda1", sm = "sm_100", ptx = "8.6")\n'
        "# CUDA device 2 (Stand-in, sm_37, CUDA 12.8)\n# It is older than sm_50"
    ) in printed.getvalue()


@with_driver
def test_the_callers_context_stays_current(driver, built):
    driver.chips = [(7, 5), (9, 0)]
    with Neighbour(driver, device=0) as neighbour:
        model = load(built["variants"], device=1)
        feeds, expected = case(model)
        assert_close(model.run(feeds), expected)
        assert (model.target, driver.contexts) == ("hopper_only", [1])
        with pytest.raises(UsageError, match="'a' is on CUDA device 0, and the model on 1"):
            model.run(feeds | {"a": neighbour.array(feeds["a"])})
        model.close()
        assert (driver.contexts, +driver.retained) == ([1], {1: 1})


@with_driver
def test_threads_share_a_model(driver, built):
    model = load(built["variants"])
    cases = [case(model, seed) for seed in range(8)] * 20
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        for outputs, (_, expected) in zip(pool.map(model.run, [feeds for feeds, _ in cases]), cases, strict=True):
            assert_close(outputs, expected)


@with_driver
def test_a_forked_child_gets_a_clear_error_and_frees_nothing(driver, built):
    model = load(built["variants"])
    feeds, expected = case(model)
    if not (child := os.fork()):
        status = 1
        try:
            driver.calls.clear()
            with pytest.raises(BuildtcError, match=r"loaded before a fork.*spawn"):
                model.run(feeds)
            model.close()
            gc.collect()
            assert not driver.calls
            with pytest.raises(UnfitError, match="forked child"):
                load(built["variants"])
            assert load(built["with_cpu"]).target == "host"
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(model.run(feeds), expected)


@with_driver
def test_device_inputs_are_waited_for_and_may_mix_with_host_ones(driver, built):
    model = load(built["variants"])
    feeds, expected = case(model)
    with Neighbour(driver) as neighbour:
        assert_close(model.run({name: neighbour.array(array) for name, array in feeds.items()}), expected)
        mixed = {"a": neighbour.array(feeds["a"], strides=(1, 5, 1)), "b": np.asfortranarray(feeds["b"])}
        assert_close(model.run(mixed), expected)


@with_driver
def test_wrong_device_inputs_are_refused(driver, built):
    class NeedsGradients:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            raise BufferError("detach it")

    model = load(built["variants"])
    feeds, expected = case(model)
    with Neighbour(driver) as neighbour:
        for wrong, message in [
            (neighbour.array(feeds["a"].astype(np.int64)), "'a' is int64, but the model takes float32"),
            (neighbour.array(feeds["b"]), r"'a' has shape \(1, 2, 3\)"),
            (neighbour.array(feeds["a"], strides=(10, 1, 2)), r"'a' is on the GPU with strides \(10, 1, 2\)"),
            (NeedsGradients(), "'a' cannot be read through DLPack .detach it"),
        ]:
            with pytest.raises(UsageError, match=message):
                model.run(feeds | {"a": wrong})
    assert_close(model.run(feeds), expected)


@with_driver
def test_device_outputs_outlive_later_runs_the_model_and_their_own_objects(driver, built):
    model = load(built["variants"])
    (feeds, expected), (later, _) = case(model, 1), case(model, 2)
    outputs = model.run(feeds, output="dlpack")
    model.run(later, output="dlpack")["y"].__dlpack__()  # A capsule that nobody takes.
    model.close()
    with Neighbour(driver) as neighbour:
        taken = {name: neighbour.take(array) for name, array in outputs.items()}
        del outputs
        assert driver.held["memory"] == 2
        for _, let_go in taken.values():
            let_go()  # While the neighbour's copies are still queued.
        assert "memory" not in driver.held
    assert_close({name: values for name, (values, _) in taken.items()}, expected)


@with_driver
def test_a_device_output_feeds_a_gpu_model_but_not_the_cpu(driver, built):
    gpu, cpu = (load(built["with_cpu"], target=target) for target in ("gpu", "host"))
    x = np.arange(-3, 4, dtype=np.float32)
    y = gpu.run({"x": x}, output="dlpack")["y"]
    assert (y.shape, y.dtype) == ((7,), np.float32)
    np.testing.assert_array_equal(gpu.run({"x": y})["y"], np.maximum(x, 0))
    with pytest.raises(UsageError, match=r"not an array in host memory .this array is on CUDA device 0"):
        cpu.run({"x": y})
    for options in ({"copy": True}, {"dl_device": (1, 0)}):
        with pytest.raises(BufferError):
            y.__dlpack__(**options)


@with_driver
def test_a_failure_of_any_call_is_reported_and_leaks_nothing_else(driver, built):
    def life():
        with load(built["variants"], target="maxwell") as model:
            assert_close(model.run(feeds), expected)
            model.run(feeds, output="dlpack")

    feeds, expected = case(load(built["variants"]))
    driver.calls.clear()
    life()
    # What a failed call leaves behind. With no current context, nothing in it can be freed.
    lost = {"cuMemFree": "memory", "cuModuleUnload": "module", "cuStreamDestroy": "stream", "cuGraphDestroy": "graph"}
    lost |= {"cuGraphExecDestroy": "executable graph", "cuDevicePrimaryCtxRelease": "context"}
    for place, name in enumerate(list(driver.calls)):
        driver.calls, driver.failures, message = [], {place: UNKNOWN}, ""
        with warnings.catch_warnings(record=True, action="always") as warned:
            try:
                life()
            except BuildtcError as error:
                message = str(error)
        reported = [message, *(str(warning.message) for warning in warned)]
        assert "".join(reported).count("failed with CUDA_ERROR_UNKNOWN") == 1, (place, name, reported)
        if not (name == "cuCtxPushCurrent" and warned):
            assert driver.held == ({lost[name]: 1} if name in lost else {}), (place, name)
        assert len(driver.contexts) == (name == "cuCtxPopCurrent")
        # The stand-in does no work in a wait that fails, so that work may then find its memory gone.
        assert not driver.misuses or name == "cuStreamSynchronize", (place, name)
        for state in (driver.objects, driver.retained, driver.contexts, driver.misuses):
            state.clear()


@with_driver
def test_a_model_works_again_after_running_out_of_memory(driver, built):
    model = load(built["variants"])
    feeds, expected = case(model)
    driver.calls, driver.failures = [], {4: OUT_OF_MEMORY}  # The second output.
    with pytest.raises(BuildtcError, match=r"cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY\. Free some"):
        model.run(feeds, output="dlpack")
    assert_close(model.run(feeds), expected)


@with_driver
def test_a_precision_runs_when_named_and_float32_is_the_default(driver, built):
    with load(built["precisions"]) as plain, load(built["precisions"], target="tensor") as tensor:
        feeds, expected = case(plain)
        assert plain.target == "plain"
        assert 1e-5 < np.abs(tensor.run(feeds)["z"] - expected["z"]).max() < 2**-5


@with_driver
def test_the_stand_in_refuses_what_a_driver_may(driver):
    from cuda.bindings import driver as cuda

    def status(result):
        return result[0].name.removeprefix("CUDA_ERROR_")

    assert status(cuda.cuDeviceGetCount()) == "NOT_INITIALIZED"
    cuda.cuInit(0)
    assert status(cuda.cuMemAlloc(4)) == "INVALID_CONTEXT"
    with Neighbour(driver) as neighbour:
        host, address = ctypes.c_int(), cuda.cuMemAlloc(4)[1]
        assert status(cuda.cuMemcpyDtoHAsync(ctypes.addressof(host), address, 8, neighbour.stream)) == "INVALID_VALUE"
        cuda.cuMemcpyDtoHAsync(ctypes.addressof(host), address, 4, neighbour.stream)
        cuda.cuMemFree(address)
        assert status(cuda.cuStreamSynchronize(neighbour.stream)) == "INVALID_VALUE"
        assert status(cuda.cuMemFree(address)) == "INVALID_HANDLE"
    assert len(driver.misuses) == 5
    driver.misuses.clear()


@pytest.fixture
def prepared(built, tmp_path):
    (tmp_path / "net.onnx").write_bytes(two_by_two().SerializeToString())
    write(subject.prepare(tmp_path / "net.onnx", {}, None, tmp_path), built["variants"], tmp_path / "gpu/net.pickle")
    return tmp_path / "gpu"


@with_driver
def test_the_real_gpu_check_passes_right_numbers_and_fails_wrong_ones(driver, prepared):
    def checked():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            return check.main([str(prepared), "--only", "variants", "threads"]), printed.getvalue()

    status, text = checked()
    assert (status, text.count("passed"), text.count("not for this chip")) == (0, 3, 3)
    record = pickle.loads((prepared / "net.pickle").read_bytes())
    record.cases[1][1]["z"] *= 1.001
    (prepared / "net.pickle").write_bytes(pickle.dumps(record))
    status, text = checked()
    assert (status, text.count("FAILED: the L2 error")) == (1, 3)


def test_the_real_gpu_check_needs_no_compiler():
    script = "import sys, bench.gpu.check; print({'onnx', 'onnxruntime', 'llvmlite', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True) == "set()\n"
