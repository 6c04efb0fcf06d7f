"""Device binaries, kept programs, and the device's limits."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.nets import Net, tiny
from support.opencl import BUFFERS, OCLGRIND, POCL, TEXTURES, device_number, target
from support.reference import assert_right, build_in_process, random_feeds, refusal

from buildtc.cache.store import Store
from buildtc.runtime import UnfitError, UsageError, load, opencl_device
from buildtc.runtime.opencl_graph import DeviceGraph


@pytest.fixture
def programs(monkeypatch):
    """What each program so far was made from: str for source, and bytes for a binary."""
    kinds, use = [], DeviceGraph.use
    monkeypatch.setattr(
        DeviceGraph, "use", lambda self, code, options: (kinds.append(type(code)), use(self, code, options))[1]
    )
    return kinds


def pocl_name():
    return opencl_device.devices()[device_number(POCL)].name


def test_what_a_load_compiles_is_kept(project, programs, monkeypatch):
    build_in_process(project, tiny(), [BUFFERS])
    device = device_number(OCLGRIND)
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-Dfloat4=broken")
    for _ in range(2):
        assert_right("//:net", tiny(), device=device)
    assert programs == [str, bytes]
    (record,) = (file for file in (project.cache / "opencl").rglob("*") if file.is_file())
    Store(str(project.cache)).remember("opencl", record.stem, b"What another driver wrote.")
    for _ in range(2):
        assert_right("//:net", tiny(), device=device)
    assert programs[2:] == [bytes, str, bytes]


def test_a_binary_serves_its_own_device_and_source_the_others(project, programs):
    rules = target("desk", device=pocl_name()[:7].upper()) + 'model(name = "net", src = "net.onnx", targets = ["desk"])'
    project.add(tiny(), rules)
    assert project.build().ran["clbin"] == 1
    assert_right("//:net", tiny())
    assert_right("//:net", tiny(), device=device_number(OCLGRIND))
    assert programs == [bytes, str]
    project.add(tiny(seed=1), rules)
    assert set(project.build().ran) == {"import", "pack", "bundle"}
    project.add(tiny(seed=1), rules.replace("device =", 'options = "-cl-mad-enable", device ='))
    assert set(project.build().ran) == {"check", "clbin", "bundle"}


def test_a_device_that_is_not_here(warm_project):
    error = refusal(warm_project, tiny(), [target("desk", device="Abacus")])
    assert "BUILD:1: //:desk: no OpenCL device has 'Abacus' in its name" in error and pocl_name() in error


def test_with_no_driver_source_still_builds_and_the_cpu_runs(warm_project, tmp_path):
    warm_project.add(tiny(), BUFFERS + 'model(name = "net", src = "net.onnx", targets = ["buffers"])')
    warm_project.write("hidden/pyopencl.py", "raise ImportError")
    hidden = {"PYTHONPATH": str(warm_project.root / "hidden")}
    warm_project.build(env=hidden)
    assert "Install buildtc's `opencl` extra" in warm_project.run("devices", env=hidden).stdout
    build_in_process(warm_project, tiny(), [BUFFERS, "host"])
    assert load("//:net").target == "host"


def test_the_devices_real_limits_are_checked(warm_project):
    net = Net()
    model = net.model(net.ReduceMax(net.Relu(net.input(4 * 9000))))
    build_in_process(warm_project, model, [target("big", {"activations": "texture"}, max_image_size=16384)])
    with pytest.raises(UnfitError, match=r"image width of 9000.*Build with max_image_size = 8192"):
        load("//:net", device=device_number(OCLGRIND))
    with pytest.raises(UnfitError, match="device 99"):
        load("//:net", device=99)


def test_threads_take_turns_and_a_fork_is_refused(warm_project):
    build_in_process(warm_project, tiny(), [TEXTURES])
    model = load("//:net", device=device_number(POCL))
    cases = [(feeds, model.run(feeds)["y"]) for feeds in (random_feeds(model, seed) for seed in range(4))]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda case: np.array_equal(model.run(case[0])["y"], case[1]), cases * 25))
    if not (child := os.fork()):
        try:
            model.run(cases[0][0])
        except UsageError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_lines_that_devices_prints_are_a_build_file(warm_project):
    listing = warm_project.run("devices").stdout
    assert 'cpu_target(name = "host")' in listing and pocl_name() in listing
    name = f"opencl{device_number(OCLGRIND)}"
    warm_project.add(tiny(), listing + f'model(name = "net", src = "net.onnx", targets = ["{name}"])')
    warm_project.build()
    assert_right("//:net", tiny())


def test_a_forked_child_is_refused_and_does_not_hang(warm_project):
    build_in_process(warm_project, tiny(), [BUFFERS])
    device = device_number(POCL)
    if not (child := os.fork()):
        try:
            load("//:net", device=device)
        except UnfitError as error:
            os._exit("does not survive a fork" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
