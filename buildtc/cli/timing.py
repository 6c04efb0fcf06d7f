"""Times one target on this machine: whole inferences, and each kernel against the measured peak."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from buildtc.cli.feeds import dimensions_of, feeds_for
from buildtc.cli.subject import Subject, Target
from buildtc.cli.survey import Record, kernels_of
from buildtc.runtime import Model, UnfitError
from buildtc.runtime.feeds import Arrays
from buildtc.runtime.steps import stepper_of

_T = TypeVar("_T")
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_LEAST_RUNS, _WARM_UP_SHARE = 3, 0.1


def measure(subject: Subject, target: Target, args: Namespace, profile: bool) -> Record:
    """A target that does not run here has only its name, and the reason that it was `skipped`."""
    feeds = feeds_for(target, args.input, args.dim, fill=True)
    try:
        model = subject.load(target.name)
    except UnfitError as error:
        return {"target": target.name, "skipped": error.reasons[0]}
    with model:
        dims = dimensions_of(target, feeds)
        names = (dimension["name"] for dimension in target.graph["metadata"]["dimensions"])
        record: Record = {
            "target": target.name,
            "kind": target.kind,
            "dims": dict(zip(names, dims.values(), strict=True)),
        }
        record["threads"] = model.threads if target.kind == "cpu" else None
        record["device"] = getattr(model.runner, "device_name", None)
        kernels = kernels_of(target, dims)
        record |= _latency(model, feeds, args)
        flops = sum(kernel["flops"] for kernel in kernels) if target.details["steps"] else None
        record |= {"flops": flops, "gflops": _gflops(flops, record["latency_ms"]["p50"])}
        return record | _profile(model, target, feeds, kernels, args) if profile else record


def _samples(once: Callable[[], _T], args: Namespace) -> list[_T]:
    """After a warm-up, which fills the caches and wakes the threads."""

    def repeat(least: int, seconds: float) -> list[_T]:
        samples: list[_T] = []
        end = time.perf_counter() + seconds
        while len(samples) < least or time.perf_counter() < end:
            samples.append(once())
        return samples

    repeat(1, args.seconds * _WARM_UP_SHARE)
    return repeat(args.runs, 0) if args.runs else repeat(_LEAST_RUNS, args.seconds)


def _latency(model: Model, feeds: Arrays, args: Namespace) -> Record:
    def once() -> float:
        start = time.perf_counter()
        model.run(feeds)
        return (time.perf_counter() - start) * 1e3

    samples = _samples(once, args)
    latency = dict(zip(PERCENTILES, np.percentile(samples, list(PERCENTILES.values())).tolist(), strict=True))
    return {"runs": len(samples), "latency_ms": latency | {"mean": float(np.mean(samples))}}


def _profile(model: Model, target: Target, feeds: Arrays, kernels: list[Record], args: Namespace) -> Record:
    """The steps run in order, so each finds the caches as it would in an inference. Its time is its median."""
    from buildtc.cli.peak import peak_meter

    stepper = stepper_of(model, target.kind, feeds)
    meter = peak_meter(target, stepper, model.threads)
    peak = meter()  # And again after, since other work on the machine can only lower it.
    rounds = _samples(lambda: list(map(stepper.run, range(len(kernels)))), args)
    for kernel, seconds in zip(kernels, np.median(rounds, axis=0).tolist(), strict=True):
        kernel |= {"ms": seconds * 1e3, "gflops": _gflops(kernel["flops"], seconds * 1e3)}
    return {"peak_gflops": max(peak, meter()) / 1e9, "kernels": kernels}


def _gflops(flops: int | None, milliseconds: float) -> float | None:
    return flops / milliseconds / 1e6 if flops is not None and milliseconds else None
