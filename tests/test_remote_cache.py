"""Remote caches, against real servers on loopback."""

import base64
import hashlib
import json
import os
import re
import shutil
import socket
import stat
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import msgpack
import pytest
from google.protobuf import wrappers_pb2
from support.nets import small_mobilenet, tiny
from support.processes import Watch
from support.projects import ONE_MODEL, Project, Report

from bench import servers
from buildtc.cache import entries
from buildtc.errors import BuildtcError
from buildtc.workspace.remotes import Remotes

ONLY_LOCAL = {"check": 1}
SECRET = "s3cr3t-t0ken"


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if re.match("AWS_|AZURE_|GOOGLE_|BUILDTC_(REMOTE|SCHEDULER|SIGNING|TRUSTED)|(?i:.*_proxy)", name):
            monkeypatch.delenv(name)


@pytest.fixture
def serve(tool, tmp_path):
    """Starts nginx on tmp_path/nginx/files, and gives its URL."""
    with ExitStack() as stack:
        yield (
            lambda more="": (
                f"http://127.0.0.1:{stack.enter_context(servers.nginx(tool('nginx'), tmp_path / 'nginx', more))}"
            )
        )


@pytest.fixture(scope="module")
def uploaded(tmp_path_factory):
    root = tmp_path_factory.mktemp("uploaded")
    writer = Project(root / "workspace", root / "cache")
    writer.add(small_mobilenet())
    return root / "remote", writer.build("//...", "--remote-cache", str(root / "remote"), "--remote-upload"), writer


@pytest.fixture
def remote(uploaded, project, tmp_path):
    """A warm remote's folder, which nginx can serve, for the model that the project now has."""
    project.add(small_mobilenet())
    return shutil.copytree(uploaded[0], tmp_path / "nginx/files")


def build(project, *options, **more):
    """The report, and the warnings."""
    result = project.run("build", "//...", "--json", *map(str, options), **more)
    assert result.returncode == 0, result.stderr
    assert SECRET not in result.stdout + result.stderr
    return Report(json.loads(result.stdout)), result.stderr.splitlines()


def requests(tmp_path):
    return [line.split(" ", 3) for line in (tmp_path / "nginx/access.log").read_text().splitlines()]


def rewrite(remote, change):
    """Changes each record, and seals it again, as anyone who can write an unsigned cache could."""
    for file in (remote / "ac").iterdir():
        try:
            record, _ = entries.unseal(file.name, entries.unwrap(file.read_bytes()))
        except ValueError:
            file.unlink()  # A batch.
            continue
        change(record)
        file.write_bytes(entries.wrap(entries.seal(file.name, record, None), {}))


def test_a_warm_remote_gives_the_artifact_and_no_more(project, remote, serve, uploaded, tmp_path):
    project.write("buildtc.toml", f'[remote]\ncache = "{serve()}"\n')
    assert build(project, "--dry-run")[0].ran == ONLY_LOCAL
    (tmp_path / "nginx/access.log").write_text("")
    report, warnings = build(project, env={"BUILDTC_REMOTE_TOKEN": SECRET})
    assert (report.ran, warnings) == (ONLY_LOCAL, [])
    assert project.contents("net") == uploaded[2].contents("net")
    asked = requests(tmp_path)
    assert {(method, status, credential) for method, _, status, credential in asked} == {("GET", "200", "-")}
    needed = {f"/cas/{hashlib.sha256(content).hexdigest()}" for content in project.contents("net").values()}
    assert {path for _, path, *_ in asked if "cas" in path} == needed
    assert report["actions"]["kernel"]["cached"] > 5
    assert len(asked) - len(needed) == 7  # Import, runtime, plan, pack, all the kernels, link and bundle.
    assert (build(project)[0].ran, requests(tmp_path)) == ({}, asked)
    assert project.run("cache", "verify").returncode == project.run("explain", "//:net").returncode == 0
    project.write("net.onnx", small_mobilenet(seed=1))
    assert build(project)[0].ran == {"import": 1, "pack": 1, "bundle": 1}
    assert "PUT" not in {method for method, *_ in requests(tmp_path)}


