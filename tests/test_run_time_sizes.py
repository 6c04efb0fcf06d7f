"""One artifact serves every size up to its bounds, on every back end, and refuses the others by name."""

import json
import random

import numpy as np
import onnx
import pytest
from support.cuda.builds import PtxBuild, ptx_target
from support.layers import random_convolution, random_gemm, random_pooling
from support.nets import Net, small_encoder, small_mobilenet
from support.opencl import OCLGRIND, TEXTURES, device_number
from support.random_graphs import random_graph
from support.reference import assert_close, build_in_process, fenced, onnxruntime_outputs, refusal, seeds

from buildtc.runtime import UsageError, load

ENCODER_DIMS = 'dims = {"batch": up_to(3), "length": up_to(40)}'


@pytest.fixture(params=["cpu", "opencl", "ptx"])
def runner(request, warm_project, monkeypatch, capfd):
    """Builds a model for one back end, and gives its `run`."""
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")

    def build(model, attributes):
        if request.param == "ptx":
            return PtxBuild(warm_project, model, [ptx_target("gpu", "sm_80")], attributes).on_host("gpu").run
        if request.param == "opencl":
            build_in_process(warm_project, model, [TEXTURES], attributes)
            return load("//:net", device=device_number(OCLGRIND)).run
        build_in_process(warm_project, model, attributes=attributes)
        loaded = load("//:net", threads=2)
        return lambda feeds: loaded.run({name: fenced(array, at_end=True) for name, array in feeds.items()})

    build.backend = request.param
    yield build
    assert not capfd.readouterr().err


def tokens(*shape):
    ids = np.random.default_rng(0).integers(-50, 50, shape)
    return {"ids": ids, "mask": np.minimum(ids % 4, 1)}


def test_batch_and_length(runner):
    model = small_encoder()
    run = runner(model, ENCODER_DIMS)
    every = [(1 + length % 3, length) for length in range(1, 41)]
    for shape in every if runner.backend == "cpu" else [(1, 1), (2, 7), (1, 40), (3, 4)]:
        assert_close(run(tokens(*shape)), onnxruntime_outputs(model, tokens(*shape)))


def test_an_index_out_of_range_is_an_error_and_the_next_run_is_right(runner):
    model, feeds = small_encoder(), tokens(1, 3)
    run = runner(model, ENCODER_DIMS)
    for token in (50, -51, 2**40, -(2**63)):
        with pytest.raises(UsageError, match=r"node 'Gather\d+': an index is out of range"):
            run(feeds | {"ids": np.array([[0, token, 1]])})
    assert_close(run(feeds), onnxruntime_outputs(model, feeds))


def test_image_height_and_width(runner):
    model = small_mobilenet(side=None, batch="n")
    run = runner(model, 'shapes = {"x": [up_to(2), 3, up_to(40), up_to(50)]}')
    for shape in [(1, 3, 1, 1), (2, 3, 9, 6), *[(2, 3, 40, 50), (1, 3, 33, 47)] * (runner.backend != "opencl")]:
        feeds = {"x": Net().weight(*shape) * 10}
        assert_close(run(feeds), onnxruntime_outputs(model, feeds))


def without_unused_nodes(model):
    """ONNX Runtime runs them, and so may fail where buildtc has nothing to check."""
    needed = {output.name for output in model.graph.output}
    for node in reversed(list(model.graph.node)):
        needed.update(node.input) if needed.intersection(node.output) else model.graph.node.remove(node)
    return model


