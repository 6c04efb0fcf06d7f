"""The commands that write files leave the user's own alone."""

import pytest
from support.inside import call
from support.nets import tiny
from support.projects import split

from buildtc.errors import BuildtcError, UsageError
from buildtc.runtime import load


def test_sources_and_the_artifact_are_not_overwritten(warm_project):
    model, data = split(tiny())
    warm_project.add(model)
    warm_project.write("data", data)
    (warm_project.root / "link").symlink_to("net.onnx")
    for _ in range(2):
        call("export", ":net", "-o", "net.tar")
    for name in ("net.onnx", "data", "link", "BUILD", "buildtc.toml", "buildtc-out/net/host/weights.bin"):
        before = (warm_project.root / name).read_bytes()
        for command, *words in (("export", "-o", name), ("inspect", "--html", name), ("run", "-o", f"y={name}")):
            with pytest.raises(UsageError, match="another path"):
                call(command, ":net", *words)
        assert (warm_project.root / name).read_bytes() == before
    with pytest.raises(UsageError, match="another path"):
        call("inspect", "net.tar", "--html", "net.tar")


@pytest.mark.parametrize("files", [{"MODULE.bazel": ""}, {"WORKSPACE": "", "BUILD": "# x"}, {"BUILD": "cc_library()"}])
def test_init_leaves_bazels_build_file(warm_project, files):
    for name, content in (files | {"net.onnx": tiny()}).items():
        warm_project.write(name, content)
    call("init", "net.onnx")
    call("build", ":net")
    assert load(":net").target == "host"
    shared = warm_project.root / "BUILD"
    assert (shared.read_text() if shared.exists() else None) == files.get("BUILD")


def test_init_hides_no_rules_and_takes_no_output(warm_project):
    warm_project.add(tiny(), 'model(name = "a", src = ')
    with pytest.raises(BuildtcError, match="BUILD"):
        call("init", "net.onnx")
    warm_project.write("buildtc-out/x.onnx", tiny())
    with pytest.raises(UsageError, match="builds replace"):
        call("init", "buildtc-out/x.onnx")
    assert not (warm_project.root / "BUILD.buildtc").exists()
