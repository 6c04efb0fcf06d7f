"""The files of `--trace` and `--junit`. They replace no source, become none, and never speak for an earlier build."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterable

from buildtc.cli.files import write_file
from buildtc.cli.junit import junit_xml
from buildtc.cli.outcome import Outcome
from buildtc.cli.trace import trace_json
from buildtc.engine.engine import Engine
from buildtc.errors import BuildtcError
from buildtc.workspace.root import SETTINGS_FILE, Workspace

_SIGNS = (b'{"traceEvents"', b"<testsuite")
_HEAD_BYTES = 200


def hide_reports(args: Namespace, workspace: Workspace) -> None:
    """From `glob()`. A file that holds anything else is the user's, and stays in sight."""
    paths = [path for path in (args.trace, args.junit) if path and _is_spare(path)]
    workspace.reports = {resolve(path) for path in paths for resolve in (os.path.abspath, os.path.realpath)}


def void_junit(path: str) -> None:
    """Before a build, which may never get as far as its own report."""
    if os.path.isfile(path) and _is_spare(path):
        unfinished = Outcome()
        unfinished.errors.append(BuildtcError("the build did not finish."))
        write_file(path, junit_xml(unfinished))


def write_reports(
    args: Namespace, outcome: Outcome, workspace: Workspace | None = None, engine: Engine | None = None
) -> None:
    """What goes wrong is added to the outcome."""
    failed = bool(outcome.errors)  # Then its sources may not all be known.
    sources = [workspace.path(SETTINGS_FILE), *workspace.seen.sources, *outcome.sources] if workspace else []
    for option, path in (("--trace", engine and args.trace), ("--junit", args.junit)):
        try:
            if path and os.path.isfile(path) and _is_among(path, sources):
                raise BuildtcError(f"{option} {path} would overwrite a source of this build. Name another file.")
            if path and (not failed or _is_spare(path)):
                write_file(path, trace_json(engine) if engine and option == "--trace" else junit_xml(outcome))
        except (BuildtcError, OSError) as error:
            outcome.errors.append(error)


def _is_among(path: str, others: Iterable[str]) -> bool:
    return os.path.realpath(path) in map(os.path.realpath, others)


def _is_spare(path: str) -> bool:
    """Whether writing there loses nothing but an earlier report."""
    if not os.path.isfile(path):
        return True
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    return any(sign in head for sign in _SIGNS) or (not head and os.path.basename(path) != SETTINGS_FILE)
