"""Puts the page together: a view of each target, and the last build."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files

from buildtc.artifacts.manifest import WEIGHTS
from buildtc.cli.bench import rate, share
from buildtc.cli.page.charts import kernel_times, memory_plan, timeline
from buildtc.cli.page.graph import fused_graph
from buildtc.cli.page.markup import Markup, tag
from buildtc.cli.survey import Record, settings
from buildtc.cli.text import duration, tensor_type
from buildtc.workspace.sizes import spell_size


def document(record: Record, timings: list[Record], builds: Mapping[str, Record]) -> str:
    style, script = (Markup(files(__package__).joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    )
    build = timeline(record["artifact"], builds)
    tabs = [tag("button", target["name"], type="button") for target in record["targets"]]
    tabs += [tag("span", f"{name} was left out by --target") for name in record["omitted"]]
    header = tag("header", tag("h1", record["artifact"]), tag("nav", tabs), tag("code", record["digest"]))
    views = [_view(target, timing, build) for target, timing in zip(record["targets"], timings, strict=True)]
    title = tag("title", f"{record['artifact']} - buildtc")
    page = tag("html", tag("head", head, title, tag("style", style)), tag("body", header, views, tag("script", script)))
    return f"<!doctype html>\n{page}\n"


def _view(target: Record, timing: Record, build: Markup) -> Markup:
    facts: dict[str, list[str]] = {f"Target {target['name']}": [settings(target)]}
    for title in ("Inputs", "Outputs"):
        ports = target[title.lower()]
        facts[title] = [f"{port['name']}: {tensor_type(port['dtype'], port['run_time_shape'])}" for port in ports]
    facts["Guards"] = [f"1 <= {each['name']} <= {each['bound']}" for each in target["dimensions"]]
    facts["Guards"] += [guard["condition"] for guard in target["guards"]]
    facts["Weights"] = [spell_size(target["files"][WEIGHTS])]
    if "skipped" not in timing:
        facts["Median latency"] = [duration(timing["latency_ms"]["p50"] / 1e3)]
        facts["GFLOP/s"] = [f"{rate(timing)}, {share(timing['gflops'], timing['peak_gflops'])} of peak"]
    tiles = [tag("div", tag("dt", name), [tag("dd", line) for line in lines]) for name, lines in facts.items() if lines]
    charts = tag("div.charts", memory_plan(target), kernel_times(timing), build)
    return tag("main", tag("dl", tiles), tag("div.columns", fused_graph(target, timing), charts))
