"""`explain`, `query`, `--dry-run`, `--keep-going`, `--trace`, `--verify`, `clean` and completion."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
from support.nets import small_mobilenet, tiny
from support.projects import ONE_MODEL, REPOSITORY

GPU = """
ptx_target(name = "gpu", sm = "sm_80", ptx = "7.0")
scope_policy(name = "policy", weights = "global")
opencl_target(name = "phone", scopes = ":policy")
model(name = "net", src = "models/net.onnx", targets = [":gpu", ":phone"])
"""
CHAIN = """
genrule(name = "copy", srcs = ["net.onnx"], outs = ["copy.onnx"], cmd = "cp $< $@", env = ["TOKEN"])
cpu_target(name = "a")
cpu_target(name = "b", cpu = "x86-64-v2")
model(name = 'n"et', src = "copy.onnx", targets = [":a", ":b"])
"""


def output(project, *args, **options):
    result = project.run(*args, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_explain_speaks_of_what_the_user_changed(project):
    def after(path, content, *args):
        project.write(path, content)
        project.build()
        return output(project, "explain", ":net", *args)

    project.write("BUILD", GPU)
    project.write("models/net.onnx", "")
    assert "Run `buildtc build" in project.run("explain", ":net").stderr
    assert "import ran: first build" in after("models/net.onnx", tiny(0))
    assert "pack for gpu ran: models/net.onnx: weights changed" in after("models/net.onnx", tiny(1))
    assert "kernel for gpu ran: models/net.onnx: structure changed" in after("models/net.onnx", tiny(1, (3, 5)))
    text = GPU.replace('"7.0"', '"7.8"')
    explained = after("BUILD", text)
    assert "kernel for gpu ran: //:gpu: ptx: 7.0 -> 7.8\n" in explained and "for phone" not in explained
    assert "gpu ran" not in output(project, "explain", ":net", "--target", "phone")
    assert "//:policy: weights: global -> texture" in after("BUILD", text.replace('"global"', '"texture"'))
    assert "//:net: nothing ran" in after("BUILD", text)
    shutil.rmtree(project.cache / "ac")
    assert "no longer in the cache" in after("BUILD", text)


def test_explain_names_a_tool_and_keeps_secrets(project, tmp_path):
    (site := tmp_path / "site").mkdir()
    project.add(tiny(), CHAIN)
    project.build(env={"TOKEN": "first-secret"})
    (site / "llvmlite-99.0.dist-info").mkdir()
    project.build(env={"TOKEN": "other-secret", "PYTHONPATH": str(site)})
    explained = json.loads(output(project, "explain", ':n"et', "--json"))
    assert explained["//:copy"][0]["reasons"] == ["env.TOKEN changed"]
    assert all(e["reasons"][0].startswith("llvmlite upgraded") for e in explained['//:n"et'] if e["stage"] == "kernel")
    assert not any(b"-secret" in file.read_bytes() for file in project.files(project.cache))


def test_query(warm_project, tool):
    project = warm_project
    project.add("never read", CHAIN)
    project.write("p/BUILD", """model_test(name = "t", model = '//:n"et')""")
    for args, expected in {
        (): ["//:a", "//:b", "//:copy", '//:n"et', "//p:t"],
        ('deps(:n"et)',): ["//:a", "//:b", "//:copy", '//:n"et', "//:net.onnx"],
        (':n"et', "--deps", "--target", "b"): ["//:b", "//:copy", '//:n"et', "//:net.onnx"],
        ("net.onnx", "--rdeps"): ["//:copy", '//:n"et', "//:net.onnx", "//p:t"],
        ("rdeps(//:all, //:a)",): ["//:a", '//:n"et'],
    }.items():
        assert output(project, "query", *args).splitlines() == expected
    (record,) = json.loads(output(project, "query", "//p:t", "--json"))
    assert (record["kind"], record["deps"], record["place"]) == ("model_test", ['//:n"et'], "p/BUILD:1")
    assert project.run("query", "allpaths(//:a)").returncode == 2 and not project.out("").exists()
    dot = output(project, "query", "deps(//p:t)", "--output", "dot")
    drawn = json.loads(subprocess.run([tool("dot"), "-Tjson"], input=dot, text=True, capture_output=True).stdout)
    assert '//:n"et' in [node["name"] for node in drawn["objects"]] and len(drawn["edges"]) == 5


def test_a_dry_run_foresees_the_build_and_changes_nothing(project):
    project.add(small_mobilenet(width=24))
    project.build()
    project.add(small_mobilenet(width=36))
    before = project.files(project.cache), project.contents("net")
    foreseen = project.build("//...", "--dry-run")
    assert "net.onnx: structure changed" in project.run("build", "//...", "-n").stderr
    assert (project.files(project.cache), project.contents("net")) == before
    assert foreseen.ran == project.build().ran


def test_a_dry_run_runs_no_command(warm_project, tmp_path):
    warm_project.add(tiny(), CHAIN.replace("cp $<", f"touch {tmp_path}/ran; cp $<"))
    assert warm_project.build("//...", "--dry-run").ran["genrule"] == 1 and not (tmp_path / "ran").exists()


def test_keep_going_builds_all_that_can_be_built(warm_project):
    warm_project.add(
        tiny(),
        ONE_MODEL
        + 'genrule(name = "bad", outs = ["b"], cmd = "false")\n'
        + 'model(name = "after", src = ":bad")\nmodel(name = "lost", src = "no.onnx")\n'
        + 'genrule(name = "loop", srcs = [":loop"], outs = ["l"], cmd = "")',
    )
    warm_project.write("broken/BUILD", "(")
    assert warm_project.error().startswith("error: broken/BUILD:1") and not warm_project.out("net").exists()
    result = warm_project.run("build", "//...", "--keep-going", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], list(report["outputs"])) == (1, False, ["//:net"])
    assert [result.stderr.count(place) for place in ("//:bad:", "//:lost:", "//:loop:", "error: broken/")] == [1] * 4


def test_a_trace_has_a_span_for_each_action_that_ran(project):
    project.add(tiny())
    ran = project.build("//...", "--trace", "logs/trace.json").ran
    events = json.loads((project.root / "logs/trace.json").read_text())["traceEvents"]
    spans = sorted((e["tid"], e["ts"], e["ts"] + e["dur"], e["cat"]) for e in events if e["ph"] == "X" and e["tid"])
    assert sorted(span[3] for span in spans) == sorted(stage for stage, count in ran.items() for _ in range(count))
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(spans))


def test_verify_redoes_everything_and_finds_a_difference(project, tmp_path):
    project.add(tiny())
    first = project.build()
    assert project.build("//...", "--verify").ran == first.ran
    project.write("BUILD", f'genrule(name = "g", outs = ["o"], cmd = "cp {tmp_path}/undeclared $@")')
    (tmp_path / "undeclared").write_text("old")
    project.build()
    (tmp_path / "undeclared").write_text("new")
    assert "//:g: --verify: running //:g gave a different o" in project.error("//...", "--verify")
    assert project.out("o").read_text() == "old"
    project.write("BUILD", 'genrule(name = "g", outs = ["o"], cmd = "date +%N > $@")')
    assert "gave a different o" in project.error("//...", "--verify")


def test_clean_removes_the_outputs_and_keeps_the_cache(warm_project, tmp_path):
    warm_project.add(tiny())
    warm_project.build()
    output(warm_project, "clean")
    assert not warm_project.out("").exists() and not warm_project.build().ran
    warm_project.out("").rename(tmp_path / "elsewhere")
    warm_project.out("").symlink_to(tmp_path / "elsewhere")
    output(warm_project, "clean")
    assert (tmp_path / "elsewhere/net/manifest.msgpack").exists()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("buildtc expl", ["explain "]),
        ("buildtc build //mo", ["//models:"]),
        ("buildtc test //models:n", ["net", r"n\$\(id\)"]),
        ("buildtc watch :t", ["top "]),
    ],
)
def test_completion_in_bash(warm_project, typed, expected):
    warm_project.write("BUILD", 'cpu_target(name = "top")')
    warm_project.write("models/BUILD", 'cpu_target(name = "net")\ncpu_target(name = "n$(id)")')
    script = f"""
        PATH={sys.executable.rpartition("/")[0]}:$PATH; export PYTHONPATH={REPOSITORY}
        eval "$(buildtc completion bash)"
        COMP_LINE='{typed}' COMP_POINT={len(typed)} COMP_TYPE=9 COMP_WORDBREAKS=' :'
        $(complete -p buildtc | sed 's/.*-F \\([^ ]*\\).*/\\1/') buildtc; printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.splitlines() == expected
