"""Evaluates BUILD files, and the files that they load, into declarations. It checks no attribute.

A runaway file can end the process, so this runs only in the child that `declarations` starts.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable

import msgpack
import starlark

from buildtc.errors import BuildtcError, describe
from buildtc.rules import limits, tree
from buildtc.workspace.labels import parse_label
from buildtc.workspace.root import Workspace
from buildtc.workspace.seen import FILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from buildtc.rules.declarations import Declaration

KINDS = ("cpu_target", "genrule", "http_file", "model", "model_test", "opencl_target", "ptx_target", "scope_policy")

_PRELUDE_FILE = "<buildtc>"
_PRELUDE = "\n".join(
    [
        *(f"def {kind}(**attributes):\n  _declare('{kind}', call_stack(), attributes)" for kind in KINDS),
        "def up_to(most):\n  return {'up_to': most}",
        "def glob(include, exclude = [], allow_empty = True):\n  return _glob(include, exclude, allow_empty)",
        f"native = struct({', '.join(f'{name} = {name}' for name in (*KINDS, 'glob', 'up_to', 'package_name'))})",
    ]
)
_EXTENSIONS = starlark.LibraryExtension


def _frames(trace: str) -> list[str]:
    """`file:line` of each call in a Starlark stack trace, outermost first."""
    frames = (line[4:].rpartition(", in ")[0] for line in trace.split("\n") if line.startswith("  * "))
    return [frame for frame in frames if not frame.startswith(_PRELUDE_FILE)]


def _place(frames: list[str]) -> str:
    return frames[0] if frames[0] == frames[-1] else f"{frames[0]} (in {frames[-1]})"


class Evaluator:
    """`before_running` is called once each file has been read."""

    def __init__(self, workspace: Workspace, before_running: Callable[[], None]) -> None:
        self._workspace, self._before_running = workspace, before_running
        extensions = [_EXTENSIONS.CallStack, _EXTENSIONS.StructType, _EXTENSIONS.Print, _EXTENSIONS.Json]
        self._globals = starlark.Globals.extended_by(extensions)
        self._modules: dict[str, tuple[starlark.FrozenModule, dict[tuple[object, ...], str]]] = {}
        self._files: list[str] = []  # Those being evaluated: the BUILD file, then what it is loading.
        self._package = ""
        self._declarations: list[Declaration] = []
        self._deadline, self._declared_bytes = 0.0, 0

    def declarations(self, package: str, path: str) -> list[Declaration]:
        self._package, self._declarations = package, []
        self._deadline, self._declared_bytes = time.monotonic() + limits.MAX_SECONDS, 0
        self._evaluate(path)
        return self._declarations

    def _evaluate(self, path: str) -> starlark.Module:
        if os.path.getsize(self._workspace.path(path)) > limits.MAX_FILE_BYTES:
            tree.version(self._workspace, path)
            raise BuildtcError(f"{path}: the file is over the limit of {limits.MAX_FILE_BYTES >> 20} MiB. Split it.")
        text = tree.text(self._workspace, path)
        self._before_running()
        module = starlark.Module()
        builtins: dict[str, Callable[..., object]] = {
            "_declare": self._declare,
            "_glob": self._glob,
            "package_name": self._current_package,
        }
        for name, builtin in builtins.items():
            module.add_callable(name, builtin)
        starlark.eval(module, starlark.parse(_PRELUDE_FILE, _PRELUDE), self._globals)
        self._files.append(path)
        try:
            parsed = starlark.parse(path, text, starlark.Dialect.extended())
            loaded = {load.module_id: self._load(path, text, load.module_id) for load in parsed.loads()}
            options = starlark.EvalOptions(check_cancelled=lambda: time.monotonic() > self._deadline)
            starlark.eval_with(
                options, module, parsed, self._globals, file_loader=starlark.FileLoader(loaded.__getitem__)
            )
        except starlark.StarlarkError as error:
            raise BuildtcError(self._explain(path, str(error))) from None
        finally:
            self._files.pop()
        return module

    def _load(self, importer: str, text: str, label: str) -> starlark.FrozenModule:
        try:
            path = parse_label(label, os.path.dirname(importer)).path
            if path in self._files:
                cycle = " -> ".join([*self._files[self._files.index(path) :], path])
                raise BuildtcError(f"these files load each other in a cycle: {cycle}. Remove one of the loads.")
            if len(self._files) > limits.MAX_LOAD_DEPTH:
                raise BuildtcError(f"loads are nested more than {limits.MAX_LOAD_DEPTH} deep. Merge some files.")
            if tree.kind(self._workspace, path) != FILE:
                raise BuildtcError(f"cannot load {label!r}: there is no file {path}. Check the label.")
        except BuildtcError as error:
            line = text.count("\n", 0, max(0, text.find(label))) + 1
            raise BuildtcError(f"{importer}:{line}: {error}") from None
        seen = self._workspace.seen
        if path not in self._modules:
            known = dict(seen.answers)
            seen.answers.clear()  # To learn what this file alone depends on, for the next package that loads it.
            try:
                self._modules[path] = (self._evaluate(path).freeze(), dict(seen.answers))
            finally:
                seen.answers |= known
        module, answers = self._modules[path]
        seen.answers |= answers
        return module

    def _explain(self, path: str, report: str) -> str:
        """Starlark's report as `file:line: cause`, and the lines of source that it quotes."""
        trace, _, rest = report.partition("error: ")
        found = re.search(r"\n *--> (.*):(\d+):\d+\n", rest)
        cause, excerpt = (rest[: found.start()], rest[found.end() - 1 :].rstrip()) if found else (rest or report, "")
        frames = _frames(trace)
        if found and found[1] != _PRELUDE_FILE:
            frames.append(f"{found[1]}:{found[2]}")
        else:
            excerpt = ""
        if time.monotonic() > self._deadline:
            cause = limits.TOO_SLOW
        cause = cause.strip().removeprefix("BuildtcError: ")
        return f"{_place(frames or [path])}: {cause[: limits.MAX_QUOTED]}{excerpt[: limits.MAX_QUOTED]}"

    def _current_package(self) -> str:
        if len(self._files) > 1:
            raise BuildtcError("a loaded file can use rules and glob() only in a macro. Move the call into a def.")
        return self._package

    def _declare(self, kind: str, stack: str, attributes: dict[str, Any]) -> None:
        self._current_package()
        try:
            plain = msgpack.unpackb(packed := msgpack.packb(attributes))
        except (OverflowError, TypeError, ValueError):
            raise BuildtcError("attributes hold strings, 64-bit numbers, lists, and dicts with string keys.") from None
        self._declared_bytes += len(packed)
        if self._declared_bytes > limits.MAX_DECLARED_BYTES or len(self._declarations) == limits.MAX_RULES:
            raise BuildtcError(
                f"a package has at most {limits.MAX_RULES} rules, and {limits.MAX_DECLARED_BYTES >> 20} MiB of "
                "attributes. Split it, or move the data into files."
            )
        # As in Bazel, None leaves an attribute at its default, so that a macro can pass it on.
        self._declarations.append((kind, {k: v for k, v in plain.items() if v is not None}, _place(_frames(stack))))

    def _glob(self, include: Any, exclude: Any, allow_empty: object) -> list[str]:
        if not all(isinstance(ps, list) and all(isinstance(p, str) for p in ps) for ps in (include, exclude)):
            raise BuildtcError('glob() takes lists of patterns, as in glob(["*.onnx"], exclude = ["old_*"]).')
        try:
            paths = tree.glob(self._workspace, self._current_package(), tuple(include), tuple(exclude))
        except OSError as error:
            raise BuildtcError(describe(error)) from None
        if not paths and not allow_empty:
            raise BuildtcError(f"glob({include}) matches nothing. Check the patterns, or pass allow_empty = True.")
        return paths
