"""Downloads, from a server that the test starts on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.nets import tiny
from support.reference import assert_right

CONTENT = tiny().SerializeToString()
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response({"/missing": 404, "/moved": 302}.get(self.path, 200))
        self.send_header("Location", "/net.onnx")
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write({"/cut": CONTENT[:20], "/other": CONTENT[::-1]}.get(self.path, CONTENT))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests = 0
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def declare(project, server, path):
    url = f"http://127.0.0.1:{server.server_port}{path}"
    rule = f'http_file(name = "file", url = "{url}", sha256 = "{SHA256.upper()}", hint = "Try //:offline.")'
    project.write("BUILD", f'{rule}\nmodel(name = "net", src = ":file")')


def test_a_download_follows_redirects_and_happens_once(project, server):
    declare(project, server, "/moved")
    assert project.build().digest("//:file") == f"sha256:{SHA256}"
    assert_right("//:net", tiny())
    assert project.out("file/moved").read_bytes() == CONTENT
    assert not project.build().ran
    assert server.requests == 2


@pytest.mark.parametrize(
    ("path", "cause"), [("/missing", "404"), ("/cut", "connection closed"), ("/other", f"not {SHA256}")]
)
def test_a_failed_download_gives_the_cause_and_the_hint(warm_project, server, path, cause):
    declare(warm_project, server, path)
    error = warm_project.error()
    assert "BUILD:1: //:file" in error and cause in error and "Try //:offline." in error
    assert not warm_project.out("file").exists()
