"""Gives contestants their turns in alternation, so that a machine's drift falls on all of them alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from bench.processes import Failure

OURS = "buildtc"

Sample = TypeVar("Sample")
Part = TypeVar("Part")


@dataclass(frozen=True)
class Results(Generic[Sample]):
    """Each contestant has either a sample from every round or a reason for having none."""

    samples: dict[str, list[Sample]]
    failures: dict[str, str]

    def map(self, part: Callable[[Sample], Part]) -> "Results[Part]":
        parts = {name: [part(sample) for sample in samples] for name, samples in self.samples.items()}
        return Results(parts, self.failures)

    def of(self, *names: str) -> "Results[Sample]":
        samples = {name: samples for name, samples in self.samples.items() if name in names}
        return Results(samples, {name: reason for name, reason in self.failures.items() if name in names})


def interleave(turns: Mapping[str, Callable[[], Sample]], rounds: int, warm_up: int = 0) -> Results[Sample]:
    """Calls each turn once a round, rotating who goes first. Warm-up rounds come first, and do not count."""
    samples: dict[str, list[Sample]] = {name: [] for name in turns}
    failures = {}
    names = list(turns)
    for _ in range(warm_up + rounds):
        for name in names:
            if name not in failures:
                try:
                    samples[name].append(turns[name]())
                except Failure as failure:
                    failures[name] = str(failure)
        names.append(names.pop(0))
    return Results({name: samples[name][warm_up:] for name in turns if name not in failures}, failures)
