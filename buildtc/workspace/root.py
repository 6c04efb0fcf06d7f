"""The workspace: the nearest folder with a buildtc.toml, and the settings in that file."""

from __future__ import annotations

import os
from io import BytesIO, TextIOWrapper

from buildtc.errors import BuildtcError, UsageError, suggestion
from buildtc.workspace.seen import Seen
from buildtc.workspace.sizes import parse_size

SETTINGS_FILE = "buildtc.toml"
_SETTINGS = ["cache.dir", "cache.max_size", "genrule.python"]
_SETTINGS += ["remote.cache", "remote.scheduler", "remote.timeout", "remote.trusted_keys"]
_NOT_SETTINGS = {"remote.upload": "--remote-upload", "remote.allow_http": "--remote-allow-http"}
_DEFAULT_CAP = "10GB"


def find_root(folder: str) -> str | None:
    while not os.path.isfile(os.path.join(folder, SETTINGS_FILE)):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return folder


def decode_text(path: str, content: bytes) -> str:
    try:
        return TextIOWrapper(BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BuildtcError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def default_cache() -> str:
    """Where the cache is when no setting moves it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get("BUILDTC_CACHE") or os.path.join(home, "buildtc"))


def cache_cap(setting: str | None = None) -> int:
    """The most bytes that the cache should keep."""
    if text := os.environ.get("BUILDTC_CACHE_MAX_SIZE"):
        return parse_size(text, "BUILDTC_CACHE_MAX_SIZE")
    return parse_size(setting or _DEFAULT_CAP, f"{SETTINGS_FILE}: cache.max_size")


class Workspace:
    """The workspace around the current folder. Each build has its own, for what it has `seen`."""

    def __init__(self, read_settings: bool = True) -> None:
        folder = os.getcwd()
        root = find_root(folder)
        if root is None:
            raise UsageError(
                f"{folder} is not in a workspace: there is no {SETTINGS_FILE} here or above. "
                f"Run `buildtc init MODEL.onnx`, or create an empty {SETTINGS_FILE}."
            )
        self.root = root
        self.current_package = folder[len(root) :].lstrip("/")
        self.cache = default_cache()
        self.max_size: str | None = None
        self.python: str | None = None
        self.remote: dict[str, object] = {}  # The [remote] table.
        self.reports: set[str] = set()  # The paths of files that this command writes, which no glob matches.
        self.seen = Seen()
        if read_settings:
            self.read_settings()

    def afresh(self) -> Workspace:
        """The same workspace, with nothing seen."""
        import copy

        fresh = copy.copy(self)
        fresh.seen = Seen()
        return fresh

    def read_settings(self) -> None:
        settings = _read_settings(self.root)
        self.cache = default_cache()
        if "cache.dir" in settings and not os.environ.get("BUILDTC_CACHE"):
            self.cache = self.path(os.path.expanduser(settings["cache.dir"]))
        self.max_size, self.python = settings.get("cache.max_size"), settings.get("genrule.python")
        self.remote = {name[len("remote.") :]: value for name, value in settings.items() if name.startswith("remote.")}

    def path(self, *parts: str) -> str:
        return os.path.normpath(os.path.join(self.root, *parts))


def _read_settings(root: str) -> dict[str, str]:
    with open(os.path.join(root, SETTINGS_FILE), "rb") as file:
        text = decode_text(SETTINGS_FILE, file.read())
    if all(line.lstrip()[:1] in ("", "#") for line in text.split("\n")):
        return {}  # Importing the parser would be a fifth of a build with nothing to do.
    import tomllib

    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BuildtcError(f"{SETTINGS_FILE}: this is not valid TOML: {error}.") from None
    settings: dict[str, str] = {}
    for table, entries in document.items():
        settings |= {f"{table}.{k}": v for k, v in entries.items()} if isinstance(entries, dict) else {table: entries}
    for name, value in settings.items():
        if name in _NOT_SETTINGS:
            raise BuildtcError(
                f"{SETTINGS_FILE}: {name} is not for a file to decide, since anyone may have written it. "
                f"Remove it, and pass {_NOT_SETTINGS[name]}."
            )
        if name not in _SETTINGS:
            raise BuildtcError(f"{SETTINGS_FILE}: unknown setting {name!r}. {suggestion(name, _SETTINGS, 'settings')}")
        if name == "cache.max_size":
            settings[name] = str(value)
        elif name in ("remote.cache", "remote.scheduler") and not isinstance(value, str):
            raise BuildtcError(f"{SETTINGS_FILE}: {name} is not text. Give it one address, in quotes.")
        elif name.startswith("remote."):
            continue  # They are checked where they are used.
        elif not isinstance(value, str) or not value or "\0" in value:
            raise BuildtcError(f"{SETTINGS_FILE}: {name} is {value!r}. Give it a path, in quotes.")
    return settings
