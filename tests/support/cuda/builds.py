"""Builds PTX targets, and beside each a host library from the very IR that its PTX was compiled from."""

import re
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from buildtc import stages
from buildtc.artifacts.blobs import sha256
from buildtc.engine.engine import Engine
from buildtc.stages import kernel
from buildtc.toolchains.ptxas import assemble
from support.cuda.grid import HostModel
from support.cuda.retarget import host_library
from support.reference import build_in_process


def ptx_target(name, sm, **attributes):
    return f'ptx_target(name = "{name}", sm = "{sm}"{"".join(f", {k} = {v!r}" for k, v in attributes.items())})'


def assembled(file):
    """The text, once every kernel in it has assembled into registers and shared memory alone."""
    ptx = file.read_text()
    ((version, sm),) = re.findall(r"^\.version (.*)\n\.target (.*)$", ptx, re.MULTILINE)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", assemble(ptx.encode(), sm, version)[1])
    assert frames == [("0", "0")] * ptx.count(".entry")
    return ptx


class Kernels:
    """The parameters of each kernel action of the builds made under `recording`."""

    def __init__(self):
        self._params = {}

    @contextmanager
    def recording(self):
        submit = Engine.submit

        def record(engine, action):
            if action.stage is stages.KERNEL and action.params["kind"] == "cuda":
                self._params[action.params["name"], action.params["sm"], action.params["ptx"]] = action.params
            return submit(engine, action)

        with mock.patch.object(Engine, "submit", record):
            yield

    def sources(self, ptx):
        """The IR of each kernel in the text of a kernels.ptx."""
        sm, version = (re.search(rf"^\.{word} ([\w.]+)", ptx, re.MULTILINE)[1] for word in ("target", "version"))
        return [kernel.source(self._params[name, sm, version]) for name in re.findall(r"\.entry (\w+)", ptx)]


class PtxBuild:
    def __init__(self, project, model, targets, attributes=""):
        self._kernels = Kernels()
        with self._kernels.recording():
            self.names = build_in_process(project, model, targets, attributes)
        self.folder, self._scratch = project.out("net").resolve(), project.root

    def sources(self, target):
        return self._kernels.sources((self.folder / target / "kernels.ptx").read_text())

    def library(self, target, edit=lambda source: source):
        """The path of the target's kernels for the host. It is unique to the code, since dlopen goes by path."""
        content = host_library(map(edit, self.sources(target)))
        path = Path(self._scratch, f"{sha256(content)}.so")
        if not path.exists():
            path.write_bytes(content)
        return str(path)

    def on_host(self, target, **options):
        return HostModel(self.folder / target, self.library(target, **options))

    def images(self):
        """For the stand-in driver: each kernels.ptx and kernels.cubin, with its PTX and its host library."""
        found = {}
        for ptx in self.folder.glob("*/kernels.ptx"):
            library = self.library(ptx.parent.name)
            found |= {file.read_bytes(): (ptx.read_text(), library) for file in ptx.parent.glob("kernels.*")}
        return found
