"""One model for several kinds of hardware, and `--target`."""

import pytest
from support.nets import small_mobilenet, tiny
from support.opencl import TEXTURES
from support.projects import Project

from buildtc.runtime import ArtifactError, load

RULES = (
    TEXTURES + 'cpu_target(name = "host")\nptx_target(name = "ampere", sm = "sm_80", cubin = True)\n'
    'model(name = "net", src = "net.onnx", targets = ["host", "ampere", "textures"])\n'
)


def test_gpu_builds_are_reproducible_and_new_weights_compile_nothing(project, tmp_path):
    project.add(small_mobilenet(seed=0), RULES)
    project.build("//...", "-j", "1", env={"PYTHONHASHSEED": "1"})
    project.add(small_mobilenet(seed=1), RULES)
    assert set(project.build().ran) == {"import", "pack", "bundle"}
    other = Project(tmp_path / "other", tmp_path / "other cache")
    other.add(small_mobilenet(seed=1), RULES)
    other.build("//...", "-j", "3", env={"PYTHONHASHSEED": "2"})
    assert other.contents("net") == project.contents("net")
    assert {"ampere/kernels.ptx", "ampere/kernels.cubin", "textures/kernels.cl"} < set(project.contents("net"))


def test_a_narrowed_artifact_says_what_it_lacks(warm_project):
    warm_project.add(tiny(), RULES + 'model(name = "cpu_only", src = "net.onnx")')
    whole = warm_project.build().digest()
    assert (
        "//:net now lacks the targets host, textures" in warm_project.run("build", "//...", "--target", "ampere").stderr
    )
    outputs = warm_project.build("//...", "--target", "ampere")["outputs"]
    assert list(outputs) == ["//:net"] and outputs["//:net"]["omitted"] == ["host", "textures"]
    assert {path.partition("/")[0] for path in warm_project.contents("net")} == {"ampere", "manifest.msgpack"}
    with pytest.raises(ArtifactError, match="'host' was left out by --target"):
        load("//:net", target="host")
    assert warm_project.build().digest() == whole
    assert "Did you mean 'ampere'?" in warm_project.error("//...", "--target", "amper")