def test_uploads_are_action_results_and_keep_credentials_out(project, serve, tmp_path):
    rules = 'genrule(name = "{0}", outs = ["{0}.txt"], cmd = "echo {0} > $@", remote = {1})\n'
    project.add(tiny(), ONE_MODEL + rules.format("shared", True) + rules.format("private", False))
    url = serve(f'if ($http_authorization != "Bearer {SECRET}") {{ return 401; }}')
    digest, options = project.build().digest(), ("--remote-cache", url)
    report, warnings = build(project, *options, "--remote-upload", env={"BUILDTC_REMOTE_TOKEN": SECRET})
    assert (report.ran, warnings) == ({}, [])  # What the local cache had is uploaded too.
    files = tmp_path / "nginx/files"
    for entry in (files / "ac").iterdir():
        result = json.loads(entry.read_bytes())
        assert set(result) == {"outputFiles", "stdoutRaw"}
        for output in result["outputFiles"]:
            content = (files / "cas" / output["digest"]["hash"]).read_bytes()
            assert output["digest"] == {"hash": hashlib.sha256(content).hexdigest(), "sizeBytes": str(len(content))}
            assert output["path"][0] != "/"
    contents = [file.read_bytes() for folder in (files, project.cache) for file in project.files(folder)]
    assert not any(SECRET.encode() in content for content in contents)
    assert b"private\n" not in [file.read_bytes() for file in project.files(files)]
    shutil.rmtree(project.cache)
    report, _ = build(project, *options, env={"BUILDTC_REMOTE_TOKEN": SECRET})
    assert (report.ran, report.digest()) == (ONLY_LOCAL | {"genrule": 1}, digest)
    project.write("BUILD", 'genrule(name = "g", outs = ["o"], cmd = "env > $@", env = ["BUILDTC_SIGNING_KEY"])')
    assert "a credential" in project.error()


def test_an_entry_is_read_as_bazel_remote_returns_it():
    def field(number, content):
        return bytes([number << 3 | 2]) + wrappers_pb2.BytesValue(value=content).SerializeToString()[1:]

    sealed = entries.seal("a" * 64, record := {"value": "v" * 300, "outputs": {}}, None)
    message = field(2, field(1, b"object")) + field(5, sealed) + field(9, field(1, b"worker"))
    assert entries.unseal("a" * 64, entries.unwrap(message)) == (record, None)
    with pytest.raises(ValueError, match="another action"):
        entries.unseal("b" * 64, sealed)


def test_entries_serve_only_builds_that_trust_their_origin(project, remote, tmp_path):
    assert build(project, "--remote-cache", remote)[0].ran == ONLY_LOCAL
    assert build(project, "-n", "--remote-cache", tmp_path / "other")[0]["actions"]["kernel"]["cached"] == 0
    assert project.build()["actions"]["kernel"]["cached"] == 0


def test_what_is_made_from_unkeyed_foreign_inputs_is_foreign(project, remote):
    for file in list((remote / "ac").iterdir()):
        if b'"weights"' in file.read_bytes():
            file.unlink()
    assert build(project, "--remote-cache", remote)[0].ran == ONLY_LOCAL | {"pack": 1}
    assert build(project, "-n")[0].ran["pack"] == 1


@pytest.mark.long
def test_a_receipt_serves_only_the_same_trust(project, remote):
    project.write("BUILD", ONE_MODEL + "".join(f'cpu_target(name = "t{n}")\n' for n in range(40)))
    for _ in range(3):
        build(project, "--remote-cache", remote)
        time.sleep(0.1)
    assert project.files(project.cache / "receipts")
    assert project.build()["actions"]["kernel"]["cached"] == 0


