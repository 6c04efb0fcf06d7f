"""Turns samples into medians, ratios and verdicts. The text and the JSON show the same figures."""

import os
import platform
from collections import defaultdict
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from bench.rounds import OURS, Results

PACKAGES = ("buildtc", "iree-base-compiler", "apache-tvm", "onnxruntime", "openvino", "tinygrad")
DISPLAY_UNITS = {"seconds": ("ms", 1e3), "bytes": ("MB", 1e-6)}


@dataclass(frozen=True)
class Target:
    """Every peer takes at least `factor` times what we do. With `allowance`, we take at most that of it."""

    factor: float
    allowance: bool = False

    def ratio(self, ours: float, peer: float) -> float:
        return ours / peer if self.allowance else peer / ours

    def accepts(self, ratio: float) -> bool:
        return ratio <= self.factor if self.allowance else ratio >= self.factor

    def __str__(self) -> str:
        return f"{OURS} / peer <= {self.factor}" if self.allowance else f"peer / {OURS} >= {self.factor}"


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
        """A target is met only if every contestant was measured."""
        if not all(map(self.target.accepts, self.ratios.values())):
            return "missed"
        return "undecided" if self.results.failures else "met"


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
        "verdict": row.verdict,
        "medians": row.medians,
        "ratios": row.ratios,
        "relative_l2_errors": row.errors,
        "samples": row.results.samples,
        "failures": row.results.failures,
    }


def summary(records: list[dict[str, Any]]) -> str:
    """For each row, the geometric mean and the range of its ratios to the best peer, over the models."""
    ratios = defaultdict(list)
    for entry in records:
        if entry["ratios"]:
            ratios[entry["row"]].append(entry["ratios"][min(entry["ratios"], key=entry["medians"].get)])
    return "\n".join(
        f"{title}: geometric mean {geometric_mean(each):.2f}, from {min(each):.2f} to {max(each):.2f}"
        for title, each in ratios.items()
    )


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
