"""A model that cannot be built gets one clear message, and the last good artifact stays."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.nets import Net, small_mobilenet, tiny
from support.random_graphs import random_graph
from support.reference import assert_right, build_in_process, refusal, seeds

from buildtc.errors import BuildtcError
from buildtc.runtime import load

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 14184144\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "git lfs pull"),
        ("", "empty"),
        ("<html>Not found</html>", "not an ONNX model"),
        (small_mobilenet().SerializeToString()[:3000], "cut short"),
    ],
    ids=["pointer", "empty", "page", "truncated"],
)
def test_a_file_that_is_not_onnx(warm_project, content, message):
    warm_project.add(tiny())
    warm_project.build()
    warm_project.write("net.onnx", content)
    error = warm_project.error()
    assert "BUILD:1: //:net: net.onnx: " in error and message in error
    assert_right("//:net", tiny())


def test_unsupported_operators_are_listed_at_once(warm_project):
    net = Net()
    y = net.Mystery(net.NonZero(net.Relu(net.NonZero(net.input("batch", 3)))), domain="com.example")
    error = refusal(warm_project, net.model(y))
    assert "NonZero: nodes 'NonZero0', 'NonZero2'" in error and "com.example.Mystery: node 'Mystery3'" in error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda n, x: n.Add(x, n.weight(7)), "node 'Add0', Add(float32[1, 4, 6, 6], float32[7]): the shapes"),
        (lambda n, x: n.conv(x, 3, 8), "the weights expect 3 input channels"),
        (lambda n, x: n.conv(x, 4, 8, (9, 9)), "a window of 9 does not fit"),
        (lambda n, x: n.conv(x, 4, 8, strides=[0, 1]), "must be positive"),
        (lambda n, x: n.Relu(x, flavour=1), "attributes ['flavour'] are not supported"),
        (lambda n, x: n.Relu(x, x), "more inputs"),
        (lambda n, x: n.Relu("nothing"), "produces 'nothing'"),
        (lambda n, x: n.Reshape(x, [5, -1]), "144 elements do not make the shape"),
        (lambda n, x: n.Reshape(x, x), "must be a small constant"),
        (lambda n, x: n.Expand(x, [2**40, 1, 1, 1]), "over the limit"),
        (lambda n, x: n.Add(x, np.float16([1, 2])[:1]), "mix float16 and float32"),
        (lambda n, x: n.Relu(x, outputs=2)[1], "its output 'Relu0_1' is not supported"),
        (lambda n, x: n.Dropout(x, 0.5, np.True_), "evaluation mode"),
        (lambda n, x: n.Sin(n.Cast(x, to=TensorProto.INT32)), "input 0 must be float, not int32"),
        (lambda n, x: n.Where(x, x, x), "input 0 must be bool"),
        (lambda n, x: n.Range(0.0, 1.0, 0.0), "delta must not be 0"),
        (lambda n, x: n.Range(0.0, 1e30, 1.0), "over the limit"),
        (lambda n, x: n.LayerNormalization(x, n.weight(5)), "do not broadcast"),
        (lambda n, x: n.NegativeLogLikelihoodLoss(x), "ONNX finds it invalid"),
        (lambda n, x: n.MeanVarianceNormalization(x, flavour=1), "flavour"),
        (lambda n, x: n.Add(x, n.Relu("y"), output="y"), "cycle"),
    ],
)
def test_a_node_that_cannot_be_compiled(warm_project, make, message):
    net = Net()
    assert message in refusal(warm_project, net.model(make(net, net.input(1, 4, 6, 6))))


def test_opsets_and_types_that_are_out_of_range(warm_project):
    model = tiny()
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.STRING
    assert "input 'x' is string" in refusal(warm_project, model)
    model.opset_import[0].version = 99
    assert "opset 99" in refusal(warm_project, model)


@pytest.mark.parametrize(
    ("shape", "line"), [(("batch", 5), 'dims = {"batch": 1},'), ((None, 5), 'shapes = {"x": [1, 5]},')]
)
def test_an_unbound_dimension_prints_the_line_to_add(warm_project, shape, line):
    assert refusal(warm_project, tiny(shape=shape)).endswith(line)
    build_in_process(warm_project, tiny(shape=shape), attributes=line)
    assert_right("//:net", tiny(shape=shape))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('dims = {"bach": 2}', "Did you mean 'batch'?"),
        ('shapes = {"image": [2, 5]}', "The inputs are: x"),
        ('shapes = {"x": [2, 6]}', "declares as [batch, 5]"),
        ('dims = {"batch": 3}, shapes = {"x": [2, 5]}', "Give it one size"),
        ('dims = {"batch": 1 << 40}', "over the limit"),
    ],
)
def test_a_binding_that_does_not_fit(warm_project, attributes, message):
    assert message in refusal(warm_project, tiny(shape=("batch", 5)), attributes=attributes)


def test_a_shape_binds_the_same_name_in_other_inputs(warm_project):
    net = Net()
    model = net.model(net.Add(net.input("n", 3), net.input("n", 1)))
    build_in_process(warm_project, model, attributes='shapes = {"x": [4, 3]}')
    assert [info.shape for info in load("//:net").metadata.inputs] == [(4, 3), (4, 1)]


def save_external(project, model, location="net.data"):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    (project.root / "net.data").unlink(missing_ok=True)
    onnx.save(copy, project.root / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    for tensor in copy.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    project.add(copy)


def test_external_data_is_an_input(warm_project):
    for seed in (0, 1):
        save_external(warm_project, small_mobilenet(seed))
        warm_project.build()
        assert_right("//:net", small_mobilenet(seed))
    (warm_project.root / "net.data").write_bytes(bytes(100))
    assert "external data file 'net.data' has 100" in warm_project.error()
    (warm_project.root / "net.data").unlink()
    assert "external data 'net.data' is missing" in warm_project.error()


@pytest.mark.parametrize("location", ["../secret", "{outside}", "link"])
def test_external_data_outside_the_folder_is_refused(warm_project, location):
    outside = warm_project.root.parent / "secret"
    outside.write_bytes(bytes(1000))
    (warm_project.root / "link").symlink_to(outside)
    save_external(warm_project, tiny(), location.format(outside=outside))
    assert "outside the model's folder" in warm_project.error()


@pytest.mark.parametrize("seed", seeds(15, 400))
def test_a_mangled_model_is_built_or_refused_but_never_a_fault(warm_project, seed):
    choose, model = random.Random(seed), random_graph(seed)
    node, numbers = choose.choice(model.graph.node), [-(2**63), -2, -1, 0, 1, 2, 9, 2**40]
    match choose.randrange(5):
        case 0:
            node.op_type = choose.choice(model.graph.node).op_type
        case 1:
            node.input[choose.randrange(len(node.input))] = choose.choice(["", "x", "w0", "w1", "w2"])
        case 2:
            node.attribute.extend(list(choose.choice(model.graph.node).attribute))
        case 3:
            for attribute in node.attribute:
                values = choose.choice([choose.choice(numbers), choose.choices(numbers, k=len(attribute.ints) or 1)])
                attribute.CopyFrom(helper.make_attribute(attribute.name, values))
        case 4:
            for tensor in model.graph.initializer:
                if tensor.data_type == TensorProto.INT64 and choose.random() < 0.4:
                    tensor.raw_data = np.int64(choose.choices(numbers, k=tensor.dims[0])).tobytes()
    try:
        build_in_process(warm_project, model)
    except BuildtcError as error:
        assert "a fault in buildtc" not in str(error) and "died" not in str(error)
    else:
        assert load("//:net").metadata.outputs
