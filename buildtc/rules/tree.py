"""Every question that a build asks of the source tree. The answers are noted, so that they can be asked again.

Patterns and `glob()` see no outputs, caches or virtual environments.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from buildtc.artifacts.blobs import checksum
from buildtc.errors import BuildtcError
from buildtc.workspace.labels import OUT, join, path_problem
from buildtc.workspace.root import SETTINGS_FILE, Workspace, decode_text
from buildtc.workspace.seen import FILE, FOLDER, signature_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    _Question = TypeVar("_Question", bound=Callable[..., Any])

BUILD_FILES = ("BUILD.buildtc", "BUILD")
_FOREIGN_MARKERS = ("pyvenv.cfg", "conda-meta", SETTINGS_FILE)
_QUESTIONS: dict[str, Callable[..., object]] = {}


def _noted(question: _Question) -> _Question:
    def ask(workspace: Workspace, *args: object) -> object:
        answer: object = None
        try:
            return (answer := question(workspace, *args))
        except (BuildtcError, OSError) as error:
            answer = str(error)
            raise
        finally:
            workspace.seen.answers.setdefault((question.__name__, *args), checksum(ascii(answer).encode()))

    _QUESTIONS[question.__name__] = ask
    return ask  # type: ignore[return-value]


def ask_again(workspace: Workspace, question: tuple[Any, ...]) -> str:
    """The digest of the answer, as it is in the workspace's `seen`."""
    if question not in workspace.seen.answers:
        try:  # noqa: SIM105 - contextlib is not worth its import here
            _QUESTIONS[question[0]](workspace, *question[1:])
        except (BuildtcError, OSError):
            pass  # An error is an answer too.
    return workspace.seen.answers[question]


@_noted
def kind(workspace: Workspace, path: str) -> str | None:
    return _kind(workspace, path)


@_noted
def version(workspace: Workspace, path: str) -> tuple[object, bool]:
    """What changes when a file is written, and whether it is executable."""
    status = workspace.seen.status(workspace.path(path))
    return (signature_of(status), bool(status.st_mode & 0o100)) if status else (None, False)


@_noted
def text(workspace: Workspace, path: str) -> str:
    workspace.seen.status(place := workspace.path(path))
    with open(place, "rb") as file:
        return decode_text(path, workspace.seen.texts.setdefault(place, file.read()))


@_noted
def build_file(workspace: Workspace, package: str) -> str | None:
    return _build_file(workspace, package)


@_noted
def packages_under(workspace: Workspace, folder: str) -> list[str]:
    found, stack = [], [folder] if _kind(workspace, folder) == FOLDER else []
    while stack:
        folder = stack.pop()
        if _build_file(workspace, folder):
            found.append(folder)
        if os.access(workspace.path(folder), os.R_OK):
            stack += reversed(_subfolders(workspace, folder))
    return found


@_noted
def glob(workspace: Workspace, package: str, include: tuple[str, ...], exclude: tuple[str, ...]) -> list[str]:
    """The files of the package, and not of packages below it, that match. Sorted, and relative to it."""

    def matches(patterns: Sequence[str]) -> set[str]:
        return {path for pattern in patterns for path in _matches(workspace, package, pattern)}

    return sorted(path[len(package) :].lstrip("/") for path in matches(include) - matches(exclude))


def _kind(workspace: Workspace, path: str) -> str | None:
    return workspace.seen.kind(workspace.path(path))


def _build_file(workspace: Workspace, package: str) -> str | None:
    paths = (join(package, name) for name in BUILD_FILES)
    return next((path for path in paths if _kind(workspace, path) == FILE), None)


def _is_source_folder(workspace: Workspace, folder: str) -> bool:
    path = workspace.path(folder)
    if os.path.basename(path) == OUT or path == workspace.cache or workspace.seen.kind(path) != FOLDER:
        return False
    return not any(os.path.exists(f"{path}/{marker}") for marker in _FOREIGN_MARKERS)


def _subfolders(workspace: Workspace, folder: str) -> list[str]:
    """Not hidden ones, and not links, which could lead in circles."""
    with os.scandir(workspace.path(folder)) as entries:
        names = sorted(e.name for e in entries if e.is_dir(follow_symlinks=False) and not e.name.startswith("."))
    folders = (join(folder, name) for name in names if not path_problem(name))
    return [folder for folder in folders if _is_source_folder(workspace, folder)]


def _matches(workspace: Workspace, package: str, pattern: str) -> Iterator[str]:
    from fnmatch import fnmatchcase

    if problem := path_problem(pattern):
        raise BuildtcError(f"{pattern!r} is not a glob pattern: {problem}.")
    parts = pattern.split("/")
    parts += ["*"] if parts[-1] == "**" else []
    workspace.seen.status(workspace.path(package))
    stack, visited = [(package, 0)], set()
    while stack:
        folder, matched = state = stack.pop()
        if state in visited or (folder != package and _build_file(workspace, folder)):
            continue
        visited.add(state)
        part = parts[matched]
        if part == "**":
            stack += [(folder, matched + 1), *((inner, matched) for inner in _subfolders(workspace, folder))]
            continue
        for name in os.listdir(workspace.path(folder)):
            # Only * and ? are wildcards, and they do not match the dot that hides a file.
            if fnmatchcase(name, part.replace("[", "[[]")) and (name[0] != "." or part[0] == "."):
                path = join(folder, name)
                if workspace.reports and workspace.path(path) in workspace.reports:
                    continue
                if matched == len(parts) - 1 and _kind(workspace, path) == FILE:
                    yield path
                elif matched < len(parts) - 1 and _is_source_folder(workspace, path):
                    stack.append((path, matched + 1))
