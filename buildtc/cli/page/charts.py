"""The page's charts: the memory plan, the time of each kernel, and the last build."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import accumulate
from math import floor, log10

from buildtc.cli.bench import conditions, rate, share
from buildtc.cli.page.markup import Markup, legend, panel, scope_class, tag
from buildtc.cli.survey import Record, operators
from buildtc.cli.text import counted, duration, figure, tensor_type
from buildtc.engine.engine import CACHED, FAILED, RUN
from buildtc.stages import STAGES
from buildtc.workspace.sizes import spell_size

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 68, 24, 8, 22
_SLOWEST_SHOWN = 3
_LANE_HEIGHT = 20
_STAGE_COLOURS = {"kernel": 0, "import": 1, "plan": 2, "pack": 3, "link": 4}


class _Plot:
    """Boxes, placed in the data's own units, with y upwards."""

    def __init__(self, height: int, x_end: float, y_end: float) -> None:
        self._height, self._x_end, self._y_end = height, x_end or 1, y_end or 1
        self._parts: list[Markup] = []

    def x_axis(self, spell: Callable[[float], str], least: float = 0) -> None:
        for value in _ticks(self._x_end, 8, least):
            self._parts.append(tag("text", spell(value), x=self._x(value), y=self._y(0) + 15, text_anchor="middle"))

    def y_axis(self, spell: Callable[[float], str], least: float = 0) -> None:
        for value in _ticks(self._y_end, 5, least):
            y = self._y(value)
            self._parts.append(tag("line.grid", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y))
            self.y_label(value, spell(value) if value else "0")

    def y_label(self, value: float, text: str) -> None:
        self._parts.append(tag("text", text, x=_LEFT - 8, y=self._y(value) + 4, text_anchor="end"))

    def box(
        self, colour: str, x: tuple[float, float], y: tuple[float, float], tip: str, step: int | None = None
    ) -> None:
        width, height = max(0.6, self._x(x[1]) - self._x(x[0])), max(0.6, self._y(y[0]) - self._y(y[1]))
        place = {"x": self._x(x[0]), "y": self._y(y[0]) - height, "width": width, "height": height}
        self._parts.append(tag(f"rect.{colour}", tag("title", tip), **place, data_step=step))

    def svg(self, label: str) -> Markup:
        size = f"0 0 {_WIDTH} {_TOP + self._height + _BOTTOM}"
        return tag("svg.chart", self._parts, viewBox=size, role="img", aria_label=label)

    def _x(self, value: float) -> float:
        return _LEFT + value / self._x_end * (_WIDTH - _LEFT - _RIGHT)

    def _y(self, value: float) -> float:
        return _TOP + (1 - value / self._y_end) * self._height


def _ticks(end: float, most: int, least: float) -> list[float]:
    unit = 10.0 ** floor(log10(end / most))
    gap = max(least, next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * most >= end))
    return [gap * number for number in range(int(end / gap) + 1)]


def _step_label(value: float) -> str:
    return f"{value:.0f}" if value else "step 0"


def memory_plan(target: Record) -> Markup:
    steps, size = len(target["kernels"]), target["workspace_pools"][0]["shape"][0]
    tensors = [tensor for tensor in target["tensors"] if tensor["place"] == "workspace"]
    if not tensors:
        return panel("memory", "Memory plan", "No workspace: every kernel writes an output.")
    plot, changes = _Plot(130, steps, size), [0] * (steps + 1)
    plot.x_axis(_step_label, least=1)
    plot.y_axis(lambda value: spell_size(int(value)), least=1)
    for tensor in tensors:
        start, offset, length = tensor["written_by"], tensor["byte_offset"], tensor["bytes"]
        end = max([start, *tensor["read_by"]]) + 1
        changes[start] += length
        changes[end] -= length
        tip = f"{tensor['name']}: {tensor_type(tensor['dtype'], tensor['shape'])}, {spell_size(length)}"
        tip += f" at offset {offset}, steps {start} to {end - 1}, {tensor['scope']}"
        plot.box(scope_class(tensor["scope"]), (start, end), (offset, offset + length), tip, start)
    total = spell_size(sum(tensor["bytes"] for tensor in tensors))
    summary = f"Lifetime against offset. {counted(len(tensors), 'tensor')} of {total} share a workspace of "
    summary += f"{spell_size(size)}, and at most {spell_size(max(accumulate(changes)))} is live at once."
    return panel("memory", "Memory plan", summary, plot.svg("Each tensor's lifetime against its offset"))


