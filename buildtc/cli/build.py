"""`buildtc build`: runs one build, and reports it to people on stderr and to programs on stdout."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping, Sequence

from buildtc.cache.store import Store
from buildtc.cli.progress import Progress
from buildtc.engine.engine import Engine
from buildtc.errors import BuildtcError, describe
from buildtc.rules.build import build
from buildtc.rules.outputs import Published
from buildtc.stages import STAGES
from buildtc.workspace.labels import Label, parse_pattern
from buildtc.workspace.root import Workspace


def build_command(labels: Sequence[str], only: Sequence[str], jobs: int | None, as_json: bool) -> None:
    started = time.perf_counter()
    engine = None
    try:
        workspace = Workspace()
        patterns = [parse_pattern(label, workspace.current_package) for label in labels]
        with Progress() as progress:
            engine = running = Engine(Store(workspace.cache), jobs or len(os.sched_getaffinity(0)), progress.update)
            published = engine.build(lambda: build(workspace, running, patterns, only))
    except (BuildtcError, OSError, MemoryError) as error:
        if as_json:
            _print_json(time.perf_counter() - started, _counts(engine), {}, describe(error))
        raise
    seconds, counts = time.perf_counter() - started, _counts(engine)
    for label, outputs in published.items():
        if outputs.artifact and outputs.artifact.omitted:
            lacking = ", ".join(outputs.artifact.omitted)
            print(
                f"note: {label} now lacks the targets {lacking}. Build without --target to have them.", file=sys.stderr
            )
    if as_json:
        _print_json(seconds, counts, published, None)
        return
    for label, outputs in published.items():
        print(
            f"{label} -> {', '.join(os.path.relpath(workspace.path(path)) for path, _ in outputs.files)}",
            file=sys.stderr,
        )
    run, cached = (sum(count[outcome] for count in counts.values()) for outcome in ("run", "cached"))
    print(f"Built in {seconds:.2f} s: {run} action{'s' * (run != 1)} run, {cached} cached.", file=sys.stderr)


def _counts(engine: Engine | None) -> dict[str, dict[str, int]]:
    counts = {stage.name: {"run": 0, "cached": 0} for stage in STAGES}
    for stage, outcome in engine.outcomes.values() if engine else ():
        counts[stage][outcome] += 1
    return counts


def _print_json(seconds: float, counts: object, published: Mapping[Label, Published], error: str | None) -> None:
    import json

    outputs: dict[str, dict[str, object]] = {}
    for label, result in published.items():
        entries = [{"path": path, "digest": f"sha256:{blob.digest}"} for path, blob in result.files]
        outputs[str(label)] = {**entries[0], "files": entries} if len(entries) > 1 else {**entries[0]}
        if result.artifact and result.artifact.omitted:
            outputs[str(label)]["omitted"] = result.artifact.omitted
    report = {"ok": error is None, "seconds": round(seconds, 3), "actions": counts, "outputs": outputs}
    print(json.dumps(report if error is None else {**report, "error": error}), flush=True)
