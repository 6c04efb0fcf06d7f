"""What a genrule's command sees, and when it runs again."""

import os
import signal
import time
import venv

import pytest
from support.nets import small_mobilenet
from support.reference import assert_right


def genrule(project, cmd, **attributes):
    extra = "".join(f", {key} = {value!r}" for key, value in {"outs": ["out"], **attributes}.items())
    project.write("BUILD", f'genrule(name = "g", cmd = {cmd!r}{extra})\n')


def test_it_sees_only_declared_files_and_variables(project):
    project.write("declared", "1")
    project.write("undeclared", "2")
    genrule(
        project,
        "echo $$(ls) $${SHOWN-no} $${SECRET-no} > $@; echo changed > declared",
        srcs=["declared"],
        env=["SHOWN"],
    )
    project.build(env={"SHOWN": "yes", "SECRET": "leak"})
    assert project.out("out").read_text() == "declared yes no\n"
    assert (project.root / "declared").read_text() == "1"
    assert not project.build(env={"SHOWN": "yes", "SECRET": "other"}).ran
    assert project.build(env={"SHOWN": "other"}).ran == {"genrule": 1}


def test_names_reach_the_shell_as_text(warm_project):
    names = ["a b;touch x", "$(id)'`id`", "-n", "copy (1)"]
    for name in names:
        warm_project.write(name, "1")
    genrule(warm_project, "cat $(SRCS) $(location copy (1)) > $@", srcs=names, outs=["my out"])
    warm_project.build()
    assert warm_project.out("my out").read_text() == "11111"


def test_scripts_stay_executable(warm_project):
    warm_project.write("tool", '#!/bin/sh\ncp "$0" "$1"\n').chmod(0o755)
    genrule(warm_project, "./$< $@", srcs=["tool"])
    warm_project.build()
    assert os.access(warm_project.out("out"), os.X_OK)


def test_the_interpreters_packages_are_in_the_key(project):
    venv.create(project.root / "env", symlinks=True)
    (site,) = project.root.glob("env/lib/*/site-packages")
    project.write("buildtc.toml", '[genrule]\npython = "env/bin/python"')
    genrule(project, "$(PYTHON) -c 'import sys; print(sys.prefix)' > $@")
    project.build()
    assert project.out("out").read_text() == f"{project.root}/env\n"
    assert not project.build().ran
    (site / "exporter-2.0.dist-info").mkdir()
    assert project.build().ran == {"genrule": 1}


def test_a_model_with_external_data_from_a_genrule(warm_project):
    warm_project.write("whole.onnx", small_mobilenet())
    save = "import onnx; onnx.save(onnx.load('whole.onnx'), 'split.onnx', save_as_external_data=True, location='data')"
    genrule(warm_project, f'$(PYTHON) -c "{save}"', srcs=["whole.onnx"], outs=["split.onnx", "data"])
    warm_project.write("p/BUILD", 'model(name = "net", src = "//:g")')
    warm_project.build()
    assert_right("//p:net", small_mobilenet())


@pytest.mark.parametrize(
    ("cmd", "message"),
    [
        ("echo oops >&2; false | cat > $@", "failed with status 1. It sees only the files in srcs"),
        ("echo oops; true", "did not write out"),
        ("cat $(location other) > $@", "//:other is not in srcs"),
        ("echo $HOME > $@", "Write $$ for the shell's $"),
    ],
)
def test_a_failure_is_explained_and_keeps_the_last_output(warm_project, cmd, message):
    genrule(warm_project, "echo good > $@")
    warm_project.build()
    genrule(warm_project, cmd)
    error = warm_project.error()
    assert "BUILD:1: //:g: " in error and message in error and ("oops" in error) == ("oops" in cmd)
    assert warm_project.out("out").read_text() == "good\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_no_process_or_scratch_folder(project, tmp_path, number):
    note = tmp_path / "note"
    genrule(project, f"echo $$$$ $$PWD > {note}.tmp; mv {note}.tmp {note}; exec sleep 100")
    build = project.start("build", ":g")
    while not note.exists():
        assert build.poll() is None
        time.sleep(0.01)
    build.send_signal(number)
    assert build.communicate()[1] == "interrupted\n"
    process, folder = note.read_text().split()
    assert not os.path.exists(f"/proc/{process}") and not os.path.exists(folder)