def kernel_times(timing: Record) -> Markup:
    title = "Time per kernel"
    if "skipped" in timing:
        return panel("times", title, f"Not timed: {timing['skipped']}")
    kernels, peak = timing["kernels"], timing["peak_gflops"]
    total, plot = sum(kernel["ms"] for kernel in kernels), _Plot(110, len(kernels), max(k["ms"] for k in kernels))
    plot.x_axis(_step_label, least=1)
    plot.y_axis(lambda milliseconds: duration(milliseconds / 1e3))
    for kernel in kernels:
        step, span = kernel["step"], (kernel["step"] + 0.08, kernel["step"] + 0.92)
        tip = f"{kernel['onnx_nodes'][0]} ({operators(kernel)}): {duration(kernel['ms'] / 1e3)}, "
        tip += f"{rate(kernel)} GFLOP/s, {share(kernel['gflops'], peak)} of peak"
        plot.box("measured", span, (0, kernel["ms"]), tip, step)
        if kernel["flops"]:
            plot.box("ideal", span, (0, min(kernel["ms"], kernel["flops"] / peak / 1e6)), tip, step)
    rows = [tag("tr", [tag("th", head) for head in ("Slowest", "Step", "Time", "Share", "GFLOP/s", "Of peak")])]
    for kernel in sorted(kernels, key=lambda kernel: -kernel["ms"])[:_SLOWEST_SHOWN]:
        cells = [kernel["onnx_nodes"][0], kernel["step"], duration(kernel["ms"] / 1e3), share(kernel["ms"], total)]
        cells += [rate(kernel), share(kernel["gflops"], peak)]
        rows.append(tag("tr", [tag("td", cell) for cell in cells], data_step=kernel["step"]))
    key = legend([("measured", "measured"), ("ideal", "its arithmetic at peak")])
    summary = f"{duration(total / 1e3)} in all ({conditions(timing)}). "
    summary += f"This machine's measured peak is {figure(peak)} GFLOP/s."
    return panel("times", title, summary, key, plot.svg("Each kernel's time"), tag("table", rows))


def timeline(label: str, builds: Mapping[str, Record]) -> Markup:
    """A rule that the model needs counts only where it was part of the same build, or was not run."""
    title = "Last build"
    if label not in builds:
        return panel("timeline", title, "No timeline: that is kept for a label, in the cache that built it.")
    started = builds[label].get("started_ns", 0)
    counts: dict[str, list[int]] = {stage.name: [0, 0] for stage in STAGES}
    runs = {}
    for record in builds.values():
        for slot in record["last"].values():
            ran = (slot[RUN] + slot[FAILED]) * (record.get("started_ns", 0) == started)
            counts[slot["stage"]][0] += ran
            counts[slot["stage"]][1] += slot[RUN] + slot[FAILED] + slot[CACHED] - ran
            for lane, start, end in slot.get("runs", ()) if ran else ():
                runs[str(lane), (start - started) / 1e9, (end - started) / 1e9] = slot
    ran, hits = map(sum, zip(*counts.values(), strict=True))
    length = max((end for *_, end in runs), default=0)
    summary = (
        f"{counted(ran, 'action')} ran{f' in {duration(length)}' * bool(runs)}, with {counted(hits, 'cache hit')}."
    )
    stages = [_stage(stage, *count) for stage, count in counts.items() if any(count)]
    return panel("timeline", title, summary, [_lanes(runs, length)] if runs else [], tag("div.stages", stages))


def _stage_colour(stage: str) -> str:
    return f"stage{_STAGE_COLOURS.get(stage, len(_STAGE_COLOURS))}"


def _stage(stage: str, ran: int, hits: int) -> Markup:
    bar = tag("div.split", tag("i.ran", style=f"flex:{ran}"), tag("i.hit", style=f"flex:{hits}"))
    return tag(
        f"div.{_stage_colour(stage)}",
        tag("b", stage),
        bar,
        tag("span", f"{ran} ran,"),
        " ",
        tag("span", f"{hits} cached"),
    )


def _lanes(runs: Mapping[tuple[str, float, float], Record], length: float) -> Markup:
    lanes = sorted({lane for lane, *_ in runs}, key=lambda lane: (len(lane), lane), reverse=True)
    plot = _Plot(_LANE_HEIGHT * len(lanes), length, len(lanes))
    plot.x_axis(lambda seconds: duration(seconds) if seconds else "0")
    for row in range(len(lanes)):
        plot.y_label(row + 0.5, f"worker {len(lanes) - row}")
    for (lane, start, end), slot in runs.items():
        row, what = lanes.index(lane), " for ".join(filter(None, (slot["stage"], slot["target"])))
        plot.box(_stage_colour(slot["stage"]), (start, end), (row + 0.1, row + 0.9), f"{what}: {duration(end - start)}")
    return plot.svg("The actions that each worker ran")
