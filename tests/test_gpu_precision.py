"""bfloat16 and float16 on OpenCL and PTX. Most values here are exact in both, so the tolerance is that of float32."""

import json
import re

import msgpack
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.cuda.builds import PtxBuild, assembled, ptx_target
from support.cuda.grid import KernelFault
from support.layers import random_convolution, random_gemm
from support.nets import Net, small_encoder, small_mobilenet, tiny
from support.opencl import (
    ALL_TEXTURES,
    BUFFERS,
    LOADS,
    OCLGRIND,
    POCL,
    TEXTURES,
    any_device,
    device_number,
    small,
    target,
)
from support.random_graphs import random_graph
from support.reference import assert_close, build_in_process, onnxruntime_outputs, random_feeds, seeds

from buildtc.graph.evaluate import narrowed
from buildtc.runtime import load

PRECISIONS = ("bfloat16", "float16")
ERRORS = {"bfloat16": 2**-5, "float16": 2**-8}  # Sixteen roundings' worth.
CHIPS = [("sm_80", "bfloat16"), ("sm_75", "float16"), ("sm_90", "float16"), ("sm_75", "bfloat16"), ("sm_50", "float16")]


def asked(precision):
    return f'precision = "{precision}",'


def coarse(array):
    return np.asarray(np.clip(np.round(array * 32), -255, 255) / 32, np.float32)


