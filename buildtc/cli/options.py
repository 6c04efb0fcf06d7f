"""The command line's grammar. Only the command that is called is spelled out, since each costs a no-op build time."""

from __future__ import annotations

import argparse
from collections.abc import Callable

_Add = Callable[..., argparse.Action]


def _formatter(prog: str) -> argparse.HelpFormatter:
    """With a width given, argparse does not import shutil to find the terminal's."""
    return argparse.HelpFormatter(prog, width=80)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _complete_label(prefix: str, **_: object) -> list[str]:
    from buildtc.cli.completion import labels_starting

    return labels_starting(prefix)


def _labels(add: _Add, count: str | int = "+") -> None:
    labels = add("labels", nargs=count, metavar="LABEL", help="//package:name, :name, //package:all or //...")
    labels.completer = _complete_label  # type: ignore[attr-defined]
    add("--target", action="append", default=[], metavar="NAME", help="only this target; may repeat")


def _reading_remote(add: _Add) -> None:
    add("--remote-cache", metavar="URL", help="a team's cache: https://, s3://, gs://, az:// or a folder; '' for none")
    add("--remote-allow-http", action="store_true", help="allow a connection without TLS beyond this machine")
    add("--remote-timeout", metavar="SECONDS", help="the longest wait for an answer (default: 10)")


def _remotes(add: _Add) -> None:
    _reading_remote(add)
    add("--remote-upload", action="store_true", help="also write results to the remote cache")
    add("--scheduler", metavar="ADDRESS", help="run actions on this Dask cluster; '' for none")


def _building(add: _Add, count: str | int = "+") -> None:
    _labels(add, count)
    add("-j", "--jobs", type=_positive, metavar="N", help="worker processes (default: one per CPU)")
    add("-k", "--keep-going", action="store_true", help="build all that does not need what failed")
    add("--json", action="store_true", help="print the outcome to stdout, as one line of JSON")
    add("--trace", metavar="FILE", help="write a timeline for ui.perfetto.dev")
    _remotes(add)


def _build(add: _Add) -> None:
    _building(add)
    add("-n", "--dry-run", action="store_true", help="say what would run and why, and change nothing")
    add("--verify", action="store_true", help="redo every action, and fail on any difference")


def _test(add: _Add) -> None:
    _building(add)
    add("--junit", "--junit-xml", metavar="FILE", help="write the results as JUnit XML")


def _watch(add: _Add) -> None:
    _test(add)
    add("--test", action="store_true", help="run the tests after each build")
    add("--poll", action="store_true", help="look for changes by polling, as Docker mounts and NFS need")


def _export(add: _Add) -> None:
    _building(add, 1)
    add("-o", "--output", required=True, metavar="FILE", help="the archive to write, a tar file")


def _running(add: _Add) -> None:
    model = add("model", metavar="LABEL|PATH", help="a model, which is built first; or a folder, archive or digest")
    model.completer = _complete_label  # type: ignore[attr-defined]
    add("--target", action="append", default=[], metavar="NAME", help="only this target")
    add("-i", "--input", action="append", default=[], metavar="NAME=FILE", help="an .npy, or an .npz of inputs")
    add("--dim", action="append", default=[], metavar="NAME=N", help="a run-time dimension (default: its bound)")
    add("--threads", type=_positive, metavar="N", help="on the CPU (default: one per core)")
    add("--device", type=_whole, metavar="N", help="a GPU's number, from `buildtc devices`")
    add("--json", action="store_true", help="print JSON")
    _remotes(add)


def _run(add: _Add) -> None:
    _running(add)
    add("--random", action="store_true", help="seeded noise for each input that has no file")
    where = "write the outputs to an .npz or a folder, or one with NAME=FILE.npy"
    add("-o", "--output", action="append", default=[], metavar="PATH", help=where)


def _timing(add: _Add, seconds: float) -> None:
    _running(add)
    add("--seconds", type=_seconds, default=seconds, metavar="S", help=f"time for this long (default: {seconds})")
    add("--runs", type=_positive, metavar="N", help="time this many runs instead")