def test_readers_can_require_a_signature(project, tmp_path):
    project.add(tiny())
    public, other = (project.run("keygen", "-o", name).stdout.strip() for name in ("ci.pem", "other.pem"))
    assert stat.S_IMODE((project.root / "ci.pem").stat().st_mode) == 0o600
    options, required = ("--remote-cache", tmp_path / "remote"), {"BUILDTC_TRUSTED_KEYS": public}
    build(project, *options, "--remote-upload")
    writer, project.cache = project.cache, tmp_path / "reader"
    assert build(project, *options)[0].ran == ONLY_LOCAL
    report, (warning,) = build(project, "-n", *options, env=required)
    assert report["actions"]["kernel"]["cached"] == 0
    assert "no trusted key has signed" in warning
    for variables in ({"BUILDTC_SIGNING_KEY": "ci.pem"}, {}):  # An unsigned upload leaves the signatures.
        build(project, *options, "--remote-upload", env=variables | {"BUILDTC_CACHE": str(writer)})
    report, warnings = build(project, *options, env=required)
    assert (report.ran, warnings) == ({}, [])
    project.write("buildtc.toml", f'[remote]\ntrusted_keys = ["{public}"]\n')  # It cannot widen the user's list.
    assert build(project, "-n", *options, env={"BUILDTC_TRUSTED_KEYS": other})[0]["actions"]["kernel"]["cached"] == 0
    file = next((tmp_path / "remote/ac").iterdir())
    signed = msgpack.unpackb(entries.unwrap(file.read_bytes()))[2:]
    forged = msgpack.unpackb(entries.seal(file.name, {"value": 1, "outputs": {}}, None))[:2]
    with pytest.raises(ValueError, match="signature is false"):
        entries.unseal(file.name, msgpack.packb(forged + signed))


def each(kind, change):
    return lambda remote: [change(file) for file in list((remote / kind).iterdir())]


def escape(record):
    record["outputs"] |= {f"../../../../{name}": blob for name, blob in record["outputs"].items()}


def slow(*values, **named):
    return pytest.param(*values, marks=pytest.mark.long, **named)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(each("cas", lambda file: file.write_bytes(file.read_bytes()[::-1])), id="false blobs"),
        slow(each("cas", lambda file: file.write_bytes(file.read_bytes()[:-1])), id="short blobs"),
        slow(each("cas", lambda file: file.write_bytes(file.read_bytes() + b"!")), id="long blobs"),
        slow(each("cas", lambda file: file.unlink()), id="evicted blobs"),
        slow(each("ac", lambda file: file.write_bytes(base64.b64encode(b"junk"))), id="junk entries"),
        slow(lambda remote: rewrite(remote, escape), id="escaping names"),
        slow(lambda remote: rewrite(remote, lambda record: record.update(outputs={})), id="no outputs"),
        slow(lambda remote: rewrite(remote, lambda record: record.update(value=7)), id="wrong values"),
        slow(lambda remote: rewrite(remote, lambda record: record.update(value=["x.pem"])), id="false external data"),
    ],
)
def test_a_lying_remote_costs_one_warning_and_an_upload_heals_it(project, remote, uploaded, damage):
    damage(remote)
    report, (warning,) = build(project, "--remote-cache", remote, "--remote-upload")
    assert warning.startswith("warning: the remote cache ")
    assert report.digest() == uploaded[1].digest()
    assert project.contents("net") == uploaded[2].contents("net")
    shutil.rmtree(project.cache)
    report, warnings = build(project, "--remote-cache", remote)
    assert (report.ran, warnings) == (ONLY_LOCAL, [])