def exact(model):
    """With weights that lose nothing in 16 bits, even once a batch norm is folded into them."""
    values = {tensor.name: coarse(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "BatchNormalization"):
        node.attribute.append(helper.make_attribute("epsilon", 0.0))
        values[node.input[1]].fill(1), values[node.input[4]].fill(4)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return model


def assert_exact(runner, model):
    for seed in (1, 2):
        feeds = {name: coarse(array) for name, array in random_feeds(runner, seed).items()}
        assert_close(runner.run(feeds), onnxruntime_outputs(model, feeds))


def assert_near(runner, model, precision, feeds=None):
    feeds = feeds or random_feeds(runner)
    outputs = runner.run(feeds)
    for name, wanted in onnxruntime_outputs(model, feeds).items():
        assert (outputs[name].shape, outputs[name].dtype) == (wanted.shape, wanted.dtype)
        assert np.linalg.norm(outputs[name] - wanted) <= ERRORS[precision] * np.linalg.norm(wanted)


def on_opencl(project, model, precision, rules, platform=OCLGRIND):
    (name,) = build_in_process(project, model, [rules], asked(precision))
    return load("//:net", target=name, device=device_number(platform))


def on_ptx(project, model, sm, precision, attributes="", **options):
    build = PtxBuild(project, model, [ptx_target("gpu", sm, precision=precision, **options)], attributes)
    assembled(build.folder / "gpu/kernels.ptx")
    return build.on_host("gpu")


def entries(project, name):
    """(node's name, dtype, scope, storage id) of every entry."""
    graph = json.loads(project.out(f"net/{name}/graph.json").read_text())
    columns = (graph["attrs"][column][1] for column in ("dltype", "storage_scope", "storage_id"))
    return list(zip((node["name"] for node in graph["nodes"]), *columns, strict=True))


def behind_relus(model):
    """Its inputs become tensors that one kernel writes and two read, and so are stored in 16 bits."""
    names = {value.name for value in model.graph.input}
    for node in model.graph.node:
        node.input[:] = [f"{name}_" if name in names else name for name in node.input]
    for name in sorted(names):
        model.graph.node.insert(0, helper.make_node("Relu", [name], [f"{name}_"], f"before_{name}"))
        model.graph.node.append(helper.make_node("Neg", [f"{name}_"], [f"{name}_negated"], f"beside_{name}"))
        model.graph.output.append(helper.make_tensor_value_info(f"{name}_negated", TensorProto.FLOAT, None))
    return model


@pytest.mark.parametrize("generator", [random_convolution, random_gemm])
@pytest.mark.parametrize("seed", seeds(3, 40))
def test_any_layer_on_any_opencl_device(warm_project, reports, generator, seed):
    model = behind_relus(exact(small(generator, seed)))
    with on_opencl(warm_project, model, PRECISIONS[seed % 2], any_device(f"{generator.__name__}{seed}")) as loaded:
        assert_exact(loaded, model)
    assert not reports()


@pytest.mark.parametrize("generator", [random_convolution, random_gemm])
@pytest.mark.parametrize("seed", seeds(3, 80))
def test_any_layer_on_any_chip(warm_project, generator, seed):
    model = exact(generator(seed))
    model = behind_relus(model) if seed % 3 else model
    assert_exact(on_ptx(warm_project, model, *CHIPS[seed % 5], loads=LOADS[seed % 4]), model)


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_any_graph(warm_project, reports, seed):
    model, (sm, precision) = small(random_graph, seed), CHIPS[seed % 5]
    assert_near(on_ptx(warm_project, model, sm, precision, loads=LOADS[seed % 4]), model, precision)
    with on_opencl(warm_project, model, precision, any_device(seed)) as loaded:
        assert_near(loaded, model, precision)
    assert not reports()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("place", [BUFFERS, TEXTURES, "sm_50", "sm_80"], ids=["buffers", "textures", "sm_50", "sm_80"])
def test_a_factor_is_rounded_to_nearest_even_and_its_sum_is_not_rounded(warm_project, place, precision):
    net = Net()
    weights = np.float32(np.hstack([np.eye(8), np.full((8, 4), 4096)]))
    stored = net.Neg(net.input(4, 8))  # With two readers, it goes through memory.
    model = net.model(net.MatMul(stored, weights, output="y"), net.Abs(stored))
    x = np.float32((1 + np.arange(32) / 2 ** (9 if precision == "bfloat16" else 12)) * 8).reshape(4, 8)
    bits = narrowed(-x, precision)
    rounded = bits.view(np.float16) if precision == "float16" else (np.uint32(bits) << 16).view(np.float32)
    if place.startswith("sm"):
        found = on_ptx(warm_project, model, place, precision).run({"x": x})
    else:
        with on_opencl(warm_project, model, precision, place, POCL) as loaded:
            found = loaded.run({"x": x})
    np.testing.assert_array_equal(found["y"], np.float32(rounded) @ weights)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_images_of_a_convolution_network_have_16_bits(warm_project, reports, precision):
    model, policy = small_mobilenet(side=6), ALL_TEXTURES | {"overrides": {"Conv3": "global.texture-nhwc"}}
    with on_opencl(warm_project, model, precision, target("t", policy)) as loaded:
        assert_near(loaded, model, precision)
    assert not reports()
    images = [(name, dtype) for name, dtype, scope, _ in entries(warm_project, "t") if scope != "global"]
    assert {dtype for name, dtype in images if "@" not in name} == {precision}
    assert sum(dtype != precision for _, dtype in images) == 2 * (precision == "bfloat16")  # Depthwise weights.
    assert msgpack.unpackb(warm_project.out("net/manifest.msgpack").read_bytes())["format"] == 2


def test_what_float16_could_not_hold_stays_float32_in_slots_of_its_own(warm_project):
    net = Net()
    x = net.conv(net.conv(net.input(1, 4, 4, 4), 4, 4), 4, 4)
    masked = net.Add(x, net.Mul(net.Relu(net.input(1, 4, 4, 4)), -3e37), output="masked")
    large = net.Exp(net.Add(net.conv(net.Softmax(masked, axis=1), 4, 4), 14.0), output="large")
    model = net.model(net.conv(net.Log(net.MaxPool(large, kernel_shape=[2, 2])), 4, 4))
    with on_opencl(warm_project, model, "float16", TEXTURES) as loaded:
        assert_near(loaded, model, "float16", random_feeds(loaded) | {"x1": np.ones((1, 4, 4, 4), np.float32)})
    found = entries(warm_project, "textures")
    assert {dtype for _, dtype, scope, _ in found if scope != "global"} == {"float16", "float32"}
    assert len({(dtype, number) for _, dtype, _, number in found}) == len({number for *_, number in found})


def test_float32_stays_format_1_and_is_preferred(warm_project):
    build_in_process(warm_project, tiny(), [BUFFERS])
    assert msgpack.unpackb(warm_project.out("net/manifest.msgpack").read_bytes())["format"] == 1
    build_in_process(warm_project, tiny(), [target("half", precision="float16"), BUFFERS])
    with load("//:net", device=device_number(OCLGRIND)) as loaded:
        assert loaded.target == "buffers"


def test_new_weights_compile_nothing(project):
    rules = (
        TEXTURES
        + ptx_target("gpu", "sm_80")
        + '\nmodel(name = "net", src = "net.onnx", targets = ["textures", "gpu"], '
    )
    for seed in (0, 1):
        project.add(tiny(seed), f"{rules}{asked('float16')})")
        ran = project.build().ran
    assert set(ran) == {"import", "pack", "bundle"}


def deep_convolution():
    net = Net()
    x = net.MaxPool(net.input(1, 48, 8, 10), kernel_shape=[2, 2])
    return exact(net.model(net.Relu(net.conv(x, 48, 40, (3, 3), pads=[1] * 4)), net.Neg(x)))


@pytest.mark.parametrize(
    ("sm", "precision", "attributes", "version", "instruction"),
    [
        ("sm_80", "bfloat16", {}, "7.0", "m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("sm_120", "float16", {}, "8.7", "m16n8k16.row.col.f32.f16.f16.f32"),
        ("sm_75", "float16", {}, "6.5", "m16n8k8.row.col.f32.f16.f16.f32"),
        ("sm_75", "float16", {"ptx": "6.3"}, "6.3", None),
        ("sm_75", "bfloat16", {}, "6.3", None),
        ("sm_70", "float16", {}, "6.0", None),
    ],
)
def test_tensor_cores_where_the_target_has_them(warm_project, sm, precision, attributes, version, instruction):
    assert_exact(on_ptx(warm_project, deep_convolution(), sm, precision, **attributes), deep_convolution())
    ptx = warm_project.out("net/gpu/kernels.ptx").read_text()
    assert f".version {version}\n" in ptx
    assert set(re.findall(r"mma\.sync\.aligned\.(\S+)", ptx)) == {instruction} - {None}
    assert ("cp.async" in ptx) == (sm in ("sm_80", "sm_120"))


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_a_prologue_feeds_tensor_cores(warm_project, seed):
    model, (sm, precision) = small_mobilenet(seed, width=24 + 2 * seed, side=8 + seed), CHIPS[seed % 3]
    assert_near(on_ptx(warm_project, model, sm, precision, loads=LOADS[seed % 4]), model, precision)
    graph = json.loads(warm_project.out("net/gpu/graph.json").read_text())
    assert any({"Conv6", "Conv9"} <= set(names) for names in graph["metadata"]["onnx_nodes"])


def test_each_way_of_loading_gives_the_same_bits_on_tensor_cores(warm_project):
    targets = [ptx_target(f"t{number}", "sm_80", loads=loads) for number, loads in enumerate(LOADS)]
    build = PtxBuild(warm_project, deep_convolution(), targets, asked("bfloat16"))
    runners = list(map(build.on_host, build.names))
    assert len({next(iter(each.run(random_feeds(each)).values())).tobytes() for each in runners}) == 1
    assert len({re.sub(r"@\w+", "@", "".join(build.sources(name))) for name in build.names}) == len(LOADS)


@pytest.mark.parametrize(("sm", "precision"), [CHIPS[0], pytest.param(*CHIPS[1], marks=pytest.mark.long)])
def test_attention_of_run_time_sizes_on_tensor_cores(warm_project, sm, precision):
    model, dims = small_encoder(width=32), 'dims = {"batch": up_to(2), "length": up_to(40)}'
    runner = on_ptx(warm_project, model, sm, precision, dims)
    for batch, length in ((1, 1), (2, 17), (1, 40)):
        ids = np.random.default_rng(length).integers(0, 50, (batch, length))
        assert_near(runner, model, precision, {"ids": ids, "mask": np.int64(ids % 4 > 0)})


def test_a_broken_use_of_tensor_cores_is_caught(warm_project):
    build = PtxBuild(warm_project, deep_convolution(), [ptx_target("gpu", "sm_80")], asked("bfloat16"))
    runner = build.on_host("gpu", edit=lambda source: re.sub("call void @llvm.nvvm.cp.async.wait.group.*", "", source))
    with pytest.raises(KernelFault, match="not been waited for"):
        runner.run(random_feeds(runner))
    runner = build.on_host("gpu")
    runner._launches = [launch._replace(threads=launch.threads - 1) for launch in runner._launches]
    with pytest.raises(KernelFault, match="a warp that not all its threads reach"):
        runner.run(random_feeds(runner))
