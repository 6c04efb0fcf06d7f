"""A CPU artifact from C and C++, on x86-64 and on Arm."""

import json
import re
import subprocess
from importlib.resources import files

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support.nets import Net, small_encoder, small_mobilenet, tiny
from support.programs import ARM, STRICT, Driver, arm_emulator, compile_program
from support.projects import REPOSITORY
from support.random_graphs import random_graph
from support.reference import assert_close, build_in_process, onnxruntime_outputs, random_feeds, refusal, seeds

from buildtc.artifacts import cpu_abi
from buildtc.runtime import UnfitError, load
from buildtc.toolchains import cpu_targets

LANGUAGES = (("-std=c11",), ("-x", "c++", "-std=c++11"))
ENCODER_DIMS = 'dims = {"batch": up_to(3), "length": up_to(40)}'


def tokens(*shape):
    ids = np.random.default_rng(0).integers(-50, 50, shape)
    return {"ids": ids, "mask": np.minimum(ids % 4, 1)}


@pytest.mark.parametrize("weights", [pytest.param("mobilenet_offline", marks=pytest.mark.long), "mobilenet"])
def test_the_example_as_c_and_as_cpp(warm_project, weights):
    for file in ("BUILD", "mobilenet_v2.py"):
        warm_project.write(f"models/{file}", (REPOSITORY / "models" / file).read_bytes())
    warm_project.write("BUILD", f'model(name = "mobilenet", src = "//models:{weights}_onnx")')
    result = warm_project.run("build", "//:mobilenet", f"//models:{weights}_onnx")
    if "cannot download" in result.stderr:
        pytest.skip(f"the model hub is out of reach: {result.stderr}")
    from skimage.io import imread

    photo = imread(files("skimage") / "data/chelsea.png")[38:262, 113:337].transpose(2, 0, 1)[np.newaxis]
    pixels = np.ascontiguousarray((photo / 255 - 0.45) / 0.225, np.float32)
    (logits,) = onnxruntime_outputs(onnx.load(warm_project.out(f"models/{weights}.onnx")), {"input": pixels})["output"]
    folder, image = warm_project.out("mobilenet/host"), warm_project.write("image", pixels.tobytes())
    for flags in LANGUAGES:
        program = compile_program(REPOSITORY / "docs/classify.c", image.with_name("run"), [folder], *flags, *STRICT)
        best, logit = subprocess.check_output([program, folder / "weights.bin", image]).split()
        assert (int(best), float(logit)) == (logits.argmax(), pytest.approx(logits.max(), 1e-4))


TWO_MODELS = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "int.h"
#include "_3d_net.h"
#include "int.h"

static int allocations;
#ifndef __cplusplus
void *__libc_malloc(size_t), *__libc_memalign(size_t, size_t);
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *aligned_alloc(size_t alignment, size_t size) { return allocations++, __libc_memalign(alignment, size); }
#endif

static void show(const BuildtcTensorInfo *info, int64_t count) {
    for (; count--; info++) {
        printf("%s|%d,%d,%d|", info->name, info->dtype.code, info->dtype.bits, info->dtype.lanes);
        for (int axis = 0; axis < info->num_shape; axis++) printf("%d,", (int)info->shape[axis]);
        puts("");
    }
}

