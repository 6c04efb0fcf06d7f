"""Odd states of the workspace, the cache and the machine give no stale result, lose no file and leave no litter."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support.nets import tiny
from support.processes import wait_until

from buildtc.artifacts.blobs import checksum
from buildtc.cache import leases
from buildtc.cache.scratch import Scratch
from buildtc.cache.store import Store
from buildtc.workspace.seen import signature_of

COPY = 'genrule(name = "g", srcs = ["in"], outs = ["net"], cmd = "cp $< $@")\n'
MANY = '[cpu_target(name = "t%d" % n) for n in range(40)]\n'  # Enough rules for a receipt.


@pytest.fixture
def copier(project):
    project.write("BUILD", COPY)
    project.write("in", "text")
    return project


def test_writes_through_a_mapping_are_seen(copier):
    copier.write("BUILD", COPY + MANY)
    mapped = np.memmap(copier.root / "in", "u1", "r+")
    mapped[:] = ord("a")
    time.sleep(2.1)
    for _ in range(4):
        copier.build()
    mapped[:] = ord("b")
    del mapped
    copier.build()
    assert copier.out("net").read_text() == "bbbb"


def test_a_linked_output_folder_must_be_empty_or_buildtcs(copier, tmp_path):
    theirs = [copier.write(tmp_path / "disk" / name, "*\n") for name in ("net/ckpt", ".gitignore")]
    copier.out("").symlink_to(tmp_path / "disk")
    assert "Link it to an empty folder" in copier.error()
    assert copier.files(tmp_path / "disk") == sorted(theirs)
    shutil.rmtree(tmp_path / "disk")
    (tmp_path / "disk").mkdir()
    for text in ("one", "two"):
        copier.write("in", text)
        copier.build()
        assert (tmp_path / "disk/net").read_text() == text


@pytest.mark.parametrize("label", ["buildtc-out/net", "//buildtc-out:net", "link"])
def test_an_output_is_no_source(copier, label):
    copier.write("BUILD", COPY + f'genrule(name = "h", srcs = ["{label}"], outs = ["o"], cmd = "cp $< $@")')
    (copier.root / "link").symlink_to("buildtc-out/net")
    clean = copier.error(":h")
    copier.build(":g")
    assert "Name the rule" in clean and copier.error(":h") == clean


@pytest.mark.parametrize("command", ["build", "verify"])
def test_obstacles_in_the_cache_are_cleared(copier, command):
    copier.build()
    blob, shard = copier.files(copier.cache / "cas")[0], copier.files(copier.cache / "ac")[0].parent
    blob.unlink()
    copier.write(blob / "inner", "")
    shutil.rmtree(shard)
    shard.touch()
    shutil.rmtree(copier.out(""))
    if command == "verify":
        result = copier.run("cache", "verify")
        assert result.returncode == 1 and str(blob) in result.stdout and str(shard) in result.stdout
    copier.build()
    assert blob.is_file() and shard.is_dir() and copier.run("cache", "verify").returncode == 0


def test_gc_sweeps_the_scratch_folders_of_killed_builds_only(project, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    killed = "import os; from buildtc.cache.scratch import Scratch; Scratch('link'); os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], check=True)
    (temporary / "buildtc-my-notes").mkdir()
    with Scratch("link") as held:
        assert len(os.listdir(temporary)) == 3
        project.run("cache", "gc")
        assert set(os.listdir(temporary)) == {os.path.basename(held), "buildtc-my-notes"}


def test_a_genrule_has_a_fixed_umask(project):
    project.write("BUILD", 'genrule(name = "g", outs = ["d/o"], cmd = "{ umask; stat -c %a d; } > $@")')
    project.build(umask=0o077)
    assert project.out("d/o").read_text().split() == ["0022", "755"]


def test_clean_keeps_a_cache_and_needs_no_settings(copier):
    copier.cache = copier.out("deep/cache")
    copier.build()
    copier.write("buildtc.toml", "[broken")
    assert copier.run("clean").returncode == 0 and os.listdir(copier.out("")) == ["deep"]
    copier.write("buildtc.toml", "")
    assert not copier.build().ran


def test_a_receipt_notices_junk_in_an_artifact(warm_project):
    warm_project.add(tiny(), MANY + 'model(name = "net", src = "net.onnx")')
    profiled = {"PYTHONPROFILEIMPORTTIME": "1"}
    wait_until(lambda: "buildtc.rules.build" not in warm_project.run("build", "//...", env=profiled).stderr)
    junk = warm_project.write(warm_project.out("net/host/junk"), "")
    warm_project.build()
    assert not junk.exists()


def test_a_deleted_current_folder_is_named(project):
    (gone := project.root / "gone").mkdir()
    result = project.run("build", "//...", cwd="gone", env={"PWD": str(gone)}, preexec_fn=gone.rmdir)
    assert f"{gone}: the current folder has been deleted" in result.stderr


def test_a_cache_that_cannot_be_mended_is_worked_around(copier):
    theirs = copier.write(copier.cache / "cas", "mine")
    result = copier.run("build", "//...")
    assert result.returncode == 0 and f"remove {theirs}" in result.stderr and copier.out("net").read_text() == "text"
    assert str(theirs) in copier.run("cache", "verify").stdout and theirs.read_text() == "mine"


@pytest.mark.parametrize("options", [[], ["--verify"]])
def test_a_wrong_remembered_digest_is_not_believed_for_ever(copier, options):
    copier.build()
    path, store = str(copier.write("in", "newer")), Store(str(copier.cache))
    key = checksum(os.fsencode(path))
    store.remember(
        "files", key, store.recall("files", key) | {"signature": signature_of(os.stat(path)), "settled": True}
    )
    copier.write("BUILD", COPY if options else COPY.replace("cp", "cp -f"))
    copier.build(*options, "//...")
    assert copier.out("net").read_text() == "newer"


def test_a_lease_lasts_until_it_is_released(tmp_path):
    lease = leases.take(str(tmp_path), 5, 0o600)
    inherited = os.dup(lease)
    assert [leases.oldest(str(tmp_path), 9) for _ in range(2)] == [5, 5]
    leases.release(lease)
    assert leases.oldest(str(tmp_path), 9) == 9
    os.close(inherited)


def test_no_green_report_outlives_a_failure(project, tmp_path):
    green = '<testsuites tests="1" errors="0"/>'
    report = project.write("report.xml", green)
    project.write("BUILD", f'genrule(name = "g", outs = ["o"], cmd = "touch {tmp_path}/started; sleep 100")')
    process = project.start("test", "//...", "--junit", "report.xml")
    wait_until((tmp_path / "started").exists)
    process.terminate()
    assert process.communicate() and "did not finish" in report.read_text()
    report.write_text(green)
    project.write("buildtc.toml", "[broken")
    project.run("test", "//...", "--junit", "report.xml")
    assert "not valid TOML" in report.read_text()


@pytest.mark.parametrize(("option", "name"), [("--trace", "in"), ("--junit", "BUILD"), ("--trace", "buildtc.toml")])
def test_a_report_replaces_no_source(copier, option, name):
    before = (copier.root / name).read_text()
    assert "would overwrite a source" in copier.run("test", "//...", option, name).stderr
    assert (copier.root / name).read_text() == before
