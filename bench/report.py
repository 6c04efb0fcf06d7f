"""Turns samples into medians, ratios and verdicts. The text and the JSON show the same figures."""

import os
import platform
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from bench.rounds import OURS, Results

PACKAGES = ("buildtc", "iree-base-compiler", "apache-tvm", "onnxruntime", "openvino", "tinygrad")
DISPLAY_UNITS = {"seconds": ("ms", 1e3), "bytes": ("MB", 1e-6)}
_BEST = "the best peer"


@dataclass(frozen=True)
class Target:
    """Every peer takes at least `factor` times what we do. With `allowance`, we take at most that of it.

    With `against`, only that peer counts. Over a set of models, `mean` is for the geometric mean of the ratios, and
    `floor` for the worst of them.
    """

    factor: float
    allowance: bool = False
    against: str | None = None
    mean: float | None = None
    floor: float | None = None

    def counts(self, name: str) -> bool:
        return self.against is None or name in (OURS, self.against)

    def ratio(self, ours: float, peer: float) -> float:
        return ours / peer if self.allowance else peer / ours

    def accepts(self, ratio: float) -> bool:
        return ratio <= self.factor if self.allowance else ratio >= self.factor

    def __str__(self) -> str:
        peer = self.against or "peer"
        return f"{OURS} / {peer} <= {self.factor}" if self.allowance else f"{peer} / {OURS} >= {self.factor}"


@dataclass(frozen=True)
class Row:
    title: str
    results: Results[float]
    target: Target
    unit: str = "seconds"
    errors: dict[str, float] = field(default_factory=dict)  # relative L2, against ONNX Runtime

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(samples) for name, samples in self.results.samples.items()}

    @property
    def ratios(self) -> dict[str, float]:
        peers = self.medians
        ours = peers.pop(OURS, None)
        return {name: self.target.ratio(ours, peer) for name, peer in peers.items()} if ours else {}

    @property
    def verdict(self) -> str:
        """A target is met only if every contestant that counts was measured."""
        if not all(self.target.accepts(ratio) for name, ratio in self.ratios.items() if self.target.counts(name)):
            return "missed"
        return "undecided" if self.is_incomplete else "met"

    @property
    def is_incomplete(self) -> bool:
        return any(map(self.target.counts, self.results.failures))


def render(row: Row) -> str:
    unit, scale = DISPLAY_UNITS[row.unit]
    lines = [f"  {row.title} (target: {row.target}): {row.verdict}"]
    for name, samples in row.results.samples.items():
        spread = f"({min(samples) * scale:.2f} to {max(samples) * scale:.2f})"
        ratio = f"ratio {row.ratios[name]:.2f}" if name in row.ratios else ""
        error = f"L2 error {row.errors[name]:.1e} against ONNX Runtime" if name in row.errors else ""
        lines.append(f"    {name:15}{row.medians[name] * scale:9.2f} {unit} {spread:24}{ratio:14}{error}")
    lines += [f"    {name:15}failed: {reason}" for name, reason in row.results.failures.items()]
    return "\n".join(line.rstrip() for line in lines)


def record(row: Row) -> dict[str, Any]:
    return {
        "row": row.title,
        "unit": row.unit,
        "target": str(row.target),
        "allowance": row.target.allowance,
        "verdict": row.verdict,
        "medians": row.medians,
        "ratios": row.ratios,
        "relative_l2_errors": row.errors,
        "samples": row.results.samples,
        "failures": row.results.failures,
    }


def summary(rows: Iterable[Row]) -> str:
    """For each title, the ratios of all the models: to the best peer, and then to each one."""
    titles = defaultdict(list)
    for row in rows:
        titles[row.title].append(row)
    return "\n".join(map(_summary_of, titles.values()))


def _summary_of(rows: list[Row]) -> str:
    ratios = defaultdict(list)
    for row in (row for row in rows if row.ratios):
        ratios[_BEST].append(row.ratios[min(row.ratios, key=row.medians.__getitem__)])
        for name, ratio in row.ratios.items():
            ratios[name].append(ratio)
    lines, target = [rows[0].title], rows[0].target
    if target.mean:
        counted, floor = ratios.get(target.against or _BEST), target.floor or 0
        missed = counted and (geometric_mean(counted) < target.mean or min(counted) < floor)
        verdict = "missed" if missed else "undecided" if any(row.is_incomplete for row in rows) else "met"
        lowest = f", none under {floor}" if floor else ""
        lines[0] += f" (target: a mean of {target.mean} against {target.against or _BEST}{lowest}): {verdict}"
    if len(ratios) == 2:  # The only peer is the best.
        del ratios[_BEST]
    for name, each in ratios.items():
        figures = f"geometric mean {geometric_mean(each):.2f}, from {min(each):.2f} to {max(each):.2f}"
        lines.append(f"    {name:15}{figures}, on {len(each)} of {len(rows)} models")
    return "\n".join(lines)


def setting(cpu: str | None) -> dict[str, str]:
    """The machine and versions that the figures belong to."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "machine": next(names, platform.machine()),
        "cpus": str(len(os.sched_getaffinity(0))),
        "compiled for": cpu or "host",
        "python": platform.python_version(),
        **{package: _version(package) for package in PACKAGES},
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