def _bench(add: _Add) -> None:
    _timing(add, 1)
    add("--profile", action="store_true", help="also each kernel's time and GFLOP/s, against the measured peak")


def _inspect(add: _Add) -> None:
    _timing(add, 0.3)
    add("--kernel", metavar="NAME", help="print a kernel's code: by its name, an ONNX node in it, or its step")
    add("--emit", choices=("ir", "llvm", "asm", "ptx", "opencl"), help="only this form of the kernel")
    add("--html", nargs="?", const="", metavar="FILE", help="time the model, and write a page (default: NAME.html)")


def _fetch(add: _Add) -> None:
    add("digest", metavar="sha256:...", help="the artifact's digest, from `build --json`")
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    _reading_remote(add)


def _keygen(add: _Add) -> None:
    add("-o", "--output", required=True, metavar="FILE", help="the private key's new file")


def _explain(add: _Add) -> None:
    _labels(add)
    add("--json", action="store_true", help="print JSON")


def _query(add: _Add) -> None:
    _labels(add, "*")
    add("--deps", action="store_true", help="also all that they need, as deps(LABEL) does")
    add("--rdeps", action="store_true", help="also all that needs them, as rdeps(LABEL) does")
    add("--output", "--format", choices=("text", "json", "dot"), default="text")
    add("--json", action="store_const", dest="output", const="json", help="the same as --output json")


def _cache(add: _Add) -> None:
    add("action", choices=("stats", "verify", "gc"))
    add("--max-size", metavar="SIZE", help="the cap, such as 2GB, in place of the setting")
    add("--json", action="store_true", help="print JSON")


def _init(add: _Add) -> None:
    add("models", nargs="*", metavar="MODEL.onnx", help="ONNX files in or below this folder")


def _completion(add: _Add) -> None:
    add("shell", choices=("bash", "zsh", "fish"))


# Each command's module in this package, its summary, and its options.
COMMANDS: dict[str, tuple[str, str, Callable[[_Add], None]]] = {
    "build": ("build", "build rules into buildtc-out", _build),
    "test": ("build", "build, and run model_test rules", _test),
    "watch": ("watch", "build whenever an input changes, and then run what follows --", _watch),
    "run": ("run", "run a model once, and summarise or write its outputs", _run),
    "bench": ("bench", "time a model, and each of its kernels", _bench),
    "inspect": ("inspect", "show what an artifact holds, or a kernel's code", _inspect),
    "export": ("export", "build a model, and write it as one archive that load opens", _export),
    "fetch": ("fetch", "bring a pinned artifact from the remote cache to a folder", _fetch),
    "keygen": ("keygen", "make a key that signs entries of the remote cache", _keygen),
    "explain": ("explain", "say why each action of the last build ran", _explain),
    "query": ("query", "list rules, what they need, or what needs them", _query),
    "clean": ("cache", "remove buildtc-out, and keep the cache", lambda _: None),
    "cache": ("cache", "count, check or trim the cache", _cache),
    "init": ("init", "write a workspace and a rule for each model", _init),
    "devices": ("devices", "list what this machine can run, as BUILD lines", lambda _: None),
    "completion": ("completion", "print the script that completes commands and labels in a shell", _completion),
}


def make_parser(called: str | None = None) -> argparse.ArgumentParser:
    description = "Compile ONNX models to fast kernels, and only what changed."
    parser = argparse.ArgumentParser("buildtc", description=description, formatter_class=_formatter)
    parser.add_argument("--version", action="store_true", help="print buildtc's version")
    parser.set_defaults(dry_run=False, verify=False, test=False, junit=None, keep_going=False, trace=None)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, summary, options) in COMMANDS.items():
        if name == called or called not in COMMANDS:
            options(
                commands.add_parser(name, help=summary, description=summary, formatter_class=_formatter).add_argument
            )
    return parser