@contextmanager
def misbehaving(answer):
    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=respond, args=[listener.accept()[0]], daemon=True).start()

    def respond(connection):
        with connection, suppress(OSError):
            answer(connection, connection.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def trickle(connection, _):
    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
    while connection.send(b" "):
        time.sleep(0.1)


def hang_on_put(connection, request):
    if request.startswith(b"PUT"):
        while connection.recv(1 << 20):
            pass
    connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        slow(lambda c, _: c.recv(1), "too slow"),
        slow(trickle, "too slow"),
        slow(hang_on_put, "too slow"),
        slow(lambda c, _: c.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"), "cut an answer short"),
        (lambda c, echo: c.sendall(b"HTTP/1.1 400 Bad\r\nContent-Length: %d\r\n\r\n%s" % (len(echo), echo)), "400"),
    ],
)
def test_a_broken_server_costs_one_warning(warm_project, answer, cause):
    warm_project.add(tiny(seed=time.time_ns()))
    with misbehaving(answer) as url:
        options = ("--remote-cache", url, "--remote-upload", "--remote-timeout", 1)
        _, (warning,) = build(warm_project, *options, env={"BUILDTC_REMOTE_TOKEN": SECRET})
    assert cause in warning


def test_a_remote_that_is_down_or_full_costs_one_warning(warm_project, serve):
    warm_project.add(tiny())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down, full = f"http://127.0.0.1:{closed.getsockname()[1]}", serve("if ($request_method = PUT) { return 507; }")
        for url, cause in ((down, "refuses connections"), (full, "507 Insufficient Storage")):
            _, (warning,) = build(warm_project, "--remote-cache", url, "--remote-upload")
            assert cause in warning


@pytest.mark.long
def test_verify_audits_a_remote_and_watch_reads_it(project, remote):
    watch = Watch(project, "//...", "--remote-cache", str(remote))
    try:
        assert watch.next().ran == ONLY_LOCAL
        project.write("net.onnx", small_mobilenet(seed=1))
        assert "kernel" not in watch.next().ran
    finally:
        watch.stop()
    project.write("net.onnx", small_mobilenet())
    shutil.rmtree(project.cache)
    rewrite(remote, lambda record: record["outputs"].get("weights", []).__setitem__(slice(1), ["0" * 64]))
    assert "gave a different weights" in project.error("//...", "--verify", "--remote-cache", str(remote))


@pytest.mark.long
def test_s3(project, tmp_path):
    project.add(tiny())
    port = servers.free_port()
    with servers.running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], tmp_path, port):
        endpoint = f"http://127.0.0.1:{port}"
        urllib.request.urlopen(urllib.request.Request(f"{endpoint}/team", method="PUT")).close()
        variables = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": SECRET}
        project.write("buildtc.toml", '[remote]\ncache = "s3://team/kernels"\n')
        first, warnings = build(project, "--remote-upload", env=variables)
        shutil.rmtree(project.cache)
        second, more = build(project, env=variables)
    assert (second.ran, second.digest(), warnings + more) == (ONLY_LOCAL, first.digest(), [])


@pytest.mark.long
@pytest.mark.parametrize(
    ("scheme", "endpoint", "keys"),
    [
        ("gs", "GOOGLE_BASE_URL", {"GOOGLE_BEARER_TOKEN": "dummy"}),
        ("az", "AZURE_STORAGE_ENDPOINT", {"AZURE_STORAGE_ACCOUNT_NAME": "dummy", "AZURE_STORAGE_TOKEN": "dummy"}),
    ],
)
def test_other_clouds_are_read_from_their_endpoints(project, remote, serve, tmp_path, scheme, endpoint, keys):
    variables = keys | {endpoint: serve("rewrite ^/team/(.*)$ /$1 break;")}
    report, warnings = build(project, "--remote-cache", f"{scheme}://team", env=variables)
    assert (report.ran, warnings) == (ONLY_LOCAL, [])
    assert {credential for *_, credential in requests(tmp_path)} == {"Bearer dummy"}


