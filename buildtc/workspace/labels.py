"""Labels and patterns, spelled as in Bazel. A label that parses never names a path outside the workspace."""

from __future__ import annotations

from collections import namedtuple

from buildtc.errors import UsageError

OUT = "buildtc-out"
ALL = "all"


class Label(namedtuple("Label", ("package", "name"))):
    __slots__ = ()
    package: str
    name: str

    def __str__(self) -> str:
        return f"//{self.package}:{self.name}"

    @property
    def path(self) -> str:
        """Of a source file from the workspace root, and of an output from buildtc-out."""
        return join(self.package, self.name)


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def path_problem(path: str) -> str | None:
    """Why a package, a name or an output cannot be spelled this way."""
    if any(part in ("", ".", "..") for part in path.split("/")):
        return "it must be a relative path with no empty, '.' or '..' parts"
    if any(c in ":\\" or c < " " or "\ud800" <= c <= "\udfff" for c in path):
        return "it must be text with no ':', '\\' or control characters"
    return None


def parse_label(text: str, package: str) -> Label:
    """`//package:name`, `//package` for `//package:package`, or `:name` and `name` in the given package."""
    if text.startswith("//"):
        package, colon, name = text[2:].partition(":")
        name = name if colon else package.rpartition("/")[2]
    else:
        name = text.removeprefix(":")
    if problem := path_problem(name) or (package and path_problem(package)):
        raise UsageError(f"{text!r} is not a label: {problem}. A label looks like //package:name or :name.")
    return Label(package, name)


def parse_pattern(text: str, package: str) -> tuple[Label, bool]:
    """A label on the command line, and whether it reaches into the packages below. A name of ALL stands for
    every rule. Without `//` the pattern starts from the given package."""
    folder, colon, name = text.partition(":")
    folder = folder[2:] if folder.startswith("//") else join(package, folder)
    if folder.rpartition("/")[2] == "..." and name in ("", ALL, "*"):
        return parse_label(f"//{folder.removesuffix('...').removesuffix('/')}:{ALL}", ""), True
    if not colon:
        return parse_label(text, package), False
    return parse_label(f"//{folder}:{ALL if name == '*' else name}", ""), False
