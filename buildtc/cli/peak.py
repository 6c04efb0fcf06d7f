"""Measures the most float32 arithmetic that a device does in a second, with a kernel of nothing but multiply-adds."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import cast

import numpy as np

from buildtc.artifacts.memory_file import memory_file
from buildtc.cli.subject import Target
from buildtc.kernels import ir
from buildtc.kernels.builder import Builder
from buildtc.runtime.steps import DeviceStepper, Stepper
from buildtc.toolchains import cpu_printer, linker, llvm, opencl_printer, ptx_printer
from buildtc.toolchains.cpu_targets import resolve_cpu

KERNEL = "peak"
_ROUNDS, _POINTS = 1024, 2**24  # A point is one vector's chain of rounds. A launch runs as many as it has time for.
_GPU_CHAINS, _GPU_THREADS = 8, 64
_SPARE_REGISTERS = 4
_LAUNCH_SECONDS, _TOTAL_SECONDS = 0.005, 0.1


def peak_meter(target: Target, stepper: Stepper, threads: int) -> Callable[[], float]:
    """Each call measures FLOP/s: of the stepper's GPU, or of this CPU's best instructions on that many threads."""
    if target.kind == "cpu":
        return lambda: _cpu_peak(threads)
    device = cast(DeviceStepper, stepper)
    group = gpu_threads(target)
    launch = device.timer(gpu_code(target, device.lanes), KERNEL, group)
    return lambda: _best_rate(launch) * group * _flops(device.lanes, _GPU_CHAINS)


def gpu_threads(target: Target) -> int:
    """No more than the model's own kernels have, which the device has accepted."""
    return min(_GPU_THREADS, max(at["threads"] for at in target.graph["metadata"]["launches"] if at))


def gpu_code(target: Target, lanes: int) -> str:
    kernel = chains(lanes, _GPU_CHAINS, gpu_threads(target))
    if target.kind == "opencl":
        return opencl_printer.print_kernel(kernel)
    return llvm.compile_ptx(ptx_printer.print_kernel(kernel), target.entry["sm"], target.entry["ptx"])


def chains(lanes: int, count: int, threads: int) -> ir.Kernel:
    """`count` independent chains hide the latency. They start from memory, so that no compiler can fold them."""
    code = Builder(["float32"])
    with code.loop(_POINTS, shared=True) as point:
        start, half = code.load(0, point * lanes, lanes, lanes), code.constant(0.5, lanes)
        sums = [code.compute("add", start, number + 1.0) for number in range(count)]
        with code.loop(_ROUNDS):
            for each in sums:
                code.update(each, "fma", each, half, half)
        code.store(0, point * lanes, reduce(lambda a, b: code.compute("add", a, b), sums), lanes)
    return ir.Kernel(KERNEL, ("float32",), (False,), (), False, threads, 0, code.body)


def _flops(lanes: int, count: int) -> int:
    return 2 * _ROUNDS * lanes * count


def _best_rate(launch: Callable[[int], float]) -> float:
    """Units of work a second. Launches grow until the cost of starting one is small."""
    launch(1)
    units, spent, best = 1, 0.0, 0.0
    while spent < _TOTAL_SECONDS:
        seconds = launch(units)
        spent, best = spent + max(seconds, _LAUNCH_SECONDS / 10), max(best, units / seconds if seconds else 0)
        units *= 2 if seconds < _LAUNCH_SECONDS and 2 * units * _GPU_THREADS <= _POINTS else 1
    return best


@cache
def _cpu_kernel() -> tuple[Callable[..., None], int, int]:
    """With its lanes and its chains."""
    host = resolve_cpu({"cpu": "host", "triple": None})
    lanes, count = host["machine"]["lanes"], host["machine"]["registers"] - _SPARE_REGISTERS
    source = cpu_printer.print_kernel(chains(lanes, count, 0)).replace("define hidden", "define")
    with open(memory_file(KERNEL), "wb") as file:
        codegen = host["codegen"]
        file.write(linker.link_library([llvm.compile_object(source, codegen["triple"], codegen["features"])]))
        file.flush()
        function = ctypes.CDLL(f"/proc/self/fd/{file.fileno()}")[KERNEL]
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    function.restype, function.argtypes = None, (pointer, number, number, pointer, pointer, number)
    return function, lanes, count


def _cpu_peak(threads: int) -> float:
    function, lanes, count = _cpu_kernel()

    def work(points: int) -> tuple[float, float]:
        memory = np.ones(points * lanes, np.float32)
        operands, start = (ctypes.c_void_p * 1)(memory.ctypes.data), time.perf_counter()
        function(operands, 0, _POINTS // points, None, None, 0)
        return start, time.perf_counter()

    def launch(points: int) -> float:
        starts, ends = zip(*pool.map(work, [points] * threads), strict=True)
        return float(max(ends) - min(starts))

    with ThreadPoolExecutor(threads) as pool:
        return _best_rate(launch) * threads * _flops(lanes, count)
