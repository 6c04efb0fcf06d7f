"""Only what changed is redone, and the result is what a clean build gives."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from support.nets import Net, small_mobilenet, tiny
from support.projects import ONE_MODEL, REPOSITORY, Project
from support.reference import assert_right

from buildtc.runtime import load
from buildtc.stages import STAGES

HEAVY = {"numpy", "onnx", "pydantic", "llvmlite", "rich"}


def clean_build(project, tmp_path, *args, **options):
    other = Project(tmp_path / "elsewhere", tmp_path / "other cache")
    for name in ("BUILD", "net.onnx"):
        other.write(name, (project.root / name).read_bytes())
    other.build("//...", *args, **options)
    return other.contents("net")


def test_cold_builds_give_the_same_bytes(project, tmp_path):
    project.add(small_mobilenet())
    project.build("//...", "-j", "1", env={"PYTHONHASHSEED": "1"})
    assert project.contents("net") == clean_build(project, tmp_path, "-j", "4", env={"PYTHONHASHSEED": "2"})
    assert len(project.contents("net")) == 7


def test_nothing_changed_runs_nothing_and_imports_no_tool(project):
    project.add(tiny())
    first = project.build()
    os.utime(project.root / "net.onnx")
    project.write("BUILD", "# A comment.\n" + ONE_MODEL)
    assert not project.build().ran and project.build().digest() == first.digest()
    imports = project.run("build", "//...", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "buildtc.engine" in imports
    assert not HEAVY & {line.rpartition("|")[2].strip() for line in imports.splitlines()}


def test_new_weights_are_only_packed(project, tmp_path):
    project.add(small_mobilenet(seed=0))
    project.build()
    project.add(small_mobilenet(seed=1))
    assert project.build().ran == {"import": 1, "pack": 1, "bundle": 1}
    assert project.contents("net") == clean_build(project, tmp_path)


def test_new_weights_of_one_element_compile_no_kernel(project):
    for seed in (0, 1):
        net = Net(seed)
        model = net.model(net.PRelu(net.norm(net.conv(net.input(1, 4, 5, 5), 4, 1), 1), net.weight(1)))
        project.add(model)
        assert ("kernel" in project.build().ran) == (seed == 0)
        assert_right("//:net", model)


def test_one_changed_layer_compiles_at_most_three_kernels(project, tmp_path):
    project.add(small_mobilenet(width=24))
    project.build()
    project.add(small_mobilenet(width=36))
    assert 1 <= project.build().ran["kernel"] <= 3
    assert project.contents("net") == clean_build(project, tmp_path)


def test_an_unchanged_output_stops_the_rebuild(project):
    model = tiny()
    project.add(model)
    project.build()
    model.doc_string = "Now documented."
    project.add(model)
    assert project.build().ran == {"import": 1}


def test_a_moved_workspace_and_a_renamed_model_compile_nothing(project, tmp_path):
    project.add(small_mobilenet())
    project.build()
    project.root = project.root.rename(tmp_path / "moved")
    assert_right(project.out("net"), small_mobilenet())
    assert not project.build().ran
    project.write("BUILD", 'model(name = "other", src = "net.onnx")')
    assert project.build().ran == {"check": 1, "link": 1, "bundle": 1}


@pytest.mark.parametrize("settle", [0, 2.1])
def test_an_edit_that_keeps_size_and_mtime(warm_project, settle):
    warm_project.add(tiny(seed=0))
    time.sleep(settle)
    warm_project.build()
    before = (warm_project.root / "net.onnx").stat()
    os.utime(warm_project.write("net.onnx", tiny(seed=1)), ns=(before.st_atime_ns, before.st_mtime_ns))
    warm_project.build()
    assert_right("//:net", tiny(seed=1))


def test_a_changed_compiler_changes_its_stages_keys(project, tmp_path):
    shutil.copytree(REPOSITORY / "buildtc", tmp_path / "site/buildtc")
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    project.add(tiny())
    project.build()
    assert not project.build(env=environment).ran
    with (tmp_path / "site/buildtc/toolchains/llvm_printer.py").open("a") as source:
        source.write("# Changed.\n")
    assert set(project.build(env=environment).ran) == {"kernel", "runtime", "link"}
    (tmp_path / "site/ziglang-99.0.dist-info").mkdir()
    assert project.build(env=environment).ran == {"runtime": 1, "link": 1}


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.name)
def test_a_stage_is_keyed_by_every_module_that_it_imports(stage):
    script = (
        f"import sys, buildtc.stages; known = set(sys.modules); import {stage.module}; print(*set(sys.modules) - known)"
    )
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    covered = [stage.module, *stage.sources]
    for module in (name for name in imported if name.startswith("buildtc.")):
        assert any(f"{module}.".startswith(f"{name}.") or name.startswith(f"{module}.") for name in covered), module
    assert HEAVY & set(imported) <= set(stage.tools)


@pytest.mark.parametrize("where", ["cas", "ac", "files", "out"])
def test_damage_is_healed_by_the_next_build(project, where):
    project.add(tiny())
    digest, good = project.build().digest(), project.contents("net")
    for file in (project.out("net").resolve() if where == "out" else project.cache / where).rglob("*"):
        if file.is_file() and (content := file.read_bytes()):
            file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert project.build().digest() == digest and project.contents("net") == good
    assert_right(digest, tiny())


def test_builds_at_once_while_a_loader_keeps_loading(warm_project):
    warm_project.add(tiny(seed=0))
    warm_project.build()
    warm_project.add(tiny(seed=77))
    builds = [warm_project.start("build", "//...") for _ in range(4)]
    while any(build.poll() is None for build in builds):
        load("//:net").close()
    assert [(build.communicate(), build.returncode)[1] for build in builds] == [0] * 4
    assert_right("//:net", tiny(seed=77))


def test_an_output_can_change_its_kind(warm_project):
    warm_project.add(tiny())
    for outs in (None, ["net/inside"], ["net"], None):
        warm_project.write("BUILD", f'genrule(name = "g", outs = {outs}, cmd = "echo > $@")' if outs else ONE_MODEL)
        warm_project.build()
        assert warm_project.out(outs[0] if outs else "net/manifest.msgpack").is_file()
