"""buildtc installed from a wheel, away from the checkout."""

import os
import subprocess
import sys

import pytest
from support.nets import small_mobilenet
from support.projects import REPOSITORY
from support.reference import assert_right


@pytest.mark.long
def test_init_and_build_from_a_wheel_with_no_other_program(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", REPOSITORY], check=True)
    (project.root / "buildtc.toml").unlink()
    project.write("my.onnx", small_mobilenet())
    environment = {**os.environ, "PATH": str(tmp_path / "env/bin")}
    subprocess.run("buildtc init my.onnx && buildtc build //...", shell=True, env=environment, check=True)
    assert_right("//:my", small_mobilenet())
