"""The cache keeps itself small and private, and touches nothing that it did not write."""

import hashlib
import json

import pytest
from support.nets import tiny
from support.processes import wait_until
from support.reference import assert_right

from buildtc.cache.store import Store

MEGABYTES = """[
    genrule(name = name, outs = [name + ".bin"], cmd = "{ echo %s; head -c 1000000 /dev/zero; } > $@" % name)
    for name in ["r%d" % number for number in range(COUNT)]
]"""


def cache(project, *args, status=0):
    result = project.run("cache", *args, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("rules", [4, 40], ids=["by results", "by receipts"])
def test_the_least_recently_used_goes_first(project, rules):
    project.write("BUILD", MEGABYTES.replace("COUNT", str(rules)))
    project.write("buildtc.toml", '[cache]\nmax_size = "3.7 MB"')
    for name in ("r0", "r0", "r0", "r1", "r2", "r0", "r3"):
        project.build(name)
    assert sum(file.stat().st_size for file in project.files(project.cache)) <= 3_700_000
    assert [project.build(name).ran for name in ("r0", "r2", "r3", "r1")] == [{}, {}, {}, {"genrule": 1}]


def test_a_model_larger_than_the_cap(project, monkeypatch):
    monkeypatch.setenv("BUILDTC_CACHE_MAX_SIZE", "1")
    project.add(tiny())
    digest = project.build().digest()
    assert not project.build().ran
    assert_right(digest, tiny())
    assert cache(project, "gc")["bytes"] == cache(project, "stats")["bytes"] < 100_000
    assert_right("//:net", tiny())
    assert project.build().digest() == digest


def test_gc_spares_what_a_running_build_uses(project, tmp_path):
    wait = f"touch {tmp_path}/started; until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    project.write(
        "BUILD",
        f'genrule(name = "a", outs = ["x"], cmd = "echo run >> {tmp_path}/runs; echo 1 > $@")\n'
        f'genrule(name = "b", srcs = ["x"], outs = ["y"], cmd = "{wait}; cp $< $@")',
    )
    project.build(":a")
    build = project.start("build", ":b")
    wait_until((tmp_path / "started").exists)
    cache(project, "gc", "--max-size", "0")
    (tmp_path / "go").touch()
    assert build.communicate() and build.returncode == 0
    assert (tmp_path / "runs").read_text() == "run\n"


def test_only_its_own_files_are_removed(project, tmp_path):
    digest = hashlib.sha256(b"mine").hexdigest()
    names = ["notes.txt", ".tmp-1", f"cas/{digest[:2]}/{digest}", f"ac/ab/{'ab' * 32}", "models/ab/BUILD.buildtc"]
    theirs = sorted(project.write(project.cache / name, "mine") for name in names)
    outside = project.write(tmp_path / f"outside/ab/{'ab' * 32}.buildtc", "mine")
    (project.cache / "link").symlink_to(outside.parents[1])
    project.write("BUILD", MEGABYTES.replace("COUNT", "1"))
    project.build()
    Store(str(project.cache)).remember("opencl", "0" * 64, b"binary")
    assert cache(project, "stats")["kinds"]["opencl"]["files"] == 1 and not cache(project, "verify")["damaged"]
    assert cache(project, "gc", "--max-size", "0")["bytes"] == 0
    assert [file for file in project.files(project.cache) if not file.name.startswith("le")] == theirs
    assert outside.exists()


def test_verify_finds_and_removes_damage(project):
    project.write("BUILD", MEGABYTES.replace("COUNT", "1"))
    project.build()
    victims = sorted(str(project.files(project.cache / kind)[0]) for kind in ("cas", "ac", "history"))
    for victim in victims:
        with open(victim, "r+b") as file:
            file.write(b"!")
    assert sorted(cache(project, "verify", status=1)["damaged"]) == victims
    assert not cache(project, "verify")["damaged"]


@pytest.mark.parametrize(("folder_mode", "allowed"), [(None, 0), (0o755, 0), (0o2770, 0o070)])
def test_it_is_private_unless_its_folder_is_shared(project, folder_mode, allowed):
    if folder_mode:
        project.cache.mkdir()
        project.cache.chmod(folder_mode)
    project.write("BUILD", MEGABYTES.replace("COUNT", "1"))
    project.build(umask=0)
    paths = [*project.cache.rglob("*"), *([] if folder_mode else [project.cache])]
    assert max(path.stat().st_mode & 0o077 for path in paths) == allowed


def test_a_bad_size_is_refused(project):
    project.write("buildtc.toml", '[cache]\nmax_size = "lots"')
    assert "buildtc.toml: cache.max_size is 'lots'" in project.error(status=2)


def test_a_receipt_holds_only_while_nothing_has_changed(project):
    project.write("defs.bzl", 'TEXT = "a"')
    project.write(
        "p/BUILD",
        'load("//:defs.bzl", "TEXT")\n[cpu_target(name = "t%d" % n) for n in range(40)]\n'
        'genrule(name = "g", srcs = glob(["**/*.in"]), outs = ["o"], env = ["V"],'
        ' cmd = "{ echo -n %s$${V-}; cat $(SRCS); } > $@" % TEXT)',
    )
    project.write("p/d/1.in", "1")
    profiled = {"PYTHONPROFILEIMPORTTIME": "1"}

    def redeemed():
        return "buildtc.rules.build" not in project.run("build", "//...", env=profiled).stderr

    for change, expected in [
        (lambda: None, "a1"),
        (lambda: project.out("p/o").write_text("xx"), "a1"),
        (lambda: (project.root / "p/d/e").mkdir(), "a1"),
        (lambda: project.write("p/d/1.in", "2"), "a2"),
        (lambda: project.write("defs.bzl", 'TEXT = "b"'), "b2"),
    ]:
        change()
        project.build()
        assert project.out("p/o").read_text() == expected
        wait_until(redeemed)
    assert project.build(env={"V": "v"}).ran == {"genrule": 1}
    wait_until(redeemed)
    project.write("p/d/e/2.in", "3")
    project.build()
    assert project.out("p/o").read_text() == "b23"
