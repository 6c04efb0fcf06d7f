"""A build's timeline in the Chrome trace format, which Perfetto opens: one track for the build, and one a worker."""

from __future__ import annotations

import json
import time

from buildtc.engine.actions import ANYWHERE
from buildtc.engine.engine import CACHED, Engine
from buildtc.stages import BUNDLE, KERNEL, PLAN


def trace_json(engine: Engine) -> bytes:
    tracks = {"buildtc": 0}

    def span(name: str, category: str, lane: str, start_ns: int, end_ns: int, **details: object) -> dict[str, object]:
        times = {"ts": (start_ns - engine.started_ns) / 1e3, "dur": (end_ns - start_ns) / 1e3}
        track = tracks.setdefault(lane, len(tracks))
        return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": track, **times, "args": details}

    cached = sum(step.outcome == CACHED for step in engine.steps.values())
    events = [span("build", "build", "buildtc", engine.started_ns, time.time_ns(), cached=cached)]
    needs = _needs(engine)
    for step in engine.steps.values():
        title, stage = step.action.title, step.action.stage.name
        details: dict[str, object] = {"key": step.key, "outcome": step.outcome, "needs": needs[step.key]}
        details |= {"travels": step.action.reach == ANYWHERE}
        for run in step.runs:
            events.append(span(title, stage, run.lane, run.start_ns, run.end_ns, **details))
    for lane, track in tracks.items():
        events.append({"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "ts": 0, "args": {"name": lane}})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()


def _needs(engine: Engine) -> dict[str, list[str]]:
    """For each action, those that made its inputs, the files that it bundles, or the plan that it is a kernel of."""
    makers: dict[object, str] = {}
    needs: dict[str, list[str]] = {}
    for action, step in engine.log:
        owner = (action.about["owner"], action.about.get("target"))
        used: list[object] = [*action.inputs.values(), *([owner] if action.stage is KERNEL else [])]
        used += action.params["files"].values() if action.stage is BUNDLE else ()
        needs.setdefault(step.key, sorted({makers[thing] for thing in used if thing in makers}))
        for made in [
            *(step.result.outputs.values() if step.result else ()),
            *([owner] if action.stage is PLAN else []),
        ]:
            makers.setdefault(made, step.key)
    return needs
