"""Checks the attributes of a package's rules, and fills in their defaults."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from buildtc.artifacts.manifest import MANIFEST
from buildtc.artifacts.scopes import GLOBAL, TEXTURE, TEXTURES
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


def _extent(extent: object) -> object:
    size = extent["up_to"] if isinstance(extent, dict) and list(extent) == ["up_to"] else extent
    least = int(size is not extent)
    if type(size) is not int:
        raise ValueError("it should be a valid integer, or up_to(one)")
    if size < least:
        raise ValueError(f"it must be {least} or more")
    return extent


_Extent = Annotated[Any, AfterValidator(_extent)]
_Size = Annotated[int, Field(gt=0)]
_Identifier = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]{0,200}", "a C identifier")]
_Loads = dict[Literal["lhs", "rhs"], Literal["main_flow_only", "load_flow_only"]]
_SCOPES = (GLOBAL, TEXTURE, *TEXTURES)
_Scope = Annotated[str, _matching("|".join(map(re.escape, _SCOPES)), f"one of {', '.join(_SCOPES)}")]


class _Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    name: Annotated[str, AfterValidator(_name)]


class _Precise(_Rule):
    precision: Literal["bfloat16", "float16", "float32"] | None = None


class CpuTarget(_Precise):
    cpu: str = "host"
    triple: str | None = None


class PtxTarget(_Precise):
    sm: str
    ptx: Annotated[str, _matching(r"[0-9]{1,2}\.[0-9]", 'a version, such as "7.0"')] | None = None
    cubin: bool = False
    loads: _Loads = {}


class OpenclTarget(_Precise):
    device: str | None = None
    options: Annotated[str, _matching("[ -~]*", "one line of ASCII")] = ""
    scopes: str | None = None
    loads: _Loads = {}
    max_image_size: _Size = 8192
    max_work_group_size: _Size = 128
    local_memory: Annotated[int, Field(ge=0)] = 16384
    plane_size: Literal[1, 2, 4, 8, 16, 32, 64, 128] = 32


class ScopePolicy(_Rule):
    activations: _Scope = GLOBAL
    weights: _Scope = GLOBAL
    overrides: dict[str, _Scope] = {}


class HttpFile(_Rule):
    url: Annotated[str, AfterValidator(_url)]
    sha256: Annotated[str, _matching("[0-9a-fA-F]{64}", "64 hexadecimal digits"), AfterValidator(lambda s: s.lower())]
    hint: str = ""


class Genrule(_Rule):
    srcs: list[str] = []
    outs: Annotated[list[Annotated[str, AfterValidator(_path)]], Field(min_length=1)]
    cmd: Annotated[str, _matching("[^\0]*", "text with no NUL character")]
    env: list[_Identifier] = []
    remote: bool = False


class Model(_Precise):
    src: str
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    dims: dict[str, _Extent] = {}
    shapes: dict[str, list[_Extent]] = {}
    scopes: str | None = None
    mod_name: _Identifier | None = None


class ModelTest(_Rule):
    model: str
    data: list[str] = []
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


_RULES: dict[str, type[_Rule]] = {
    "cpu_target": CpuTarget,
    "ptx_target": PtxTarget,
    "opencl_target": OpenclTarget,
    "scope_policy": ScopePolicy,
    "http_file": HttpFile,
    "genrule": Genrule,
    "model": Model,
    "model_test": ModelTest,
}


def run(params: Params, inputs: Inputs) -> Outcome:
    """The value has, for each declared (kind, attributes), its `attributes` or else its `problem`."""
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # They are in no key, and looking for them reads every package.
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