def test_fetch(project, remote, serve, uploaded, tmp_path):
    def fetch(folder, digest=None):
        return project.run("fetch", digest or uploaded[1].digest(), "-o", folder, "--remote-cache", url, cwd="..")

    url, wanted = serve(), uploaded[2].contents("net")
    assert fetch("deployed").returncode == fetch("deployed").returncode == 0
    folder = tmp_path / "deployed"
    assert {str(file.relative_to(folder)): file.read_bytes() for file in project.files(folder)} == wanted
    (folder / "notes").write_text("mine")
    assert "other than an artifact" in fetch("deployed").stderr
    assert "is missing" in fetch("absent", "sha256:" + "0" * 64).stderr
    (remote / "cas" / hashlib.sha256(wanted["host/weights.bin"]).hexdigest()).write_bytes(b"other")
    result = fetch("absent")
    assert (result.returncode, "does not match its digest" in result.stderr) == (1, True)
    assert not (tmp_path / "absent").exists()
    assert not list(tmp_path.glob(".buildtc*"))


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"remote_cache": "http://cache.invalid"}, {}, "plain HTTP"),
        ({}, {"cache": "http://127.0.0.1.invalid"}, "plain HTTP"),
        ({}, {"cache": f"https://me:{SECRET}@cache.invalid"}, "not a plain URL"),
        ({}, {"cache": f"https://cache.invalid/?token={SECRET}"}, "not a plain URL"),
        ({}, {"cache": "ftp://cache.invalid"}, "is no cache"),
        ({}, {"timeout": 1e9}, "not a timeout"),
        ({}, {"trusted_keys": ["rsa:1"]}, "public keys"),
        ({"remote_upload": True}, {}, "nowhere to write"),
        ({}, {"scheduler": "tls://cluster.invalid:8786"}, "this file alone cannot"),
        ({"scheduler": "tcp://cluster.invalid:8786"}, {}, "plain TCP"),
    ],
)
def test_unsafe_settings_are_refused_by_reading_them(options, settings, message):
    with pytest.raises(BuildtcError, match=message) as raised:
        Remotes(options, settings, "/")
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("setting", ["upload", "allow_http"])
def test_a_file_cannot_decide_for_the_user(project, setting):
    project.write("buildtc.toml", f"[remote]\n{setting} = true\n")
    assert "is not for a file to decide" in project.error()


def test_a_build_that_requires_signatures_takes_no_cache_from_the_file(project):
    project.add(tiny())
    public = project.run("keygen", "-o", "ci.pem").stdout.strip()
    project.write("buildtc.toml", '[cache]\ndir = "committed"\n[remote]\ncache = "remote"\n')
    assert "Set BUILDTC_CACHE" in project.error(env={"BUILDTC_TRUSTED_KEYS": public, "BUILDTC_CACHE": ""})


def test_a_signer_does_not_vouch_for_weights_that_another_supplied(project, remote):
    own = project.run("keygen", "-o", "ci.pem").stdout.strip()
    other = project.run("keygen", "-o", "other.pem").stdout.strip()
    upload = ("--remote-cache", remote, "--remote-upload")
    build(project, *upload, env={"BUILDTC_SIGNING_KEY": "other.pem"})
    shutil.rmtree(project.cache)
    rules = 'cpu_target(name = "t", cpu = "x86-64")\nmodel(name = "net", src = "net.onnx", targets = ["t"])'
    project.write("BUILD", rules)
    report, _ = build(project, *upload, env={"BUILDTC_SIGNING_KEY": "ci.pem", "BUILDTC_TRUSTED_KEYS": other})
    assert "pack" in report.ran and "import" not in report.ran
    shutil.rmtree(project.cache)
    report, _ = build(project, "--remote-cache", remote, env={"BUILDTC_TRUSTED_KEYS": own})
    assert "pack" in report.ran and "kernel" not in report.ran


def test_a_false_checksum_in_an_input_of_a_local_action(project, remote):
    def lie(record):
        if "object" in record["outputs"]:
            record["outputs"]["object"] = [*record["outputs"]["object"][:2], "0" * 32]

    rewrite(remote, lie)
    project.write("BUILD", 'model(name = "net", src = "net.onnx", mod_name = "other")')
    report, warnings = build(project, "--remote-cache", remote)
    assert len(warnings) == 1 and {"kernel", "link"} <= set(report.ran)
