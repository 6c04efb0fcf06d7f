"""Scope policies, as graph.json shows them."""

import json
from itertools import combinations
from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.nets import Net, small_mobilenet
from support.opencl import ALL_TEXTURES, BUFFERS, target
from support.reference import build_in_process, refusal

from buildtc.graph import memory

SPLITS = {"global.texture": 3, "global.texture-nhwc": 2, "global.texture-weight": 1}


def entries(project, name):
    """(node, shape, scope, storage id) of every entry."""
    graph = json.loads(project.out(f"net/{name}/graph.json").read_text())
    columns = (graph["attrs"][column][1] for column in ("shape", "storage_scope", "storage_id"))
    return list(zip(graph["nodes"], *columns, strict=True))


def longest_side(shape, scope):
    return max(prod(shape[: SPLITS[scope]]), prod(shape[SPLITS[scope] : 4]))


def test_each_tensor_takes_the_squarest_image_and_images_are_reused(warm_project):
    build_in_process(warm_project, small_mobilenet(), [target("t", ALL_TEXTURES)])
    images = [entry for entry in entries(warm_project, "t") if entry[2] != "global"]
    assert {scope for _, _, scope, _ in images} == set(SPLITS)
    for _, shape, scope, _ in images:
        assert len(shape) == 5 and shape[-1] == 4
        assert longest_side(shape, scope) == min(longest_side(shape, other) for other in SPLITS)
    activations = [storage for node, _, _, storage in images if node["op"] == "tvm_op"]
    assert len(set(activations)) < len(activations)
    assert not set(activations) & {storage for _, _, scope, storage in entries(warm_project, "t") if scope == "global"}


def test_a_tensor_over_the_limit_falls_back_to_a_buffer(warm_project):
    build_in_process(warm_project, small_mobilenet(), [target("t", ALL_TEXTURES, max_image_size=30)])
    kernels = [entry for entry in entries(warm_project, "t")[:-1] if entry[0]["op"] == "tvm_op"]
    assert {scope == "global" for _, _, scope, _ in kernels} == {True, False}
    assert all(longest_side(shape, scope) <= 30 for _, shape, scope, _ in kernels if scope != "global")


def test_overrides_and_whose_policy_counts(warm_project):
    policy = {"overrides": {"Conv*": "global.texture-weight", "Conv0": "global"}}
    rules = [BUFFERS + 'scope_policy(name = "models", activations = "texture")', target("own", policy), "host"]
    build_in_process(warm_project, small_mobilenet(), rules, 'scopes = ":models"')
    scopes = {
        name: {node["name"]: scope for node, _, scope, _ in entries(warm_project, name)} for name in ("buffers", "own")
    }
    assert scopes["buffers"]["Conv0"] != "global"
    assert (scopes["own"]["Conv0"], scopes["own"]["Conv3"]) == ("global", "global.texture-weight")
    assert scopes["own"]["GlobalAveragePool21"] == "global"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"Konv0": "global"}, "//:t_policy: the override 'Konv0' matches no node. Did you mean 'Conv0'?"),
        (
            {"Conv3": "texture"},
            "the result of node 'Conv3' cannot be an image: that takes 10 x 60 pixels, and max_image_size is 30",
        ),
        ({"Conv0": "texture", "Relu2": "global"}, "node 'Conv0' is fused with 'Relu2'"),
        ({"Flatten*": "texture"}, "need no kernel"),
        ({"Conv0": "textures"}, "it must be one of global, texture, global.texture"),
    ],
)
def test_an_override_that_cannot_be_met(warm_project, overrides, message):
    assert message in refusal(
        warm_project, small_mobilenet(), [target("t", {"overrides": overrides}, max_image_size=30)]
    )


def test_an_override_on_a_result_that_is_not_written_in_pixels(warm_project):
    net = Net()
    x = net.input(2, 3)
    model = net.model(net.Relu(net.Concat(x, x, axis=1)))
    assert "four adjacent elements" in refusal(
        warm_project, model, [target("t", {"overrides": {"Concat0": "texture"}})]
    )


def test_editing_a_policy_recompiles_only_the_kernels_that_it_touches(project):
    model = 'cpu_target(name = "host")\nmodel(name = "net", src = "net.onnx", targets = ["host", "t"])'
    project.add(small_mobilenet(), target("t", ALL_TEXTURES) + model)
    project.build()
    project.write("BUILD", target("t", ALL_TEXTURES | {"overrides": {"Conv3": "global"}}) + model)
    ran = project.build().ran
    assert (ran["kernel"], ran["plan"]) == (2, 1)  # The node, and the one that reads it.


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4), st.integers(1, 50), st.integers(1, 50)), max_size=20))
def test_a_slot_covers_its_tensors_and_holds_one_at_a_time(tensors):
    steps = [[n for n, (start, life, *_) in enumerate(tensors) if step in (start, start + life)] for step in range(13)]
    slots = memory.share(steps, {number: tensor[2:] for number, tensor in enumerate(tensors)})
    assert sorted(number for members, _ in slots for number in members) == list(range(len(tensors)))
    for members, area in slots:
        assert area == max(tensors[n][2] for n in members) * max(tensors[n][3] for n in members)
        for first, second in combinations(sorted(tensors[n][:2] for n in members), 2):
            assert sum(first) < second[0]
