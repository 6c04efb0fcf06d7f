"""`buildtc inspect`: the table, the JSON, a kernel's code, and the page in a real browser."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from support.cuda.builds import ptx_target
from support.inside import HOSTILE, call, hostile, record
from support.nets import Net, small_mobilenet, tiny
from support.opencl import TEXTURES
from support.reference import build_in_process

from buildtc.cli import listing
from buildtc.errors import ArtifactError, UsageError
from buildtc.toolchains import cpu_printer

NO_OPENCL = {"OCL_ICD_VENDORS": "/nonexistent", "OCL_ICD_FILENAMES": "/nonexistent"}


def test_a_copy_with_no_workspace_or_cache(warm_project, tmp_path, monkeypatch):
    build_in_process(warm_project, tiny(), ["host", ptx_target("gpu", "sm_80"), TEXTURES])
    by_label = record("inspect", ":net")
    assert warm_project.run("export", ":net", "-o", tmp_path / "net.tar").returncode == 0
    shutil.copytree(warm_project.out("net"), tmp_path / "a copy")
    shutil.rmtree(warm_project.root)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BUILDTC_CACHE", str(tmp_path / "none"))
    for path in ("a copy", "net.tar"):
        assert record("inspect", path) == by_label | {"artifact": path}
        host, gpu, textures = (k["code"] for k in record("inspect", path, "--kernel", "MatMul0")["kernels"])
        assert "parallel for" in host["ir"] and "define hidden" in host["llvm"] and "mm0" in host["asm"]
        assert gpu["ptx"] in (tmp_path / "a copy/gpu/kernels.ptx").read_text() and "ptx_kernel" in gpu["llvm"]
        assert textures["opencl"] in (tmp_path / "a copy/textures/kernels.cl").read_text()
    assert not (tmp_path / "none").exists()
    (kernel,) = by_label["targets"][0]["kernels"]
    assert (kernel["onnx_nodes"], kernel["op_types"]) == (["MatMul0", "Relu1"], ["MatMul", "Relu"])
    assert kernel["flops"] == 2 * 3 * (2 * 5 + 1)
    table = call("inspect", "net.tar", "--target", "host")
    assert all(word in table for word in ("float32[2, 5]", "workspace", "global", kernel["name"]))
    assert "sm_80" not in table


def test_each_kernel_alone_and_only_as_it_was_built(warm_project, monkeypatch):
    build_in_process(warm_project, small_mobilenet(), ["host", ptx_target("gpu", "sm_80"), TEXTURES])
    for target, form in zip(record("inspect", ":net")["targets"], ("asm", "ptx", "opencl"), strict=True):
        for kernel in target["kernels"][:: 1 if form == "asm" else 4]:
            words = ("inspect", "buildtc-out/net", "--target", target["name"], "--kernel", kernel["step"])
            text = call(*words, "--emit", form)
            assert {other["name"] for other in target["kernels"] if other["name"] in text} == {kernel["name"]}
    assert {"global", "global.texture-weight"} < set(target["scopes"])
    for words, problem in (
        (["--kernel", "Conv00"], "Did you mean 'Conv0'"),
        (["--kernel", "contract"], "Give more of one"),
        (["--kernel", "0", "--emit", "ptx", "--target", "host"], "Choose from ir, llvm, asm"),
        (["--target", "hots"], "Did you mean 'host'"),
    ):
        with pytest.raises(UsageError, match=problem):
            call("inspect", ":net", *words)
    printer = cpu_printer.print_kernel
    monkeypatch.setitem(listing.stage._PRINTERS, "cpu", lambda kernel: printer(kernel).replace("udiv i64", "mul i64"))
    with pytest.raises(ArtifactError, match="another version of buildtc"):
        call("inspect", "buildtc-out/net", "--kernel", "Conv0", "--target", "host")


def test_run_time_dimensions_and_guards(warm_project):
    net = Net()
    total = net.Add(net.input("rows", 4), net.input("others", 4), output="y")
    build_in_process(warm_project, net.model(total), attributes='dims = {"rows": up_to(9), "others": up_to(7)}')
    found = record("inspect", ":net")
    assert found["inputs"][0] == {"name": "x", "shape": [9, 4], "dtype": "float32", "run_time_shape": ["rows", 4]}
    (guard,) = found["guards"]
    assert "rows" in guard["condition"] and "others" in guard["condition"] and "Add0" in guard["message"]
    assert "1 <= others <= 7" in call("inspect", ":net")
    call("inspect", ":net", "--html")
    assert "Give --input or --dim" in (warm_project.root / "net.html").read_text()


def test_what_is_no_model(warm_project):
    warm_project.add(tiny(), "".join(f'model(name = "{name}", src = "net.onnx")\n' for name in "ab"))
    for word, status, problem in (
        ("//...", 2, "names 2 models"),
        (":c", 1, "c"),
        ("net.onnx", 2, "buildtc init"),
        ("no/such", 1, "no artifact"),
    ):
        result = warm_project.run("inspect", word)
        assert (result.returncode, result.stdout) == (status, "") and problem in result.stderr


class Page(HTMLParser):
    """The document as Chromium holds it, once its script has run."""

    def __init__(self, chromium, path):
        super().__init__()
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
        flags += ["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"]
        flags += [f"--user-data-dir={path.parent / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        result = subprocess.run([chromium, *flags, "--dump-dom", path.as_uri()], capture_output=True, timeout=100)
        assert b":CONSOLE" not in result.stderr
        self.elements, self.text = [], ""
        self.feed(result.stdout.decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.text += data

    def all(self, tag, kind=""):
        return [each for each in self.elements if each["tag"] == tag and kind in each.get("class", "")]


def test_the_page(project, tool):
    project.add(
        small_mobilenet(),
        f'cpu_target(name = "host")\n{TEXTURES}model(name = "net", src = "net.onnx", targets = [":host", ":textures"])',
    )
    project.build()
    project.write("net.onnx", small_mobilenet(seed=1))
    built, before = project.build()["actions"], project.run("explain", ":net").stdout
    result = project.run("inspect", ":net", "--html", "page.html", "--json", "--runs", "2", env=NO_OPENCL)
    host, textures = json.loads(result.stdout)["targets"]
    assert project.run("explain", ":net").stdout == before
    page = Page(tool("chromium"), project.root / "page.html")
    assert ["hidden" in view for view in page.all("main")] == [False, True]
    assert not any("src" in each or "href" in each for each in page.elements)
    assert all(name in page.text for kernel in host["kernels"] for name in (kernel["name"], *kernel["onnx_nodes"]))
    assert (
        len({node["class"] for node in page.all("div", "node")})
        == len({node["title"] for node in page.all("div", "node")})
        > 1
    )
    assert len(page.all("rect", "measured")) == len(host["kernels"]) and "Not timed: target 'textures'" in page.text
    assert re.search(r"measured peak is [\d.]+ GFLOP/s", page.text)
    assert f"0 ran, {built['kernel']['cached']} cached" in page.text
    assert len(page.all("rect", "stage")) == 2 * sum(count["run"] for count in built.values())
    inner = [tensor for target in (host, textures) for tensor in target["tensors"] if tensor["place"] == "workspace"]
    boxes = [[float(box[key]) for key in ("x", "y", "width", "height")] for box in page.all("rect", "colour")]
    assert len(boxes) == len(inner)
    boxes = [box for box in boxes[: len(host["kernels"]) - 1] if box[3] > 1]
    for number, (x, y, width, height) in enumerate(boxes):
        for left, top, across, down in boxes[:number]:
            assert min(x + width - left, left + across - x, y + height - top, top + down - y) < 0.1


def test_names_stay_text(warm_project, tool):
    build_in_process(warm_project, hostile())
    shown = HOSTILE.replace("\x1b", "\\x1b")
    for words in (["inspect"], ["bench", "--profile", "--runs", "1", "--seconds", "0"]):
        assert shown in (text := call(*words, ":net")) and "\x1b" not in text
    call("inspect", ":net", "--html", "--seconds", "0.01")
    page = Page(tool("chromium"), warm_project.root / "net.html")
    assert page.text.count(shown) > 3 and not page.all("img") and len(page.all("script")) == 1
