"""Checks the attributes of a package's rules, and fills in their defaults."""

from __future__ import annotations

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from buildtc.artifacts.manifest import MANIFEST
from buildtc.errors import suggestion
from buildtc.stages.signature import Inputs, Outcome, Params
from buildtc.workspace.labels import ALL, path_problem

_MAX_NAME_BYTES = 200  # File names end at 255.


def _path(path: str) -> str:
    if problem := path_problem(path):
        raise ValueError(problem)
    return path


def _name(name: str) -> str:
    if "/" in name or name in (ALL, "*", "...", MANIFEST) or len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"a name has no '/', has at most {_MAX_NAME_BYTES} bytes, and is not {ALL!r} or {MANIFEST!r}")
    return _path(name)


def _url(url: str) -> str:
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ValueError("it must start with https:// or http:// and a host")
    return url


def _matching(pattern: str, meaning: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"it must be {meaning}")
        return text

    return AfterValidator(check)


_Size = Annotated[int, Field(gt=0)]
_Identifier = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]{0,200}", "a C identifier")]


class _Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    name: Annotated[str, AfterValidator(_name)]


class CpuTarget(_Rule):
    cpu: str = "host"
    triple: str | None = None


class HttpFile(_Rule):
    url: Annotated[str, AfterValidator(_url)]
    sha256: Annotated[str, _matching("[0-9a-fA-F]{64}", "64 hexadecimal digits"), AfterValidator(lambda s: s.lower())]
    hint: str = ""


class Genrule(_Rule):
    srcs: list[str] = []
    outs: Annotated[list[Annotated[str, AfterValidator(_path)]], Field(min_length=1)]
    cmd: Annotated[str, _matching("[^\0]*", "text with no NUL character")]
    env: list[_Identifier] = []


class Model(_Rule):
    src: str
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    dims: dict[str, _Size] = {}
    shapes: dict[str, list[_Size]] = {}
    mod_name: _Identifier | None = None


_RULES: dict[str, type[_Rule]] = {
    "cpu_target": CpuTarget,
    "http_file": HttpFile,
    "genrule": Genrule,
    "model": Model,
}


def run(params: Params, inputs: Inputs) -> Outcome:
    """The value has, for each declared (kind, attributes), its `attributes` or else its `problem`."""
    checked: list[dict[str, Any]] = []
    for kind, attributes in params["rules"]:
        try:
            checked.append({"attributes": _RULES[kind].model_validate(attributes).model_dump()})
        except ValidationError as error:
            # A misspelt attribute also makes the right one missing, so it is the one to report.
            first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            checked.append({"problem": _explain(_RULES[kind], first)})
    return checked, {}


def _explain(rule: type[_Rule], problem: Any) -> str:
    attribute, *inside = problem["loc"]
    if problem["type"] == "extra_forbidden":
        return f"unknown attribute {attribute!r}. {suggestion(attribute, list(rule.model_fields), 'attributes')}"
    if problem["type"] == "missing":
        return f"attribute {attribute!r} is required. Add it."
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{attribute}{''.join(f'[{step!r}]' for step in inside)} is {problem['input']!r:.80}, but {cause}."
