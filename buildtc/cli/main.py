"""Runs one command. Exits 0 on success, 1 on a failure, and 2 on a wrong call."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` without its enums, which take 1 ms to make.
import gc
import os
import sys

from buildtc.cli.options import COMMANDS, make_parser
from buildtc.errors import BuildtcError, UsageError, describe

_INTERRUPTED, _BROKEN_PIPE = 130, 141


def _run(words: list[str]) -> int:
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(make_parser(), always_complete_options=False)
    split = words.index("--") if words[:1] == ["watch"] and "--" in words else len(words)
    parser = make_parser(words[0] if words else None)
    args = parser.parse_args(words[:split])
    args.then = words[split + 1 :]
    if args.version:
        from importlib.metadata import version

        print(f"buildtc {version('buildtc')}")
        return 0
    if args.command is None:
        parser.error("name a command. --help lists them")
    name = f"{args.command}_command"
    command = getattr(__import__(f"buildtc.cli.{COMMANDS[args.command][0]}", fromlist=[name]), name)
    return command(args) or 0


def main() -> None:
    gc.disable()  # The process is short-lived, and what it makes it keeps.
    _signal.signal(_signal.SIGTERM, _signal.default_int_handler)  # As with Ctrl-C, stop the workers first.
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        status = _BROKEN_PIPE  # The reader has all that it wants.
    except (BuildtcError, OSError, MemoryError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        status = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = _INTERRUPTED
    sys.stderr.flush()
    os._exit(status)  # Tearing the interpreter down would be a tenth of a build with nothing to do.
