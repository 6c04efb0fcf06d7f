"""The `genrule` rule: expands the command, and keys it by all that it is allowed to see."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

from buildtc import stages
from buildtc.engine.actions import ANYWHERE, SHARED, Action
from buildtc.engine.compiler import distributions, installed
from buildtc.engine.engine import Engine
from buildtc.errors import BuildtcError
from buildtc.rules.rule import Dependencies, File, Product, Rule, files_of, outputs_of_one_rule
from buildtc.workspace.labels import Label
from buildtc.workspace.root import SETTINGS_FILE, Workspace

# The interpreter's path reaches the command as a variable, so that where it is installed stays out of the key.
_PYTHON = '"$BUILDTC_PYTHON"'
_OWN_SECRETS = "BUILDTC_(REMOTE_(TOKEN|PASSWORD)|SIGNING_KEY)"
_CLOUD_SECRETS = "(AWS|AZURE|GOOGLE)_.*(KEY|TOKEN|SECRET).*"
_ASK_PYTHON = "import sys; print(repr(sys.version), *sys.path[1:], sep='\\n')"


async def build_genrule(workspace: Workspace, engine: Engine, rule: Rule, dependencies: Dependencies) -> Product:
    remote = rule.attributes["remote"]
    for name in rule.attributes["env"]:
        if re.fullmatch(_OWN_SECRETS, name) or (remote and re.fullmatch(_CLOUD_SECRETS, name)):
            raise rule.error(f"env names {name}, a credential, which would reach a key or an output. Take it out.")
    sources = {label: files_of(rule, label, dependencies) for label in rule.labels("srcs")}
    inputs = {file.path: file for files in sources.values() for file in files}
    command = _expand(rule, {label: [file.path for file in files] for label, files in sources.items()})
    python, installation = _python(workspace) if _PYTHON in command else (None, None)
    params = {
        "cmd": command,
        "outs": rule.outputs(),
        "executable": [path for path, file in inputs.items() if file.executable],
        "env": {name: os.fsencode(os.environ[name]) for name in rule.attributes["env"] if name in os.environ},
        "python packages": installation,
        **({"processor": os.uname().machine} if remote else {}),
    }
    blobs = {path: file.blob for path, file in inputs.items()}
    title, unkeyed = f"running {rule.label}", {"python": python and os.fsencode(python)}
    workspace.seen.variables.update(rule.attributes["env"])
    about = {"owner": str(rule.label), "names": {path: path for path in blobs}}
    action = Action(stages.GENRULE, params, blobs, place=rule.place, title=title, unkeyed=unkeyed, about=about)
    if remote:  # Only this machine has the interpreter that a setting names.
        action.reach = SHARED if python and workspace.python else ANYWHERE
    result = await engine.submit(action)
    return outputs_of_one_rule([File(path, result.outputs[path], path in result.value) for path in rule.outputs()])


def _expand(rule: Rule, sources: Mapping[Label, Sequence[str]]) -> str:
    """Every path is quoted as one shell word."""
    outs = rule.outputs()
    srcs = list(dict.fromkeys(path for paths in sources.values() for path in paths))
    located = {
        **sources,
        **{Label(rule.label.package, n): [p] for n, p in zip(rule.attributes["outs"], outs, strict=True)},
    }
    folder = rule.label.package or "."
    lists = {"SRCS": srcs, "OUTS": outs, "RULEDIR": [folder], "@": outs, "<": srcs}
    lists["@D"] = [os.path.dirname(outs[0]) or "."] if len(outs) == 1 else [folder]

    def replacement(match: re.Match[str]) -> str:
        name, _, argument = (match[1] or match[2]).partition(" ")
        if name in ("$", "PYTHON"):
            return "$" if name == "$" else _PYTHON
        if name in ("location", "locations"):
            label = rule.parse(argument.strip())
            if label not in located:
                raise rule.error(f"cmd uses {match[0]}, but {label} is not in srcs or outs. Add it to srcs.")
            paths = located[label]
        elif name in lists:
            paths = lists[name]
        else:
            known = "$@, $<, $(SRCS), $(OUTS), $(RULEDIR), $(@D), $(location X), $(locations X) and $(PYTHON)"
            raise rule.error(f"cmd uses {match[0]}, which is not one of {known}. Write $$ for the shell's $.")
        if name in ("@", "<", "location") and len(paths) != 1:
            raise rule.error(f"{match[0]} stands for {len(paths)} files. Use $(SRCS), $(OUTS) or $(locations X).")
        return " ".join(shlex.quote(f"./{path}" if path.startswith("-") else path) for path in paths)

    # A file's name may hold a pair of brackets, as in "model (1).onnx".
    return re.sub(r"\$(?:\(((?:[^()]|\([^()]*\))+)\)|(\w+|.?))", replacement, rule.attributes["cmd"])


def _python(workspace: Workspace) -> tuple[str, list[str]]:
    """The interpreter's path, and then its version and its installed packages."""
    if workspace.python is None:
        return sys.executable, [sys.version, *installed()]
    import shutil
    import subprocess

    workspace.seen.complete = False
    setting = os.path.expanduser(workspace.python)
    python = shutil.which(workspace.path(setting) if "/" in setting else setting)
    answer = python and subprocess.run([python, "-E", "-c", _ASK_PYTHON], capture_output=True, stdin=subprocess.DEVNULL)
    if not python or not answer or answer.returncode or not answer.stdout:
        raise BuildtcError(f"{SETTINGS_FILE}: genrule.python, {setting!r}, does not run. Name a Python 3 interpreter.")
    version, *folders = os.fsdecode(answer.stdout).splitlines()
    return python, [version, *distributions(tuple(folders))]