@pytest.mark.parametrize("generator", [random_convolution, random_pooling, random_gemm, random_graph])
@pytest.mark.parametrize("seed", seeds(4, 60))
def test_any_model_with_open_dimensions_is_right_or_says_why_not(warm_project, generator, seed):
    choose, model = random.Random(seed), without_unused_nodes(generator(seed))
    sizes = {}
    for value in model.graph.input[:1]:
        for position, dim in enumerate(value.type.tensor_type.shape.dim):
            if (position != 1 or generator is random_gemm) and choose.random() < 0.7:
                sizes[f"n{position}"], dim.dim_param = dim.dim_value, f"n{position}"
    dims = ", ".join(f'"{name}": up_to({size + choose.choice([1, 9, 40])})' for name, size in sizes.items())
    on_host = seed % 2 == 1
    if on_host:
        run = PtxBuild(warm_project, model, [ptx_target("gpu", "sm_75")], f"dims = {{{dims}}}").on_host("gpu").run
    else:
        build_in_process(warm_project, model, attributes=f"dims = {{{dims}}}")
        run = load("//:net").run
    for change in (0, 1, -1):
        feeds = {}
        for value in model.graph.input:
            shape = [dim.dim_value or max(1, sizes[dim.dim_param] + change) for dim in value.type.tensor_type.shape.dim]
            feeds[value.name] = np.random.default_rng(0).standard_normal(shape, np.float32)
        try:
            outputs = run(feeds)
        except UsageError as error:
            assert change and "node" in str(error)
        else:
            assert_close(outputs, onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ((4, 5), (4, 5), "input 'ids' has batch = 4, but it must be from 1 to 3"),
        ((1, 0), (1, 0), "input 'ids' has length = 0, but it must be from 1 to 40"),
        ((1, 5), (1, 6), "input 'mask' has length = 6, but input 'ids' has length = 5"),
        ((5,), (1, 5), r"input 'ids' has shape \(5,\), but the model was built for \(batch, length\)"),
    ],
)
def test_a_size_that_the_model_does_not_take(warm_project, ids, mask, message):
    build_in_process(warm_project, small_encoder(), attributes=ENCODER_DIMS)
    with pytest.raises(UsageError, match=message):
        load("//:net").run({"ids": np.zeros(ids, np.int64), "mask": np.zeros(mask, np.int64)})


def test_a_constraint_is_proved_refused_or_guarded(warm_project):
    net = Net()
    model = net.model(net.conv(net.Reshape(net.input("n"), [1, 4, -1]), 4, 2, (3,)))
    assert "a window of 3 does not fit" in refusal(warm_project, model, attributes='dims = {"n": up_to(11)}')
    build_in_process(warm_project, model, attributes='dims = {"n": up_to(99)}')
    loaded = load("//:net")
    assert loaded.metadata.inputs[0].shape == (99,)
    assert next(iter(loaded.run({"x": np.ones(16, "f")}).values())).shape == (1, 2, 2)
    for size, rule in (
        (17, "'Reshape0': n elements do not make the shape"),
        (8, "'Conv1': a window of 3 does not fit"),
    ):
        with pytest.raises(UsageError, match=f"input 'x' has n = {size}, but at node {rule}"):
            loaded.run({"x": np.ones(size, "f")})
    build_in_process(warm_project, small_encoder(), attributes=ENCODER_DIMS)
    assert json.loads(warm_project.out("net/host/graph.json").read_text())["metadata"]["guards"] == []


def test_a_size_as_a_value(runner):
    net = Net()
    x = net.input("n", 2)
    model = net.model(net.Mul(x, net.Cast(net.Shape(x), to=onnx.TensorProto.FLOAT), output="y"))
    run = runner(model, 'dims = {"n": up_to(9)}')
    assert run({"x": np.ones((5, 2), "f")})["y"].tolist() == [[5, 2]] * 5


@pytest.mark.parametrize("most", [2, 20])
def test_a_size_that_leaves_inner_tensors_empty(runner, most):
    net = Net()
    x = net.input("n", 5)
    steps = net.Sub(net.Slice(x, [1], [99]), net.Slice(x, [0], [-1]))
    mixed = net.Softmax(net.MatMul(net.Reshape(steps, net.Shape(steps)), net.weight(5, 5)), axis=0)
    model = net.model(net.Concat(x, net.Softmax(mixed), axis=0), net.ReduceSum(mixed, [0]), steps)
    run = runner(model, f'dims = {{"n": up_to({most})}}')
    for size in (most, 1):
        feeds = {"x": Net().weight(size, 5)}
        assert_close(run(feeds), onnxruntime_outputs(model, feeds))


