"""A checked rule, and the values that rules hand to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from buildtc.artifacts.blobs import Blob
from buildtc.errors import BuildtcError, UsageError
from buildtc.workspace.labels import Label, join, parse_label, path_problem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LABEL_ATTRIBUTES = ("src", "srcs", "targets", "scopes", "model", "data")


class Rule:
    def __init__(self, kind: str, package: str, attributes: Mapping[str, Any], line: str) -> None:
        self.kind, self.attributes, self.line = kind, attributes, line
        self.label = Label(package, attributes["name"])
        self.place = f"{line}: {self.label}"

    def error(self, message: object) -> BuildtcError:
        return BuildtcError(f"{self.place}: {message}")

    def parse(self, text: str) -> Label:
        try:
            return parse_label(text, self.label.package)
        except UsageError as error:
            raise self.error(error) from None

    def labels(self, attribute: str) -> list[Label]:
        value = self.attributes.get(attribute)
        return [self.parse(text) for text in ([value] if isinstance(value, str) else value or [])]

    def dependencies(self) -> list[Label]:
        return [label for attribute in _LABEL_ATTRIBUTES for label in self.labels(attribute)]

    def outputs(self) -> list[str]:
        """The paths that it takes up in buildtc-out."""
        if self.kind == "http_file":
            name = self.attributes["url"].partition("?")[0].partition("#")[0].rpartition("/")[2]
            return [join(self.label.path, "file" if path_problem(name) else name)]
        if self.kind == "genrule":
            return [join(self.label.package, out) for out in self.attributes["outs"]]
        return [self.label.path] if self.kind == "model" else []


class File:
    """A source file, or an output. `path` is where a genrule sees it."""

    def __init__(self, path: str, blob: Blob, executable: bool = False) -> None:
        self.path, self.blob, self.executable = path, blob, executable
        self.siblings: Mapping[str, File] | None = None  # For an output: all of its rule's, by path.


def outputs_of_one_rule(files: list[File]) -> list[File]:
    siblings = {file.path: file for file in files}
    for file in files:
        file.siblings = siblings
    return files


class Policy:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule


class Target:
    """`resolved` has its `kind`, the `machine` that planning sees, and the `codegen` that kernels see."""

    def __init__(
        self, name: str, resolved: Mapping[str, Any], rule: Rule, policy: Policy | None, precision: str | None
    ) -> None:
        self.name, self.resolved, self.rule, self.policy, self.precision = name, resolved, rule, policy, precision


class Artifact:
    """A built model: its files by path, the manifest among them; the targets that it has, by name; the names of
    those that `--target` left out; and the inputs of `import` that it was made from."""

    def __init__(
        self,
        files: Mapping[str, Blob],
        targets: Mapping[str, Target],
        omitted: Sequence[str],
        source: Mapping[str, Blob],
    ) -> None:
        self.files, self.targets, self.omitted, self.source = files, targets, omitted, source


class Test:
    def __init__(self, rule: Rule, artifact: Artifact, data: Sequence[File]) -> None:
        self.rule, self.artifact, self.data = rule, artifact, data


Product = list[File] | Policy | Target | Artifact | Test
Dependencies = Mapping[Label, Product]


def files_of(rule: Rule, label: Label, dependencies: Dependencies) -> list[File]:
    product = dependencies[label]
    if not isinstance(product, list):
        raise rule.error(f"{label} is not a file. Name a source file, a genrule or an http_file.")
    return product
