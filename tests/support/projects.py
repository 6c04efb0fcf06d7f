"""A workspace in a temporary folder, driven through the real command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx

REPOSITORY = Path(__file__).resolve().parents[2]
ONE_MODEL = 'model(name = "net", src = "net.onnx")\n'


def split(model, location="data"):
    """The model with its first weight as external data, and that data."""
    onnx.external_data_helper.set_external_data(tensor := model.graph.initializer[0], location)
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    return model, data


class Project:
    def __init__(self, root, cache):
        self.root, self.cache = root, cache
        self.write("buildtc.toml", "")

    def write(self, path, content):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def add(self, model, build_file=ONE_MODEL):
        self.write("net.onnx", model)
        self.write("BUILD", build_file)

    def start(self, *args, cwd="", env=None, **options):
        environment = {**os.environ, "BUILDTC_CACHE": str(self.cache), **(env or {})}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return subprocess.Popen(
            [sys.executable, "-m", "buildtc", *args], cwd=self.root / cwd, env=environment, **options
        )

    def run(self, *args, **options):
        process = self.start(*args, **options)
        stdout, stderr = process.communicate(timeout=200)
        assert "Traceback" not in stderr
        assert "a fault in buildtc" not in stderr
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def build(self, *args, **options):
        result = self.run("build", *(args or ["//..."]), "--json", **options)
        assert result.returncode == 0, result.stderr
        return Report(json.loads(result.stdout))

    def error(self, *args, status=1, **options):
        """The one message of a build that must fail."""
        result = self.run("build", *(args or ["//..."]), **options)
        assert result.returncode == status, result.stderr
        assert result.stderr.startswith("error: ")
        assert not result.stdout
        return result.stderr

    def files(self, folder):
        return sorted(file for file in folder.rglob("*") if file.is_file() and not file.is_symlink())

    def out(self, path):
        return self.root / "buildtc-out" / path

    def contents(self, path):
        folder = self.out(path).resolve()
        return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Report(dict):
    @property
    def ran(self):
        return {stage: counts["run"] for stage, counts in self["actions"].items() if counts["run"]}

    def digest(self, label="//:net"):
        return self["outputs"][label]["digest"]
