"""Starlark, labels, packages and patterns."""

import numpy as np
import pytest
from support.nets import tiny
from support.projects import ONE_MODEL, REPOSITORY

from buildtc.rules.evaluator import KINDS
from buildtc.runtime import load


def echo(name, text="hi", **attributes):
    extra = "".join(f", {key} = {value!r}" for key, value in {"outs": [f"{name}.txt"], **attributes}.items())
    return f'genrule(name = "{name}", cmd = "echo {text} > $@"{extra})\n'


def test_the_example_builds_and_shows_every_rule(warm_project):
    text = (REPOSITORY / "BUILD.example").read_text()
    assert all(f"{kind}(" in text for kind in KINDS)
    warm_project.write("BUILD", text)
    warm_project.build(":tiny", ":tiny_64", ":tiny_128", ":tiny_batches")
    falling = np.broadcast_to(-np.arange(32, dtype=np.float32), (1, 2, 32, 32))
    np.testing.assert_array_equal(load("//:tiny").run({"image": falling})["edges"], np.full((1, 1, 32, 31), 1.5))


@pytest.mark.parametrize(
    ("cwd", "pattern", "expected"),
    [
        ("", "//...", ["//:top", "//a:a", "//a:second", "//a/b:deep"]),
        ("", "//a/...", ["//a:a", "//a:second", "//a/b:deep"]),
        ("", "//a:all", ["//a:a", "//a:second"]),
        ("", "//a", ["//a:a"]),
        ("", "a/b:deep", ["//a/b:deep"]),
        ("", "//a:second.txt", ["//a:second"]),
        ("a", ":second", ["//a:second"]),
        ("a/b", "...", ["//a/b:deep"]),
    ],
)
def test_patterns(warm_project, cwd, pattern, expected):
    warm_project.write("BUILD", echo("top"))
    warm_project.write("a/BUILD", echo("a") + echo("second"))
    warm_project.write("a/b/BUILD.buildtc", echo("deep"))
    for ignored in ("a/b/BUILD", "buildtc-out/x/BUILD", "env/lib/BUILD", "env/pyvenv.cfg", ".git/BUILD"):
        warm_project.write(ignored, "not Starlark!")
    assert list(warm_project.build(pattern, cwd=cwd)["outputs"]) == expected


def test_macros_load_and_glob(warm_project):
    warm_project.write("tools/suffix.bzl", 'SUFFIX = ".list"')
    warm_project.write(
        "tools/defs.bzl",
        'load(":suffix.bzl", "SUFFIX")\n'
        "def listing(name, env = None):\n"
        '    found = native.glob(["**/*.txt"], exclude = ["skip*"])\n'
        '    native.genrule(name = name, srcs = found, outs = [name + SUFFIX], env = env, cmd = "ls $(SRCS) > $@")\n',
    )
    warm_project.write("p/BUILD", 'load("//tools:defs.bzl", "listing")\nlisting("files")')
    for name in ("é b.txt", "d/e/[1].txt", "skip.txt", "x.md", "sub/BUILD", "sub/no.txt", "v/pyvenv.cfg", "v/no.txt"):
        warm_project.write(f"p/{name}", "")
    warm_project.build("//p:files")
    assert warm_project.out("p/files.list").read_text().splitlines() == ["p/d/e/[1].txt", "p/é b.txt"]
    warm_project.write("p/new.txt", "")
    warm_project.build("//p:files")
    assert "p/new.txt" in warm_project.out("p/files.list").read_text()


