"""Exit codes, `--json`, progress and `init`."""

import json
import os
import pty
from contextlib import suppress

import pytest
from support.nets import Net, tiny
from support.reference import assert_right


def test_json_is_one_line_on_stdout(warm_project):
    warm_project.add(tiny())
    result = warm_project.run("build", ":net", "--json")
    report = json.loads(result.stdout)
    assert (result.stdout.count("\n"), result.stderr) == (1, "")
    assert report["ok"] and report["seconds"] > 0 and sum(report["actions"]["kernel"].values()) == 1
    assert report["outputs"]["//:net"]["path"] == "buildtc-out/net"
    failed = warm_project.run("build", ":nett", "--json")
    assert failed.returncode == 1 and not json.loads(failed.stdout)["ok"]
    assert "Did you mean 'net'?" in json.loads(failed.stdout)["error"]


@pytest.mark.parametrize(
    "args", [[], ["bild"], ["build"], ["build", "//a//b"], ["build", ":x", "-j", "0"], ["init", "no.onnx"]]
)
def test_a_wrong_call_exits_with_2(warm_project, args):
    result = warm_project.run(*args)
    assert result.returncode == 2 and "error" in result.stderr


def test_outside_a_workspace(project):
    (project.root / "buildtc.toml").unlink()
    assert "buildtc init" in project.error(status=2)


def test_progress_is_drawn_only_on_a_terminal(project):
    project.write(
        "BUILD", 'genrule(name = "[bold]slow", outs = ["o"], cmd = "sleep 0.4; echo $${N} > $@", env = ["N"])'
    )
    assert "\x1b" not in project.run("build", "//...", env={"N": "1"}).stderr
    ours, theirs = pty.openpty()
    build = project.start("build", "//...", env={"N": "2", "TERM": "xterm"}, stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert build.communicate()[0] == "" and build.returncode == 0
    assert b"\x1b[" in screen and b"running //:[bold]slow" in screen and b"Built in" in screen


def test_init_writes_a_workspace_that_builds(warm_project):
    net = Net()
    model = net.model(net.conv(net.input("batch", 3, "height", None), 3, 4, (5, 5), strides=[8, 8]))
    (warm_project.root / "buildtc.toml").unlink()
    warm_project.write('sub/my "net" é.onnx', model)
    assert warm_project.run("init", 'sub/my "net" é.onnx').returncode == 0
    (label,) = warm_project.build()["outputs"]
    assert_right(label, model)


def test_init_keeps_what_is_there(warm_project):
    before = 'cpu_target(name = "net")  # No newline at the end.'
    warm_project.add(tiny(), before)
    for _ in range(2):
        assert warm_project.run("init", "net.onnx").returncode == 0
    assert (warm_project.root / "BUILD").read_text().startswith(before)
    assert list(warm_project.build()["outputs"]) == ["//:net_model"]
