"""`buildtc build` and `buildtc test`."""

from __future__ import annotations

from argparse import Namespace

from buildtc.cli.outcome import Outcome
from buildtc.cli.stores import OpenStore, remotes_of, tidy
from buildtc.errors import BuildtcError, UsageError
from buildtc.rules import receipts
from buildtc.workspace.labels import parse_pattern
from buildtc.workspace.root import Workspace, cache_cap


def build_command(args: Namespace) -> int:
    outcome = Outcome()
    try:
        if args.junit:
            from buildtc.cli import reports

            reports.void_junit(args.junit)
        workspace = Workspace()
        patterns = [parse_pattern(label, workspace.current_package) for label in args.labels]
        cache_cap(workspace.max_size)
        if args.dry_run and args.verify:
            raise UsageError("--verify runs everything, and --dry-run nothing. Leave one out.")
        remotes = remotes_of(workspace, args)
        opened = OpenStore(workspace, scratch=args.dry_run)
    except (BuildtcError, OSError) as error:
        outcome.errors.append(error)
        if args.junit:
            reports.write_reports(args, outcome)
        outcome.report(None, args.json)
        return 2 if isinstance(error, UsageError) else 1
    with opened as store:
        plain = not (args.test or args.verify or args.dry_run or args.trace or (remotes and remotes.upload))
        if plain and (receipt := receipts.redeem(workspace, store, receipts.request(patterns, args.target, remotes))):
            outcome.actions, outcome.outputs = receipt
        else:
            from buildtc.cli.session import Session

            session = Session(args, workspace, store, outcome)
            session.run(patterns)
            session.record()
        outcome.report(workspace, args.json)
        tidy(workspace, store, outcome.started_ns)
    return 0 if outcome.ok else 1


def test_command(args: Namespace) -> int:
    args.test = True
    return build_command(args)
