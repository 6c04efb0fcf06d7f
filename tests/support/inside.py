"""Models and helpers for the commands that look inside an artifact."""

import contextlib
import io
import json

from buildtc.cli.main import _run
from support.nets import Net

HOSTILE = '</title></script><img src=x onerror="document.title=1">&amp; \x1b[2J'


def call(*words):
    """The stdout of a command that runs in this process, which is quicker than starting one."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert _run(list(map(str, words))) == 0
    return stdout.getvalue()


def record(*words):
    return json.loads(call(*words, "--json"))


def hostile():
    net = Net()
    hidden = net.MatMul(net.input(2, 5, name=f"in={HOSTILE}"), net.weight(5, 3))
    outputs = [net.Relu(hidden, output=name) for name in ("../up", "file", "a/b", "a_b")]
    net.nodes[0].name = HOSTILE
    return net.model(*outputs)
