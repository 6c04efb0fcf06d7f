"""Parses the command line and runs one command. Exits 0 on success, 1 on a failure, and 2 on a wrong call."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` without its enums, which take 1 ms to make.
import argparse
import gc
import os
import sys

from buildtc.errors import BuildtcError, UsageError, describe

_INTERRUPTED = 130


def _formatter(prog: str) -> argparse.HelpFormatter:
    """With a width given, argparse does not import shutil to find the terminal's."""
    return argparse.HelpFormatter(prog, width=80)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "buildtc",
        description="Compile ONNX models to fast kernels, and only what changed.",
        formatter_class=_formatter,
    )
    parser.add_argument("--version", action="store_true", help="print buildtc's version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    build = commands.add_parser("build", help="build rules into buildtc-out", formatter_class=_formatter)
    build.add_argument("labels", nargs="+", metavar="LABEL", help="//package:name, :name, //package:all or //...")
    build.add_argument("--target", action="append", default=[], metavar="NAME", help="only this target; may repeat")
    build.add_argument("-j", "--jobs", type=_positive, metavar="N", help="worker processes (default: one per CPU)")
    build.add_argument("--json", action="store_true", help="print the outcome to stdout, as one line of JSON")

    init = commands.add_parser("init", help="write a workspace and a rule for each model", formatter_class=_formatter)
    init.add_argument("models", nargs="*", metavar="MODEL.onnx", help="ONNX files in or below this folder")

    commands.add_parser("devices", help="list what this machine can run, as BUILD lines", formatter_class=_formatter)
    return parser


def _run() -> None:
    parser = _parser()
    args = parser.parse_args()
    if args.version:
        from importlib.metadata import version

        print(f"buildtc {version('buildtc')}")
    elif args.command == "build":
        from buildtc.cli.build import build_command

        build_command(args.labels, args.target, args.jobs, args.json)
    elif args.command == "init":
        from buildtc.cli.init import init_command

        init_command(args.models)
    elif args.command == "devices":
        from buildtc.cli.devices import devices_command

        devices_command()
    else:
        parser.error("name a command. --help lists them")


def main() -> None:
    gc.disable()  # The process is short-lived, and what it makes it keeps.
    _signal.signal(_signal.SIGTERM, _signal.default_int_handler)  # As with Ctrl-C, stop the workers first.
    status = 0
    try:
        _run()
        sys.stdout.flush()
    except (BuildtcError, OSError, MemoryError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        status = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = _INTERRUPTED
    sys.stderr.flush()
    os._exit(status)  # Tearing the interpreter down would be a tenth of a build with nothing to do.