def test_files_as_windows_saves_them(warm_project):
    warm_project.write("mes modèles/réseau 1.onnx", tiny())
    text = '# café\ngenrule(name = "g", outs = ["o"], cmd = """\necho a > $@\n""")\n'
    text += 'model(name = "1 réseau", src = "réseau 1.onnx")\n'
    warm_project.write("mes modèles/BUILD", text.replace("\n", "\r\n").encode("utf-8-sig"))
    warm_project.write("buildtc.toml", '[cache]\r\ndir = "càche"\r\n'.encode("utf-8-sig"))
    warm_project.build(env={"BUILDTC_CACHE": ""})
    assert warm_project.out("mes modèles/o").read_bytes() == b"a\n"
    assert load("//mes modèles:1 réseau").metadata.mod_name == "_1_r_seau"
    assert (warm_project.root / "càche/cas").is_dir()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('modle(name = "m")', "BUILD:2: Variable `modle` not found, did you mean `model`?"),
        ('model(name = "m" src = "x")', "BUILD:2: Parse error"),
        ('model(name = "m", scr = "x")', "BUILD:2: model: unknown attribute 'scr'. Did you mean 'src'?"),
        ('model(name = "m")', "BUILD:2: model: attribute 'src' is required"),
        ('model("m")', "BUILD:2: "),
        (
            'model(name = "m", src = "net.onnx", dims = {"n": "1"})',
            "dims['n'] is '1', but it should be a valid integer",
        ),
        ('model(name = "m", src = "net.onnx", dims = {1: 1 << 70})', "BUILD:2: attributes hold"),
        ('model(name = "m", src = "net.onnx", mod_name = "a b")', "C identifier"),
        ('model(name = "../m", src = "net.onnx")', "name is '../m'"),
        ('model(name = "m", src = "../net.onnx")', "BUILD:2: //:m: '../net.onnx' is not a label"),
        ('model(name = "m", src = "nett.onnx")', "BUILD:2: //:m: there is no rule or file //:nett.onnx. Did you mean"),
        ('model(name = "m", src = "//no:x")', "//no has no BUILD file"),
        ('model(name = "m", src = ":net")', "//:net is not a file"),
        ('model(name = "m", src = "net.onnx", targets = [":net"])', "//:net is not a target"),
        ('cpu_target(name = "t", cpu = "x86-64-v5")', "BUILD:2: //:t: unknown cpu 'x86-64-v5'. Did you mean"),
        ('cpu_target(name = "net")', "BUILD:2: //:net: the name 'net' is already used at BUILD:1"),
        (echo("g", outs=["net/x"]), "clashes with the output net of //:net"),
        (echo("g", outs=["net.onnx"]), "clashes with the source file"),
        (echo("g", outs=["pkg/x"]), "clashes with the package //pkg"),
        ('model(name = "pkg", src = "net.onnx")', "clashes with the package //pkg"),
        (echo("a", srcs=[":b"]) + echo("b", srcs=["a.txt"]), "cycle: //:a -> //:b -> //:a"),
        ('load(":no.bzl", "x")', "BUILD:2: cannot load ':no.bzl'"),
        ('load(":loop.bzl", "x")', "loop.bzl:1: these files load each other in a cycle"),
        ('load(":defs.bzl", "bad")\nbad()', "BUILD:3 (in defs.bzl:2): model: attribute 'src' is required"),
        ('glob("*.onnx")', "BUILD:2: glob() takes lists"),
        ('glob(["*.txt"], allow_empty = False)', "matches nothing"),
        ("def f(): f()\nf()", "overflow"),
    ],
)
def test_a_mistake_names_its_place(warm_project, text, message):
    warm_project.add(tiny(), ONE_MODEL + text + "\n")
    warm_project.write("pkg/BUILD", "")
    warm_project.write("loop.bzl", 'load(":loop.bzl", "y")')
    warm_project.write("defs.bzl", 'def bad():\n    model(name = "m")')
    assert message in warm_project.error()
    assert not warm_project.out("net").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[cache\n", "not valid TOML"),
        ('[cache]\ndirs = "x"', "Did you mean 'cache.dir'?"),
        ("[cache]\ndir = 1", "Give it a path"),
        ("# é".encode("latin-1"), "buildtc.toml:1: this is not UTF-8"),
    ],
)
def test_bad_settings(warm_project, content, message):
    warm_project.write("buildtc.toml", content)
    assert message in warm_project.error()
