"""The onnx package's node tests: a seeded slice on every back end, and all of them on the CPU."""

import random
import re
import subprocess
import sys

import pytest
from conformance import MANUAL, PASSED, REFUSED, judge
from support import opencl
from support.node_cases import node_cases
from support.projects import REPOSITORY


@pytest.mark.parametrize(("target", "count"), [("cpu", 20), ("opencl", 12), ("ptx", 8)])
def test_a_slice_of_different_operators(warm_project, capfd, target, count):
    if target == "opencl":
        opencl.device_number(opencl.OCLGRIND)
    choose = random.Random(target)
    by_operator = {case.operator: case for case in choose.sample(node_cases(), len(node_cases()))}
    complete = re.findall(r"`(\w+)` \| from .* \| 0 \|", MANUAL.read_text())
    for name in choose.sample(sorted(set(complete) & set(by_operator)), count):
        assert judge(warm_project, by_operator[name], target) == (PASSED, ""), by_operator[name].name
    assert judge(warm_project, by_operator["NonZero"], target)[0] == REFUSED
    assert not capfd.readouterr().err


@pytest.mark.long
def test_none_is_wrong_and_as_many_pass_as_the_manual_says(project):
    result = subprocess.run([sys.executable, REPOSITORY / "tests/conformance.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found, promised = (re.search(r"([\d,]+) passed", text)[1] for text in (result.stdout, MANUAL.read_text()))
    assert int(found.replace(",", "")) >= int(promised.replace(",", "")) >= 1650
