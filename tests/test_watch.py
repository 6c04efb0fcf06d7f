"""Watch mode follows all that a build saw, however it is saved, and nothing else."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from support.nets import small_mobilenet, tiny
from support.processes import Watch, children, descendants, is_alive, resident_bytes, wait_until
from support.projects import ONE_MODEL, REPOSITORY, split
from support.reference import assert_close, assert_right, onnxruntime_outputs, random_feeds

from buildtc.runtime import load

CAT = 'genrule(name = "g", srcs = {}, outs = ["o"], cmd = "{}cat /dev/null $(SRCS) > $@")'


@pytest.fixture
def watch(warm_project):
    started = []

    def start(*args, **options):
        started.append(Watch(warm_project, *args, **options))
        return started[-1]

    yield start
    for watcher in started:
        if watcher.process.poll() is None:
            watcher.stop()


@pytest.mark.parametrize("mode", [[], ["--poll"]], ids=["events", "poll"])
def test_every_way_of_saving_a_model(warm_project, watch, mode):
    project, path = warm_project, warm_project.root / "m/net.onnx"
    project.write("BUILD", 'model(name = "net", src = "m/net.onnx")')
    watcher = watch("//:net", *mode)
    assert "m/net.onnx" in watcher.next()["error"]

    def slowly(model):
        with path.open("wb", buffering=0) as file:
            for start in range(0, len(content := model.SerializeToString()), 60):
                file.write(content[start : start + 60])
                time.sleep(0.15)

    def by_rename(model):
        project.write("m/.swap", model).rename(path)

    def in_a_new_folder(model):
        shutil.rmtree(path.parent)
        project.write(path, model)

    def through_a_link(model):
        path.with_name("link").symlink_to(project.write("../outside/net.onnx", model))
        path.with_name("link").rename(path)

    def in_place(model):
        project.write(path, model)

    for seed, save in enumerate([in_place, by_rename, slowly, in_a_new_folder, in_place, through_a_link, in_place]):
        save(tiny(seed))
        assert watcher.next()["ok"], save
        assert_right("//:net", tiny(seed))
    os.utime(path)
    assert not watcher.next().ran
    project.write("m/unrelated", "")
    assert watcher.is_silent()


def test_build_files_settings_and_globs(warm_project, watch):
    project = warm_project
    project.write("BUILD", 'load(":defs.bzl", "KIND")\n' + CAT.format('glob(["**/*." + KIND])', ""))
    project.write("defs.bzl", 'KIND = "a"')
    project.write("x.b", "b")
    watcher = watch()
    assert watcher.next()["ok"]
    steps = [
        ("new/deep/x.a", "a", "a"),
        ("defs.bzl", "KIND = ", "defs.bzl:1"),
        ("defs.bzl", 'KIND = "b" * 2000000000', "BUILD: evaluation"),
        ("defs.bzl", 'KIND = "b"', "b"),
        ("buildtc.toml", "[cache", "not valid TOML"),
        ("buildtc.toml", "", "b"),
        ("BUILD.buildtc", CAT.format('["later"]', ""), "no rule or file //:later"),
        ("later", "c", "c"),
    ]
    for path, content, expected in steps:
        project.write(path, content)
        report = watcher.next()
        assert project.out("o").read_text() == expected if len(expected) == 1 else expected in report["error"]
    project.write("p/BUILD", CAT.format("[]", ""))
    assert "//p:g" in watcher.next()["outputs"]


def test_external_data_with_a_model_loaded_all_along(warm_project, watch):
    model, data = split(tiny(0))
    warm_project.add(model)
    warm_project.write("data", data)
    watcher = watch()
    watcher.next()
    with load("//:net") as old:
        warm_project.write("data", split(tiny(1))[1])
        assert "kernel" not in watcher.next().ran
        assert_right("//:net", tiny(1))
        warm_project.write("net.onnx", small_mobilenet())
        watcher.next()
        assert_right("//:net", small_mobilenet())
        assert_close(old.run(feeds := random_feeds(old)), onnxruntime_outputs(tiny(0), feeds))


def test_a_burst_is_one_build_and_a_save_during_a_build_is_kept(warm_project, watch, tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"
    warm_project.write("BUILD", CAT.format('["in"]', f"touch {started}; until [ -e {gate} ]; do sleep 0.01; done; "))
    warm_project.write("in", "first")
    watcher = watch()
    wait_until(started.exists)
    warm_project.write("in", "during")
    gate.touch()
    watcher.until(lambda _: warm_project.out("o").read_text() == "during")
    while not watcher.is_silent(0.3):
        watcher.next()
    for number in range(30):
        warm_project.write("in", str(number))
        time.sleep(0.005)
    assert watcher.next()["ok"] and warm_project.out("o").read_text() == "29"
    assert watcher.is_silent()


def test_git_checkout(warm_project, watch, tool):
    def git(*args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run([tool("git"), *identity, *args], check=True, capture_output=True)

    git("init")
    for branch in "ab":
        git("checkout", "-b", branch)
        shutil.rmtree(warm_project.root / "a", ignore_errors=True)
        warm_project.write(f"{branch}/in", branch)
        warm_project.write("BUILD", CAT.format([f"{branch}/in"], ""))
        git("add", "-A")
        git("commit", "-m", branch)
    watcher = watch()
    watcher.next()
    for branch in "aba":
        git("checkout", branch)
        assert watcher.next()["ok"] and warm_project.out("o").read_text() == branch


def test_tests_and_the_command_follow_each_good_build(warm_project, watch):
    warm_project.add(tiny(), ONE_MODEL + 'model_test(name = "t", model = ":net")')
    watcher = watch("//...", "--test", then=["sh", "-c", "sleep 100 & echo $! >> runs; echo noise; wait"])
    runs = warm_project.root / "runs"
    assert watcher.next()["tests"][0]["status"] == "passed"
    wait_until(lambda: runs.exists() and runs.read_text())
    warm_project.write("net.onnx", "not a model")
    assert not watcher.next()["ok"]
    for worker in children(watcher.process.pid)[:1]:  # An idle worker that dies is replaced.
        os.kill(worker, signal.SIGKILL)
    warm_project.write("net.onnx", tiny(5))
    assert watcher.next()["ok"]
    first, second = wait_until(lambda: len(found := runs.read_text().split()) == 2 and found)
    assert not is_alive(first) and is_alive(second) and watcher.is_silent(0.3)


def test_ctrl_c_during_a_build_leaves_no_process(warm_project, watch, tmp_path):
    warm_project.write("BUILD", CAT.format("[]", f"touch {tmp_path}/started; sleep 100; "))
    watcher = watch()
    wait_until((tmp_path / "started").exists)
    assert len(descendants(watcher.process.pid)) >= 2
    watcher.stop()


def test_a_changed_compiler_is_never_run_under_the_old_key(warm_project, watch, tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "buildtc", tmp_path / "site/buildtc")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    warm_project.add(tiny())
    watcher = watch()
    watcher.next()
    with (tmp_path / "site/buildtc/stages/pack.py").open("a") as source:
        source.write(f"# Changed in {tmp_path}.\n")
    os.utime(warm_project.root / "net.onnx")
    assert watcher.next().ran == {"pack": 1}


@pytest.mark.parametrize("rebuilds", [20, pytest.param(500, marks=pytest.mark.long)])
def test_memory_stays_flat(warm_project, watch, rebuilds):
    warm_project.add(small_mobilenet())
    watcher, used = watch(), []
    for seed in range(1000, 1005 + rebuilds):
        assert watcher.next()["ok"]
        processes = [watcher.process.pid, *children(watcher.process.pid)]
        used.append((sum(map(resident_bytes, processes)), len(os.listdir(f"/proc/{processes[0]}/fd"))))
        warm_project.write("net.onnx", small_mobilenet(seed))
    early, late = ([min(column) for column in zip(*part, strict=True)] for part in (used[5:10], used[-5:]))
    assert late[0] - early[0] < 8 << 20
    assert late[1] - early[1] <= 3  # The observer opens its descriptors when the watch is first idle.


def test_a_save_ends_a_hung_action_and_nothing_outdated_is_published(warm_project, watch, tmp_path):
    wait = f"touch {tmp_path}/$$(cat in); until [ -e {tmp_path}/$$(cat in).go ]; do sleep 0.01; done; "
    warm_project.write("BUILD", CAT.format('["in"]', wait))
    warm_project.write("in", "hung")
    watcher = watch()
    wait_until((tmp_path / "hung").exists)
    warm_project.write("in", "old")
    wait_until((tmp_path / "old").exists)
    warm_project.write("in", "new")
    (tmp_path / "old.go").touch()
    wait_until((tmp_path / "new").exists)
    assert not warm_project.out("o").exists()
    (tmp_path / "new.go").touch()
    assert watcher.next()["ok"] and warm_project.out("o").read_text() == "new"


def test_an_unchanged_save_retries_and_lost_outputs_return_and_quit_ends_all(warm_project, watch, tmp_path):
    warm_project.write("BUILD", text := CAT.format("[]", f"test -e {tmp_path}/ready; "))
    watcher = watch(then=["sh", "-c", "echo $$ > pid; exec sleep 100"])
    assert not watcher.next()["ok"]
    (tmp_path / "ready").touch()
    warm_project.write("BUILD", text)
    assert watcher.next()["ok"]
    warm_project.out("").rename(tmp_path / "moved")
    assert watcher.next()["ok"] and warm_project.out("o").exists()
    command = wait_until(lambda: os.path.exists("pid") and (warm_project.root / "pid").read_text().strip())
    watcher.process.send_signal(signal.SIGQUIT)
    assert watcher.process.wait(20) == 130 and not is_alive(command)


def test_its_own_reports_start_nothing(warm_project, watch):
    warm_project.write("BUILD", CAT.format('glob(["*.json", "*.xml"])', ""))
    watcher = watch("//...", "--poll", "--trace", "trace.json", "--junit", "report.xml")
    assert watcher.next()["ok"] and watcher.is_silent() and os.path.exists("trace.json")
