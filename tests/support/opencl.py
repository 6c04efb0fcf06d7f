"""The two OpenCL devices that the tests use: PoCL, which is quick, and Oclgrind, which finds overruns and races."""

import os

import pytest

from buildtc.runtime import load, opencl_device
from buildtc.runtime.backend import Unfit
from support.reference import assert_close, build_in_process, onnxruntime_outputs, random_feeds

POCL, OCLGRIND = "Portable Computing Language", "Oclgrind"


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
