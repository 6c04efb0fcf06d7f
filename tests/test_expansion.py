"""Functions, branches and loops are settled during the build, and so are shapes that pass through floats."""

import numpy as np
import onnx
import pytest
from support.nets import Net
from support.reference import assert_close, build_in_process, check, onnxruntime_outputs, refusal

from buildtc.runtime import load


def parsed(graph, *functions, opset=18):
    imports = f'opset_import: ["": {opset}, "local": 1]'
    functions = "".join(f'<domain: "local", {imports}> {function}' for function in functions)
    return onnx.parser.parse_model(f"<ir_version: 10, {imports}> net {graph} {functions}")


def test_local_functions_with_attributes_and_inputs_left_out(warm_project):
    model = parsed(
        """(float[1, 2, 3, 3] x) => (float y, float z) <float[4] scales = {1, 1, 2, 2}> {
            y = local.Outer <slope = 0.5> (x, scales)
            z = local.Inner (x)
        }""",
        'Outer <slope> (x, by) => (y) { t = local.Inner <alpha: float = @slope> (x) y = Resize (t, "", by) }',
        "Inner <alpha: float = 0.25> (x, low) => (y) { t = LeakyRelu <alpha: float = @alpha> (x) y = Clip (t, low) }",
    )
    x = Net().weight(1, 2, 3, 3)
    expected = {"y": np.maximum(x, x / 2).repeat(2, 2).repeat(2, 3), "z": np.maximum(x, x / 4)}
    check(warm_project, model, {"x": x}, expected, ["host"])


def test_a_branch_sees_outer_values_and_the_other_may_hold_anything(warm_project):
    model = parsed("""(float[2, 3] x) => (float y) <int64 six = {6}> {
        y = If (full) <
            then_branch = a () => (float t) <float[3] w = {1, 2, 3}> {
                t = If (full) <then_branch = c () => (float v) { v = Mul (late, w) },
                               else_branch = d () => (float x) {}>
            },
            else_branch = b () => (float e) { e = NonZero (x) }>
        late = Neg (x)
        size = Size (x)
        full = Equal (size, six)
    }""")
    x = Net().weight(2, 3)
    check(warm_project, model, {"x": x}, {"y": -x * [1, 2, 3]}, ["host"])
    model.graph.initializer[0].int64_data[0] = 5
    assert "NonZero: node 'e'" in refusal(warm_project, model)


def test_loops_are_unrolled(warm_project):
    model = parsed("""(float[2, 3] x, float[2] start) => (float a, float b, float c, float d)
        <int64 n = {9}, bool go = {1}> {
        a, b = Scan (start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = step (float[2] s, float[2] v) => (float[2] t, float[2] o) { t = Add (s, v) o = Mul (t, start) }>
        c, d = Loop (n, go, x) <
            body = turn (int64 i, bool on, float[2, 3] s) => (bool more, float[2, 3] t, float[2, 3] o) {
                two = Constant <value_int = 2> () more = Less (i, two) t = Mul (s, x) o = Neg (t) }>
    }""")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    check(warm_project, model, targets=["host"])


_CALL = "(float[2] x) => (float y) { y = local.F0 (x) }"
_DOUBLING = [f"F{n} (x) => (y) {{ t = local.F{n + 1} (x) y = local.F{n + 1} (t) }}" for n in range(25)]
_LOOP = "y = Loop (n, , x) <body = b (int64 i, bool c, float s) => (bool c, float s) {}>"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([_CALL, "F0 (x) => (y) { y = local.F0 (x) }"], "nest over 32 deep"),
        ([_CALL, *_DOUBLING, "F25 (x) => (y) { y = Identity (x) }"], "over 100000 nodes"),
        ([_CALL, "F0 (x) => (y) { t = Unique (x) y = NonZero (t) }"], "NonZero: node 'y'\n    Unique: node 't'"),
        ([f"(float[2] x) => (float y) <int64 n = {{5000}}> {{ {_LOOP} }}"], "1024 rounds"),
        ([f"(float[2] x, int64 n) => (float y) {{ {_LOOP} }}"], "'n' must be a small constant"),
    ],
)
def test_what_cannot_be_settled_is_refused(warm_project, parts, message):
    assert message in refusal(warm_project, parsed(*parts))


def test_an_old_opset_is_read_where_it_means_the_same(warm_project):
    build_in_process(warm_project, parsed("(float[2] x) => (float[2] y) { y = Softmax <axis = 0> (x) }", opset=1))
    assert "Add of opset 6" in refusal(warm_project, parsed("(float[2] x) => (float y) { y = Add (x, x) }", opset=6))


def assert_right_at_each_length(project, model, shapes):
    build_in_process(project, model, attributes='dims = {"n": up_to(20)}')
    with load("//:net") as loaded:
        for length in (1, 2, 7, 20):
            feeds = {name: Net(seed).weight(*shape) * 9 for seed, (name, shape) in enumerate(shapes(length).items())}
            assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


def test_run_time_sizes_through_floats(warm_project):
    net = Net()
    x = net.input("n")
    size = net.Cast(net.Shape(x), to=onnx.TensorProto.FLOAT)
    sizes = [net.Ceil(net.Div(size, 3.0)), net.Mul(size, 1.5), net.Add(net.Floor(net.Mul(size, 0.25)), size)]
    filled = [net.Expand(net.ReduceSum(x), net.Cast(each, to=onnx.TensorProto.INT64)) for each in sizes]
    count = net.Squeeze(net.ReduceProd(net.Shape(x)))
    steps = [net.Range(0.0, net.Squeeze(size), 2.0), net.Cast(net.Range(count, np.int64(-1), np.int64(-1)), to=1)]
    assert_right_at_each_length(warm_project, net.model(*filled, *map(net.Exp, steps)), lambda n: {"x": [n]})
    inexact = net.Cast(net.Mul(size, 1.1), to=onnx.TensorProto.INT64)
    error = refusal(warm_project, net.model(net.Expand(x, inexact)), attributes='dims = {"n": up_to(20)}')
    assert "must be a small constant" in error


def test_attention_and_norms_with_a_run_time_length(warm_project):
    net = Net(opset=23)
    x, memory = net.input(2, "n", 16), net.input(2, "n", 8)
    mixed = net.Attention(
        net.RMSNormalization(x, net.weight(16)), memory, memory, q_num_heads=4, kv_num_heads=2, is_causal=1
    )
    channels = net.Transpose(net.Gelu(net.LayerNormalization(mixed, net.weight(16), net.weight(16))), perm=[0, 2, 1])
    grouped = net.GroupNormalization(channels, net.weight(16), net.weight(16), num_groups=2)
    model = net.model(grouped, net.LogSoftmax(channels), net.Hardmax(x, axis=1))
    assert_right_at_each_length(warm_project, model, lambda n: {"x": [2, n, 16], "x1": [2, n, 8]})