def test_nothing_is_gathered_from_an_empty_tensor(warm_project):
    net = Net()
    model = net.model(net.Gather(net.Slice(net.input("n"), [1], [99]), net.input(2, dtype=onnx.TensorProto.INT64)))
    build_in_process(warm_project, model, attributes='dims = {"n": up_to(9)}')
    with pytest.raises(UsageError, match=r"input 'x' has n = 1, but at node 'Gather1': .* must not be empty"):
        load("//:net").run({"x": np.ones(1, "f"), "x1": np.zeros(2, np.int64)})


def trimmed(net, x):
    return net.Slice(x, [1], [-1])


def rolled(net, x):
    return net.Concat(net.Slice(x, [-3], [2**63 - 1]), net.Slice(x, [0], [-3]), axis=0)


def padded_and_cropped(net, x):
    pads = net.Concat([0], net.Mod(net.Neg(net.Shape(x)), [7]), axis=0)
    return net.Slice(rolled(net, net.Pad(x, pads)), [0], net.Shape(x))


def reversed_from_a_position_of_either_sign(net, x):
    return net.Concat(x, net.Slice(x, net.Sub(net.Shape(x), [3]), [-(2**63)], [0], [-2]), axis=0)


@pytest.mark.parametrize(
    ("layer", "count"),
    [(trimmed, 12), (rolled, 12), (padded_and_cropped, 12), (reversed_from_a_position_of_either_sign, 1)],
)
def test_sizes_stay_short_through_many_slices(warm_project, layer, count):
    net = Net()
    x = net.input("n")
    for _ in range(count):
        x = net.Neg(layer(net, x))
    build_in_process(warm_project, model := net.model(x), attributes='dims = {"n": up_to(99)}')
    loaded = load("//:net")
    for size in (1, 2, 3, 25, 99):
        feeds = {"x": np.arange(size, dtype="f")}
        assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


def test_a_size_that_keeps_growing_is_refused(warm_project):
    net = Net()
    x = net.input("n")
    for _ in range(40):
        x = net.Concat(net.Slice(x, [0], [50], [0], [2]), net.Slice(x, [1], [-1], [0], [3]), net.input("m"), axis=0)
    assert "too intricate" in refusal(warm_project, net.model(x), attributes='dims = {"n": up_to(99), "m": up_to(99)}')


def test_squeeze_without_axes(warm_project):
    net = Net()
    build_in_process(
        warm_project, net.model(net.Squeeze(net.input("n", 1), output="y")), attributes='dims = {"n": up_to(4)}'
    )
    assert load("//:net").run({"x": np.ones((3, 1), "f")})["y"].shape == (3,)
    with pytest.raises(UsageError, match="would change the rank"):
        load("//:net").run({"x": np.ones((1, 1), "f")})


def test_bounds_that_overflow_are_refused(warm_project):
    assert "over the limit" in refusal(
        warm_project, small_encoder(), attributes='dims = {"batch": up_to(1 << 62), "length": up_to(9)}'
    )


def test_a_size_that_is_one_at_its_bound(runner):
    """Below the bound it would be far under 0, which must not make it look long."""
    net = Net()
    x = net.conv(net.Relu(net.conv(net.input(1, 4, 5, "w"), 4, 8, (1, 8))), 8, 4)
    model = net.model(net.conv(net.Softmax(x, axis=3), 4, 4), net.Softmax(x, axis=1))
    feeds = {"x": net.weight(1, 4, 5, 8)}
    assert_close(runner(model, 'dims = {"w": up_to(8)}')(feeds), onnxruntime_outputs(model, feeds))