int main(int argc, char **argv) {
    static char weights[_3d_net_WEIGHTS_BYTES], workspace[_3d_net_WORKSPACE_BYTES + int_WORKSPACE_BYTES + 1];
    float a[10] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, b[3] = {10, 20, 30}, y[6], sum[3];
    int64_t dims[int_NUM_DIMS] = {3}, shape[1];
    uint8_t pick[3] = {1, 0, 1};
    BuildtcContext context;
    memset(&context, 0, sizeof context);
    if (!fread(weights, sizeof weights, 1, fopen(argv[argc - 1], "rb"))) return 1;
    context.pool = int_create_pool(2);

    int before = allocations, statuses[8];
    statuses[0] = _3d_net_run_model(a, y, weights, workspace, NULL);
    statuses[1] = _3d_net_run_model(a, y, NULL, workspace, NULL);
    statuses[2] = int_run_model(pick, a, b, sum, NULL, workspace, &context);
    context.dims = dims;
    statuses[3] = int_run_model(pick, a, b, sum, NULL, workspace, &context);
    statuses[4] = int_output_shape(1, shape, &context);
    void *arguments[] = {pick, a, b, sum, NULL, workspace};
    statuses[5] = int_run_steps(arguments, 1, int_NUM_STEPS, &context);
    dims[int_DIM_n_1] = 5;
    statuses[6] = int_run_model(pick, a, b, sum, NULL, workspace, &context);
    statuses[7] = allocations - before;
    int_destroy_pool(context.pool);

    for (int i = 0; i < 8; i++) printf("%d ", statuses[i]);
    printf("\n%g %g %g\n%.9g\n%s\n", sum[0], sum[1], sum[2], y[0] + y[1] + y[2] + y[3] + y[4] + y[5], context.message);
    const BuildtcMetadata *first = int_metadata(), *second = _3d_net_metadata();
    show(first->inputs, first->num_inputs);
    show(first->outputs, first->num_outputs);
    show(second->workspace_pools, second->num_workspace_pools);
    const BuildtcConstantInfo *last = second->constant_pools + second->num_constant_pools - 1;
    printf("%d %s %s %d %d\n", (int)second->version, second->mod_name, last->name_hint, (int)last->data_len,
           !last->data_bytes && !int_dimensions()[1].name && int_dimensions()->bound == 4);
    return 0;
}
"""


def test_two_models_with_odd_names_in_one_program(warm_project):
    net, size = Net(), "n */ 1"
    names = ['*/ #error "é" ??/', "class", "class!", "%s\\"]
    pick = net.input(size, name=names[0], dtype=TensorProto.BOOL)
    odd = net.model(net.Where(pick, *(net.input(size, name=name) for name in names[1:3]), output=names[3]))
    warm_project.write("odd.onnx", odd)
    rules = f'model(name = "int", src = "odd.onnx", dims = {{"{size}": up_to(4)}})\n'
    warm_project.add(tiny(), rules + 'model(name = "3d-net", src = "net.onnx")')
    warm_project.build()
    folders = [warm_project.out(f"{name}/host") for name in ("int", "3d-net")]
    metadata = json.loads((folders[1] / "metadata.json").read_bytes())
    constant, source = metadata["constant_pools"][-1], warm_project.write("two.c", TWO_MODELS)
    expected = onnxruntime_outputs(tiny(), {"x": np.arange(1, 11, dtype="f").reshape(2, 5)})["y"].sum()
    for flags in LANGUAGES:
        program = compile_program(source, source.with_suffix(""), folders, *flags, *STRICT)
        lines = subprocess.check_output([program, folders[1] / "weights.bin"], encoding="utf-8").splitlines()
        assert float(lines.pop(2)) == pytest.approx(expected, 1e-5)
        assert lines == [
            "0 1 1 0 6 6 3 0 ",
            "1 20 3",
            "n */ 1 must be from 1 to 4",
            f"{names[0]}|6,8,1|4,",
            *(f"{name}|2,32,1|4," for name in names[1:]),
            f"workspace|1,8,1|{metadata['workspace_pools'][0]['shape'][0]},",
            f"1 _3d_net {constant['name_hint']} {constant['data_len']} 1",
        ]


@pytest.mark.parametrize("target", [pytest.param("host", marks=pytest.mark.long), ARM], ids=["host", "arm"])
def test_run_time_dimensions_and_indices_are_checked(warm_project, tool, target):
    model = small_encoder()
    (name,) = build_in_process(warm_project, model, [target], ENCODER_DIMS)
    driver = Driver(warm_project, name, arm_emulator(tool) if name == "arm" else ())
    for shape in ((1, 1), (2, 7), (3, 40)):
        assert_close(driver.run(tokens(*shape), shape), onnxruntime_outputs(model, tokens(*shape)))
    for dims in ((0, 1), (4, 1), (1, 41), (-1, 1), (1, -(2**63))):
        assert driver.start(tokens(1, 1), dims).returncode == cpu_abi.STATUS_BAD_DIMENSION
    result = driver.start(tokens(1, 1) | {"ids": np.array([50])}, (1, 1))
    assert result.returncode == cpu_abi.STATUS_BAD_INDEX and re.search(rb"out of range, at step \d", result.stderr)


def test_guards_are_checked(warm_project):
    net = Net()
    model = net.model(net.Relu(net.Reshape(net.input("n"), [3, -1]), output="y"))
    build_in_process(warm_project, model, attributes='dims = {"n": up_to(12)}')
    driver, feeds = Driver(warm_project, "host"), {"x": np.arange(-4, 5, dtype="f")}
    assert_close(driver.run(feeds, [9]), onnxruntime_outputs(model, feeds))
    result = driver.start(feeds, [8])
    assert result.returncode == cpu_abi.STATUS_BAD_SHAPE and b"Reshape0" in result.stderr


def test_a_cpu_that_lacks_features_gets_a_status(warm_project, tool):
    build_in_process(warm_project, tiny(), ["avx2"])
    feeds = {"x": np.ones((2, 5), "f")}
    for cpu in ("qemu64", "Nehalem", "Haswell,-fma", "Haswell,-xsave"):
        result = Driver(warm_project, "avx2", [tool("qemu-x86_64"), "-cpu", cpu]).start(feeds)
        assert result.returncode == cpu_abi.STATUS_UNFIT_CPU and b"avx2" in result.stderr
    driver = Driver(warm_project, "avx2", [tool("qemu-x86_64"), "-cpu", "Haswell"])
    assert_close(driver.run(feeds), onnxruntime_outputs(tiny(), feeds))


def test_arm_is_right_on_any_threads_and_libraries_name_only_libc(warm_project, tool):
    model = small_mobilenet(side=96)
    build_in_process(warm_project, model, [ARM, "host"])
    feeds, driver = random_feeds(load("//:net")), Driver(warm_project, "arm", arm_emulator(tool))
    outputs = driver.run(feeds, threads=3, runs=2)
    assert_close(outputs, onnxruntime_outputs(model, feeds))
    np.testing.assert_array_equal(outputs["y"], driver.run(feeds, threads=1)["y"])
    with pytest.raises(UnfitError, match="is for aarch64-linux-gnu"):
        load("//:net", target="arm")
    for target in ("arm", "host"):
        library = warm_project.out(f"net/{target}/libnet.so")
        listing = subprocess.check_output([tool("readelf"), "-W", "-d", "--dyn-syms", library], text=True)
        assert re.findall(r"NEEDED.*\[(.*)\]", listing) == ["libc.so.6"]
        assert all(name.startswith("net_") for name in re.findall(r"DEFAULT +\d+ (\S+)", listing))


@pytest.mark.parametrize("seed", seeds(1, 15))
def test_random_graphs_on_arm(warm_project, tool, seed):
    model = random_graph(seed)
    build_in_process(warm_project, model, [ARM, "host"])
    feeds = random_feeds(load("//:net"))
    assert_close(Driver(warm_project, "arm", arm_emulator(tool)).run(feeds), onnxruntime_outputs(model, feeds))


def test_which_architecture_a_target_has(warm_project, monkeypatch):
    def resolve(cpu="host", triple=None):
        resolved = cpu_targets.resolve_cpu({"cpu": cpu, "triple": triple})
        return resolved["codegen"]["triple"], resolved["machine"]["lanes"], resolved["machine"]["registers"]

    neon = ("aarch64-linux-gnu", 4, 32)
    assert resolve(triple="aarch64-unknown-linux-gnu") == resolve("neoverse-n1") == neon
    assert "Change one" in refusal(warm_project, tiny(), [ARM.replace("cortex-a76", "haswell")])
    assert "Did you mean 'cortex-a76'?" in refusal(warm_project, tiny(), [ARM.replace("-a76", "a76")])
    assert "not supported" in refusal(warm_project, tiny(), [ARM.replace("aarch64", "riscv64")])
    here = cpu_targets.os.uname()
    monkeypatch.setattr(cpu_targets.os, "uname", lambda: type(here)([*here[:4], "aarch64"]))
    assert resolve() == neon and resolve("x86-64-v3") == ("x86_64-linux-gnu", 8, 16)
