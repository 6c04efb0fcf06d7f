"""One build as the command line asks for it: the engine, the tests, and the records and reports that it leaves."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable, Sequence

from buildtc.cache.store import Store
from buildtc.cli.outcome import Outcome
from buildtc.cli.progress import Progress
from buildtc.cli.stores import remotes_of
from buildtc.engine.engine import CACHED, RUN, Engine
from buildtc.errors import BuildtcError
from buildtc.rules import history, receipts
from buildtc.rules.build import MODEL_STAGES, Built, build
from buildtc.rules.graph import Graph, Patterns, load_graph
from buildtc.rules.model_test import run_tests
from buildtc.rules.outputs import Published
from buildtc.stages import CHECK
from buildtc.workspace.root import Workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from buildtc.engine.executor import Executor


def job_count(args: Namespace) -> int:
    return getattr(args, "jobs", None) or len(os.sched_getaffinity(0))


def graph_of(workspace: Workspace, store: Store, patterns: Patterns, only: Sequence[str]) -> Graph:
    engine = Engine(store, job_count(Namespace()), lambda *_: None)
    graph: Graph = engine.build(lambda: load_graph(workspace, engine, patterns, only))
    return graph


class Session:
    """`check` is called as the build goes, and with True before anything is published. It may raise to end it."""

    def __init__(
        self,
        args: Namespace,
        workspace: Workspace,
        store: Store,
        outcome: Outcome,
        executor: Executor | None = None,
        check: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self._args, self._workspace, self._outcome, self._check = args, workspace, outcome, check
        self._bar = Progress()
        modes = {mode: getattr(args, mode) for mode in ("keep_going", "verify", "dry_run")}
        remotes, expected = remotes_of(workspace, args), (CHECK, *MODEL_STAGES)
        self._engine = Engine(
            store, job_count(args), self._progress, executor, remotes=remotes, expected=expected, **modes
        )
        self._receipt_for: Patterns | None = None

    def run(self, patterns: Patterns) -> None:
        """Fills in the outcome."""
        engine, outcome = self._engine, self._outcome
        if reporting := self._args.trace or self._args.junit:
            from buildtc.cli import reports

            reports.hide_reports(self._args, self._workspace)
        try:
            with self._bar:
                built = engine.build(lambda: self._goal(patterns))
            self._receipt_for = patterns if built.graph.loaded >= receipts.MIN_RULES else None
        except (BuildtcError, OSError, MemoryError) as error:
            outcome.errors.append(error)
        outcome.errors[:0] = [error for error in engine.errors if error not in outcome.errors]
        outcome.sources, outcome.warnings = engine.sources, engine.warnings
        for step in engine.steps.values():
            if step.outcome in (RUN, CACHED):
                outcome.actions[step.action.stage.name][step.outcome] += 1
        if engine.dry_run:
            from buildtc.rules.reasons import explain

            records = history.of_build(self._workspace, engine).items()
            entries = ({"label": owner, **entry} for owner, record in records for entry in explain(owner, record))
            outcome.would_run = [entry for entry in entries if entry[RUN]]
        elif engine.store.below and any(step.runs for step in engine.steps.values()) and not outcome.errors:
            place = engine.store.obstacle
            cause = f"cannot be written until you remove {place}" if place else "is read-only"
            outcome.notes.append(f"the cache {engine.store.below} {cause}, so it keeps nothing of this build.")
        if reporting:
            reports.write_reports(self._args, outcome, self._workspace, engine)

    def record(self) -> None:
        """For `explain`, and for the next build."""
        engine, outcome = self._engine, self._outcome
        if not engine.dry_run:
            history.remember(self._workspace, engine)
        idle = all(step.outcome == CACHED for step in engine.steps.values())
        if self._receipt_for and idle and outcome.ok and not self._args.test and not engine.dry_run:
            request = receipts.request(self._receipt_for, self._args.target, engine.remotes)
            receipts.issue(self._workspace, engine, request, [outcome.actions, outcome.outputs])

    async def _goal(self, patterns: Patterns) -> Built:
        built = await build(self._workspace, self._engine, patterns, self._args.target, lambda: self._check(True))
        self._outcome.outputs = {str(label): _output(published) for label, published in built.published.items()}
        if self._args.test:
            self._engine.keep_going, errors = True, list(self._engine.errors)  # One test's crash is only its failure.
            self._outcome.tests = await run_tests(self._engine, built.products)
            self._engine.errors = errors
            if not self._outcome.tests and not errors:
                raise BuildtcError(
                    f"{' '.join(self._args.labels)} names no model_test. Name one, or add "
                    'model_test(name = "net_test", model = ":net") to a BUILD file.'
                )
        return built

    def _progress(self, finished: int, known: int, running: Sequence[str]) -> None:
        self._check(False)
        self._bar.update(finished, known, running)


def _output(published: Published) -> dict[str, object]:
    files = [{"path": path, "digest": f"sha256:{blob.digest}"} for path, blob in published.files]
    output: dict[str, object] = {**files[0], "files": files} if len(files) > 1 else {**files[0]}
    if published.artifact and published.artifact.omitted:
        output["omitted"] = published.artifact.omitted
    return output
