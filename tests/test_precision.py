"""`precision` on CPUs. Small integers are exact in 16 bits, so most of these keep float32's tolerance."""

import json
import re

import numpy as np
import pytest
from onnx import TensorProto
from support.nets import Net, small_encoder, small_mobilenet
from support.reference import assert_close, build_in_process, check, onnxruntime_outputs, random_feeds, refusal, seeds

from buildtc.graph.evaluate import narrowed
from buildtc.runtime import load

PRECISIONS = ("bfloat16", "float16")


def cpu(precision, name="host", model="host"):
    return f'cpu_target(name = "{name}", cpu = "{model}", precision = "{precision}")'


def whole(net, *shape):
    return net.random.integers(-3, 4, shape).astype(np.float32)


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def stored_types(project, target):
    return set(json.loads(project.contents("net")[f"{target}/graph.json"])["attrs"]["dltype"][1])


@pytest.mark.parametrize("seed", seeds(6, 150))
def test_products_of_any_shape(warm_project, seed):
    net = Net(seed)
    rows, depth, columns, group = map(int, net.random.integers([1, 1, 1, 1], [40, 70, 100, 4]))
    kernel = tuple(map(int, net.random.choice([1, 2, 3, 3], 2)))
    shapes = {"x": (2, rows, depth), "x1": (2, columns, depth), "x2": (1, depth * group, 9, rows + 2)}
    x, other, image = (net.input(*shape) for shape in shapes.values())
    weights = whole(net, columns * group, depth, *kernel)
    model = net.model(
        net.Gemm(net.Flatten(x, axis=2), whole(net, depth, columns), whole(net, columns)),
        net.MatMul(x, net.Transpose(other, perm=[0, 2, 1])),
        net.Conv(image, weights, group=group, pads=[1, 0, 0, 1], strides=[1, 1 + seed % 4 // 3]),
    )
    targets = [cpu(PRECISIONS[seed % 3 // 2]), cpu(PRECISIONS[seed % 2], "low", f"x86-64-v{2 + seed // 2 % 2}")]
    check(warm_project, model, {name: whole(net, *shape) for name, shape in shapes.items()}, targets=targets)


def test_sums_are_kept_in_float32(warm_project):
    net = Net()
    model = net.model(net.MatMul(net.input(4, 4097), np.ones((4097, 20), np.float32)))
    feeds = {"x": np.full((4, 4097), 33, np.float32)}  # The sum is beyond float16, and has more bits than either.
    check(warm_project, model, feeds, targets=[cpu(precision, precision) for precision in PRECISIONS])


def test_run_time_sizes(warm_project):
    net = Net()
    model = net.model(net.MatMul(net.input("m", "k"), net.input("k", "n")))
    dims = 'dims = {"m": up_to(20), "k": up_to(33), "n": up_to(40)}, precision = "bfloat16"'
    build_in_process(warm_project, model, attributes=dims)
    loaded = load("//:net")
    for m, k, n in [(20, 33, 40), (1, 1, 1), (3, 2, 17), *net.random.integers(1, [21, 34, 41], (20, 3))]:
        feeds = {"x": whole(net, m, k), "x1": whole(net, k, n)}
        assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


def test_what_decides_an_integer_is_not_rounded(warm_project):
    net = Net()
    x = net.Abs(net.input(6, 32))
    counts = net.Cast(net.Cast(x, to=TensorProto.INT64), to=TensorProto.FLOAT)
    model = net.model(counts, net.MatMul(x, np.zeros((32, 16), np.float32)))
    feeds = {"x": np.arange(1001, 1001 + 6 * 32, dtype=np.float32).reshape(6, 32)}
    check(warm_project, model, feeds, targets=[cpu("bfloat16")])


@pytest.mark.parametrize(("precision", "most"), [("bfloat16", 2**-6), ("float16", 2**-9)])
def test_whole_models_are_within_a_few_roundings(warm_project, precision, most):
    encoder = {"ids": np.arange(14).reshape(2, 7), "mask": np.ones((2, 7), np.int64)}
    for model, dims, feeds in [(small_mobilenet(), {}, None), (small_encoder(), {"batch": 2, "length": 7}, encoder)]:
        build_in_process(warm_project, model, attributes=f'dims = {dims}, precision = "{precision}"')
        loaded = load("//:net")
        feeds = feeds or random_feeds(loaded)
        found = loaded.run(feeds)["y"]
        assert found.dtype == np.float32 and error(found, onnxruntime_outputs(model, feeds)["y"]) < most


def test_a_target_overrides_its_model(warm_project):
    targets = [cpu("float16", "half", "x86-64-v3"), 'cpu_target(name = "same", cpu = "x86-64-v3")']
    targets.append(cpu("float32", "full", "x86-64-v3"))
    build_in_process(warm_project, small_mobilenet(), targets, 'precision = "bfloat16"')
    found = [stored_types(warm_project, name) - {"float32"} for name in ("half", "same", "full")]
    assert found == [{"float16"}, {"bfloat16"}, set()]
    assert load("//:net").target == "full"


def test_only_bfloat16_needs_its_instructions(warm_project):
    targets = [cpu("bfloat16", "pairs", "znver4"), cpu("bfloat16", "plain", "x86-64-v4"), cpu("float16", "f", "znver4")]
    build_in_process(warm_project, small_mobilenet(), targets)
    for target, wanted in (("pairs", True), ("plain", False), ("f", False)):
        graph = json.loads(warm_project.contents("net")[f"{target}/graph.json"])
        kernel = next(
            name for node in graph["nodes"] if "contract" in (name := node.get("attrs", {}).get("func_name", ""))
        )
        listing = warm_project.run("inspect", "//:net", "--target", target, "--kernel", kernel, "--emit", "asm")
        assert listing.returncode == 0, listing.stderr
        assert ("vdpbf16ps" in listing.stdout) == wanted


def test_the_test_command_reports_the_error_against_a_tolerance_that_fits(warm_project):
    rules = 'model(name = "net", src = "net.onnx", precision = "bfloat16")\nmodel_test(name = "a", model = ":net")\n'
    warm_project.add(small_mobilenet(), rules + 'model_test(name = "b", model = ":net", tolerance = 1e-4)')
    usual, strict = json.loads(warm_project.run("test", "//...", "--json").stdout)["tests"]
    assert usual["status"] == "passed" and 1e-4 < float(re.fullmatch(r"error (\S+)", usual["message"])[1]) < 2**-6
    assert strict["status"] == "failed" and "The first kernel whose output differs" in strict["message"]


def test_new_weights_compile_nothing_and_builds_repeat(project, tmp_path):
    rules = 'model(name = "net", src = "net.onnx", precision = "bfloat16")'
    project.add(small_mobilenet(0), rules)
    project.build()
    project.add(small_mobilenet(1), rules)
    report = project.build()
    assert set(report.ran) == {"import", "pack", "bundle"}
    assert project.build(env={"BUILDTC_CACHE": str(tmp_path / "other")}).digest() == report.digest()


def test_a_weight_beyond_float16_is_refused(warm_project):
    net = Net()
    model = net.model(net.MatMul(net.input(4, 8), np.full((8, 16), 7e4, np.float32)))
    message = refusal(warm_project, model, [cpu("float16", model="x86-64-v3")])
    assert "70000 is beyond float16" in message and 'precision = "bfloat16"' in message


def test_an_unknown_precision_is_refused(project):
    project.add(small_mobilenet(), 'model(name = "net", src = "net.onnx", precision = "fp16")')
    assert re.search(r"BUILD:1.*precision is 'fp16'.*'bfloat16', 'float16' or 'float32'", project.error())


def test_weights_round_to_the_nearest_bfloat16():
    bits = [0x3F807FFF, 0x3F808000, 0x3F808001, 0x3F818000, 0x7F7FFFFF, 0xFF800000, 0x7F800001, 0xFFFFFFFF, 0x80000000]
    found = narrowed(np.array(bits, np.uint32).view(np.float32), "bfloat16")
    assert list(found) == [0x3F80, 0x3F80, 0x3F81, 0x3F82, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x8000]
