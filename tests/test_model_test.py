"""`model_test` and `buildtc test`."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
from onnx import TensorProto
from support.nets import Net, tiny
from support.opencl import POCL, device_number
from support.projects import ONE_MODEL
from support.reference import onnxruntime_outputs

NO_DEVICES = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": "/nonexistent", "OCL_ICD_FILENAMES": "/nonexistent"}


def verdicts(project, *args, status=0, **options):
    result = project.run("test", *(args or ["//..."]), "--json", **options)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)["tests"]


def test_passes_are_cached_and_skips_are_not(project):
    onnx.save(tiny(), project.root / "net.onnx", save_as_external_data=True, location="onnx", size_threshold=0)
    project.write(
        "BUILD",
        'cpu_target(name = "cpu")\nopencl_target(name = "cl")\n'
        'model(name = "net", src = "net.onnx", targets = [":cpu", ":cl"])\nmodel_test(name = "t", model = ":net")',
    )
    assert "test" not in project.build().ran
    for cached in (False, True):
        found = verdicts(project, ":t", "--junit", "junit.xml", env=NO_DEVICES)
        assert [(t["target"], t["status"], t["cached"]) for t in found] == [
            ("cpu", "passed", cached),
            ("cl", "skipped", False),
        ]
    suites = ElementTree.parse(project.root / "junit.xml").getroot()
    assert [suites.get(count) for count in ("tests", "failures", "skipped")] == ["2", "0", "1"]
    assert [test["target"] for test in verdicts(project, ":t", "--target", "cpu")] == ["cpu"]


def test_the_users_own_arrays(warm_project):
    project, x = warm_project, np.linspace(-1, 1, 10, dtype=np.float32).reshape(2, 5)
    y = onnxruntime_outputs(tiny(), {"x": x})["y"]
    cases = {
        "good": ({"in:x": x, "out:y": y}, None),
        "inputs": ({"in:x": x}, None),
        "off<&>": ({"in:x": x, "out:y": y * 1.001}, "differs from the expected one by 1.0e-03"),
        "nan": ({"in:x": x, "out:y": y * np.nan}, "NaNs"),
        "shape": ({"in:x": x, "out:y": y[0]}, "has shape (2, 3)"),
        "typo": ({"in:x": x, "out:z": y}, "Did you mean 'out:y'?"),
        "dtype": ({"in:x": x.astype(np.float64)}, "float64"),
        "pickle": ({"in:x": np.array([{}])}, "not an .npz file of plain arrays"),
    }
    for name, (arrays, _) in cases.items():
        np.savez(project.root / f"{name}.npz", **arrays)
    project.add(
        tiny(),
        ONE_MODEL + 'model_test(name = "all<", model = ":net", data = glob(["*.npz"]))\n'
        'model_test(name = "loose", model = ":net", data = ["good.npz", "off<&>.npz"], tolerance = 0.01)',
    )
    strict, loose = verdicts(project, "//...", "--junit", "junit.xml", status=1)
    assert (strict["status"], loose["status"]) == ("failed", "passed")
    failures = dict(line.split(".npz: ", 1) for line in strict["message"].splitlines())
    assert all(problem in failures.pop(name) for name, (_, problem) in cases.items() if problem) and not failures
    assert ElementTree.parse(project.root / "junit.xml").find(".//failure").text == strict["message"]
    project.write("net.onnx", tiny(1))
    assert verdicts(project, ":loose", status=1)[0]["status"] == "failed"


def test_nothing_to_test_is_an_error(warm_project):
    warm_project.add(tiny())
    result = warm_project.run("test", "//...")
    assert result.returncode == 1 and "names no model_test" in result.stderr
    warm_project.write("BUILD", 'model_test(name = "t", model = "net.onnx")')
    assert "//:net.onnx is not a model" in warm_project.run("test", ":t", "--junit", "junit.xml").stderr
    assert ElementTree.parse(warm_project.root / "junit.xml").getroot().get("errors") == "1"


def test_code_that_a_device_rejects_is_a_failure(warm_project):
    device_number(POCL)
    rules = 'opencl_target(name = "cl", options = "-Dfloat=@")\nmodel_test(name = "t", model = ":net")\n'
    warm_project.add(tiny(), rules + 'model(name = "net", src = "net.onnx", targets = [":cl"])')
    (test,) = verdicts(warm_project, status=1)
    assert test["status"] == "failed" and "does not compile" in test["message"]


def test_integers_must_be_exact(warm_project):
    net = Net()
    model = net.model(net.Add(net.input(2, dtype=TensorProto.INT64), [0, 0], output="y"))
    warm_project.add(model, ONE_MODEL + 'model_test(name = "t", model = ":net", data = ["case.npz"])')
    np.savez(warm_project.root / "case.npz", **{"in:x": [10**9, 5], "out:y": [10**9, 6]})
    result = warm_project.run("test", ":t")
    assert result.returncode == 1 and "in 1 elements, and must be exact" in result.stdout + result.stderr
