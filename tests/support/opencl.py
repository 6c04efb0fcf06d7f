"""The two OpenCL devices that the tests use: PoCL, which is quick, and Oclgrind, which finds overruns and races."""

import itertools
import math
import os
import random

import onnx
import pytest

from buildtc.runtime import load, opencl_device
from buildtc.runtime.backend import Unfit
from support.reference import assert_close, build_in_process, onnxruntime_outputs, random_feeds

POCL, OCLGRIND = "Portable Computing Language", "Oclgrind"
FLOWS = ("main_flow_only", "load_flow_only")
LOADS = [{"lhs": lhs, "rhs": rhs} for lhs in FLOWS for rhs in FLOWS]


def device_number(platform):
    """Without the device a test is skipped, except in CI, which must install it."""
    try:
        return [device.platform.name for device in opencl_device.devices()].index(platform)
    except (Unfit, ValueError):
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{platform} is not installed")


def target(name, policy=None, **attributes):
    """The BUILD lines of an OpenCL target, and of its policy."""

    def rule(kind, name, attributes):
        return f'{kind}(name = "{name}"{"".join(f", {key} = {value!r}" for key, value in attributes.items())})\n'

    if policy is None:
        return rule("opencl_target", name, attributes)
    return rule("opencl_target", name, {"scopes": f":{name}_policy", **attributes}) + rule(
        "scope_policy", f"{name}_policy", policy
    )


ALL_TEXTURES = {"activations": "texture", "weights": "texture"}
BUFFERS, TEXTURES = target("buffers"), target("textures", ALL_TEXTURES)


def check_opencl(project, model, platform, targets=(BUFFERS, TEXTURES)):
    """Right twice in a row, with different inputs. Returns the last outputs of each target."""
    device, results = device_number(platform), []
    for name in build_in_process(project, model, targets):
        with load("//:net", target=name, device=device) as loaded:
            for seed in (1, 2):
                feeds = random_feeds(loaded, seed)
                outputs = loaded.run(feeds)
                assert_close(outputs, onnxruntime_outputs(model, feeds))
            results.append(outputs)
    return results


def small(generator, seed):
    """The first of a seed's models that a simulator gets through quickly."""
    for model in map(generator, itertools.count(seed * 1000)):
        graph = onnx.shape_inference.infer_shapes(model).graph
        sizes = [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in (*graph.input, *graph.output)]
        if max(map(math.prod, sizes + [tensor.dims for tensor in graph.initializer])) < 1500:
            return model


def any_device(seed):
    """A target with seeded limits, load specialisation and scopes."""
    choose = random.Random(seed)
    plane = choose.choice([4, 16, 32])
    limits = {
        "max_work_group_size": plane * choose.choice([2, 3, 8]),
        "local_memory": choose.choice([0, 2048, 32768, 32768]),
    }
    policy = choose.choice([None, ALL_TEXTURES, ALL_TEXTURES, {"activations": "global.texture-nhwc"}])
    return target(
        "any", policy, plane_size=plane, loads=choose.choice(LOADS), max_image_size=choose.choice([24, 8192]), **limits
    )
