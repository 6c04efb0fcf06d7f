"""`buildtc init`: makes the current folder a package, with a rule for each model. It only ever appends."""

from __future__ import annotations

import json
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from buildtc.artifacts.blobs import map_file
from buildtc.cli.stores import OpenStore
from buildtc.errors import BuildtcError, UsageError
from buildtc.graph import onnx_import
from buildtc.graph.binding import lines_to_add
from buildtc.rules import tree
from buildtc.rules.declarations import Declarations
from buildtc.workspace.labels import ALL, OUT, Label, join, path_problem
from buildtc.workspace.root import SETTINGS_FILE, Workspace, find_root

_BAZEL_MARKERS = ("MODULE.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel")


def init_command(args: Namespace) -> None:
    bindings = {source: _bindings(source) for source in map(_source, args.models)}
    if find_root(os.getcwd()) is None:
        Path(SETTINGS_FILE).write_text("# This file marks the root of a buildtc workspace.\n")
        print(f"Wrote {SETTINGS_FILE}.", file=sys.stderr)
    workspace = Workspace()
    package = workspace.current_package
    file, declared = _build_file(workspace, package)
    taken = {ALL, *(str(attributes.get("name")) for attributes in declared)}
    with file.open("a", encoding="utf-8") as build_file:
        for source, lines in bindings.items():
            if any(attributes.get("src") == source for attributes in declared):
                print(f"{file.name} already has a rule for {source}.", file=sys.stderr)
                continue
            name = "".join(c if c.isalnum() or c in "-_" else "_" for c in Path(source).stem)[:48]
            while name in taken or os.path.exists(name):
                name += "_model"
            taken.add(name)
            attributes = [
                f"    {k} = {json.dumps(v, ensure_ascii=False)}," for k, v in (("name", name), ("src", source))
            ]
            build_file.write("\n" * (build_file.tell() > 0) + "\n".join(["model(", *attributes, *lines, ")", ""]))
            print(
                f"Added a rule to {join(package, file.name)}. Run: buildtc build {Label(package, name)}",
                file=sys.stderr,
            )
            if lines:
                print(f"{source} has dynamic dimensions. Check the sizes in its rule.", file=sys.stderr)


def _build_file(workspace: Workspace, package: str) -> tuple[Path, list[dict[str, Any]]]:
    """The file to append to, and the attributes of its rules. It is never another tool's BUILD file."""
    own, shared = map(Path, tree.BUILD_FILES)
    folders = (Path.cwd(), *Path.cwd().parents)
    in_bazel = any((folder / marker).is_file() for folder in folders for marker in _BAZEL_MARKERS)
    path = tree.build_file(workspace, package)
    if path is None:  # A folder named BUILD leaves only the longer name for the file.
        return own if in_bazel or shared.exists() else shared, []
    file = Path(os.path.basename(path))
    try:
        with OpenStore(workspace) as store, Declarations(workspace, store) as declarations:
            rules = declarations.of(package, path)
    except BuildtcError:
        if file == own or re.search(rb"\b(model|model_test|(cpu|ptx|opencl)_target)\s*\(", file.read_bytes()):
            raise  # It is ours, with a mistake in it. A second file would hide its rules.
        return own, []
    if file == shared and in_bazel and all(kind == "genrule" for kind, _, _ in rules):
        return own, []
    return file, [attributes for _, attributes, _ in rules]


def _source(model: str) -> str:
    source = os.path.relpath(model or ".")
    if not os.path.isfile(model):
        raise UsageError(f"{model}: there is no such file. Name an ONNX file.")
    if source.startswith("../"):
        raise UsageError(f"{model} is outside this folder. Copy or link it here, or run init in a folder above it.")
    if OUT in Path(os.path.abspath(model)).parts:
        raise UsageError(f"{model} is in {OUT}, which builds replace. Give a model the label of its rule as src.")
    if problem := path_problem(source):
        raise UsageError(f"{model!r} cannot be a label: {problem}. Rename the file.")
    return source


def _bindings(source: str) -> list[str]:
    try:
        lines = lines_to_add(onnx_import.inputs(onnx_import.parse(map_file(source))[0]), {}, {})
    except BuildtcError as error:
        raise BuildtcError(f"{source}: {error}") from None
    advice = "    # The file leaves these sizes open. Set each to the one that you will use, or to up_to(N) for 1 to N."
    return [advice, *lines] if lines else []
