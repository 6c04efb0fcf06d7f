"""The models that the repository ships, and the example."""

import shutil
import socket
import subprocess
import sys
from importlib.resources import files

import numpy as np
import onnx
import pytest
from support.projects import REPOSITORY
from support.reference import assert_close, assert_right, onnxruntime_outputs

from buildtc.runtime import load


@pytest.fixture
def checkout(warm_project):
    for folder in ("models", "examples"):
        shutil.copytree(REPOSITORY / folder, warm_project.root / folder)
    return warm_project


def test_the_offline_model_is_right(checkout):
    checkout.build("//models:mobilenet_offline")
    model = onnx.load(checkout.out("models/mobilenet_offline.onnx"))
    assert sum(node.op_type == "BatchNormalization" for node in model.graph.node) == 52
    for threads in (1, 2):
        assert_right("//models:mobilenet_offline", model, threads=threads)
    # The least that MobileNetV2 can use with no fusion across convolutions.
    assert load("//models:mobilenet_offline").metadata.workspace_pools[0].shape[0] <= 6_021_120


def test_the_pretrained_model_is_right_and_sees_a_cat(checkout):
    result = checkout.run("build", "//models:mobilenet", "//models:imagenet_classes")
    if "cannot download" in result.stderr:
        pytest.skip(f"the model hub is out of reach: {result.stderr}")
    assert_right("//models:mobilenet", onnx.load(checkout.out("models/mobilenet.onnx")))
    photo = files("skimage") / "data/chelsea.png"
    lines = subprocess.check_output([sys.executable, "examples/classify.py", photo], text=True).splitlines()
    assert len(lines) == 5 and all("cat" in line for line in lines[:3])


@pytest.mark.long
def test_minilm_at_several_sizes(checkout):
    result = checkout.run("build", "//models:minilm")
    if "cannot download" in result.stderr:
        pytest.skip(f"the model hub is out of reach: {result.stderr}")
    model, loaded = onnx.load(checkout.out("models/minilm_onnx/model.onnx")), load("//models:minilm")
    for shape in ((1, 1), (3, 7), (1, 128), (2, 500)):
        ids = np.random.default_rng(0).integers(30000, size=shape)
        feeds = {"input_ids": ids, "attention_mask": np.minimum(ids % 5, 1), "token_type_ids": ids % 2}
        assert_close(loaded.run(feeds), onnxruntime_outputs(model, feeds))


def test_a_failed_download_names_the_offline_model(project):
    shutil.copytree(REPOSITORY / "models", project.root / "models")
    with socket.socket() as closed:  # Bound but not listening, so the proxy refuses.
        closed.bind(("127.0.0.1", 0))
        proxy = {"https_proxy": f"http://127.0.0.1:{closed.getsockname()[1]}", "no_proxy": ""}
        assert "//models:mobilenet_offline" in project.error("//models:mobilenet", env=proxy)
