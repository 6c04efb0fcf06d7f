"""Builds on a real Dask scheduler and its workers, on loopback."""

import datetime
import json
import shutil
from contextlib import ExitStack

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.nets import small_mobilenet, tiny
from support.processes import wait_until
from support.projects import ONE_MODEL, REPOSITORY

from bench import servers

TWO_TARGETS = """
cpu_target(name = "host")
ptx_target(name = "ampere", sm = "sm_80")
model(name = "net", src = "net.onnx", targets = [":host", ":ampere"])
genrule(name = "here", outs = ["here.txt"], cmd = "echo here > $@")
genrule(name = "there", srcs = ["large"], outs = ["copy"], cmd = "$(PYTHON) -V; cp $< $@", remote = True)
"""


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's address and process, and a way to add workers."""
    with ExitStack() as stack:
        address, scheduler = stack.enter_context(servers.dask_scheduler(tmp_path / "scheduler"))
        yield (
            address,
            scheduler,
            lambda name, *more: stack.enter_context(servers.dask_worker(address, tmp_path / name, *more)),
        )


def waiting_rule(folder):
    """It notes the Dask worker that runs it, and ends once there is a file named go."""
    worker = "$$(cut -d' ' -f4 /proc/$$PPID/stat)"
    command = f"echo {worker} >> {folder}/started; until [ -e {folder}/go ]; do sleep 0.02; done; echo done > $@"
    return f'genrule(name = "waits", outs = ["out"], cmd = "{command}", remote = True)\n'


def started(folder):
    return (folder / "started").read_text().split() if (folder / "started").exists() else []


def test_a_cluster_gives_the_same_bytes(project, cluster, tmp_path):
    address, _, add_worker = cluster
    add_worker("one"), add_worker("two")
    project.add(small_mobilenet(), TWO_TARGETS)
    project.write("large", bytes(range(256)) * 4096)
    project.write("buildtc.toml", f'[remote]\nscheduler = "{address}"\n')
    remote = project.build("//...", "--trace", "trace.json")
    events = json.loads((project.root / "trace.json").read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"].split() for event in events if event["ph"] == "M"}
    on_dask = [event for event in events if event["ph"] == "X" and lanes[event["tid"]][0] == "dask"]
    assert {lanes[event["tid"]][1] for event in on_dask} == {"one", "two"}
    assert {event["cat"] for event in on_dask} == {"plan", "kernel", "runtime", "link", "genrule"}
    assert [event["name"] for event in on_dask if event["cat"] == "genrule"] == ["running //:there"]
    assert project.build().ran == {}
    local = project.build("//...", "--scheduler", "")
    assert local.ran["kernel"] == remote.ran["kernel"]  # It does not trust the cluster's results.
    assert local["outputs"] == remote["outputs"]


@pytest.mark.long
def test_a_killed_worker_loses_nothing_and_a_lost_scheduler_is_an_error(project, cluster, tmp_path):
    address, scheduler, add_worker = cluster
    workers = {str(worker.pid): worker for worker in (add_worker("one"), add_worker("two"))}
    project.add(small_mobilenet(), ONE_MODEL + waiting_rule(tmp_path))
    process = project.start("build", "//...", "--json", "--scheduler", address)
    workers[wait_until(lambda: started(tmp_path))[0]].kill()
    wait_until(lambda: len(started(tmp_path)) == 2)
    (tmp_path / "go").touch()
    stdout, stderr = process.communicate(timeout=100)
    assert (process.returncode, stderr) == (0, "")
    assert json.loads(stdout)["outputs"] == project.build()["outputs"]

    for name in ("go", "started"):
        (tmp_path / name).unlink()
    shutil.rmtree(project.cache)
    process = project.start("build", "//...", "-k", "--scheduler", address)
    wait_until(lambda: started(tmp_path))
    scheduler.kill()
    (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 1
    assert line.startswith(f"error: the Dask scheduler {address}: the connection to it was lost")
    assert "cannot be reached" in project.error("//...", "--scheduler", address, "--remote-timeout", "1")


@pytest.mark.long
def test_a_worker_with_another_compiler_is_refused_by_name(project, cluster, tmp_path):
    address, _, add_worker = cluster
    project.add(small_mobilenet())
    assert "no worker for 1 s" in project.error("//...", "--scheduler", address, "--remote-timeout", "1")
    shutil.copytree(REPOSITORY / "buildtc", tmp_path / "other/buildtc")
    with (tmp_path / "other/buildtc/errors.py").open("a") as file:
        file.write("# Another version.\n")
    add_worker("outdated", {"PYTHONPATH": str(tmp_path / "other")})
    message = project.error("//...", "--scheduler", address)
    assert "worker outdated (" in message
    assert "buildtc.errors differs" in message
    add_worker("current")
    result = project.run("build", "//...", "--scheduler", address)
    assert (result.returncode, result.stderr.count("warning: the Dask worker outdated (")) == (0, 1)


@pytest.mark.long
def test_tls(project, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=cluster")
    now, day, pem = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1), serialization.Encoding.PEM
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file = project.write("cluster.pem", certificate.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    settings = ("CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT")
    variables = {f"DASK_DISTRIBUTED__COMM__TLS__{setting}": str(file) for setting in settings}
    project.add(tiny())
    with (
        servers.dask_scheduler(tmp_path / "scheduler", "tls", variables) as (address, _),
        servers.dask_worker(address, tmp_path / "one", variables),
    ):
        assert "Dask's TLS settings" in project.error("//...", "--scheduler", address)
        assert project.build("//...", "--scheduler", address, env=variables).ran["kernel"]
