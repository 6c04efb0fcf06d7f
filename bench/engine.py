"""One inference engine in a process of its own: `engine.py first|serve ENGINE MODEL FEEDS [THREADS OUTPUTS]`.

It imports nothing that numpy has not already, so an engine pays in full for whatever it imports.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray[Any, Any]]
Infer = Callable[[], Any]
# The call that is timed, and one that gives the outputs by name.
Engine = tuple[Infer, Callable[[], Arrays]]

# Long enough to wake a thread pool and refill the caches; short enough that rivals meet the same machine.
WARM_SECONDS, BURST_SECONDS = 0.03, 0.07
# Spans many of the scheduler's time slices.
SUSTAINED_SECONDS = 0.4


def open_buildtc(path: str, feeds: Arrays, threads: int | None) -> Engine:
    from buildtc.runtime import load

    model = load(path, threads=threads) if threads else load(path)
    return lambda: model.run(feeds), lambda: dict(model.run(feeds))


def open_onnxruntime(path: str, feeds: Arrays, threads: int | None) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(names, feeds), lambda: dict(zip(names, session.run(names, feeds), strict=True))


def open_openvino(path: str, feeds: Arrays, threads: int | None, precision: str = "f32", avx2: bool = False) -> Engine:
    """It ends the process if OpenVINO does not do as it is asked, which it would not otherwise say."""
    if avx2:  # The first reaches convolutions and products. Reductions, norms and resizes heed only the second.
        os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", OV_CPU_MAX_ISA="AVX2")
    import openvino

    # Without the precision hint it computes in bfloat16 wherever the CPU can.
    config = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    config["INFERENCE_NUM_THREADS"] = str(threads or 0)
    compiled = openvino.Core().compile_model(path, "CPU", config)
    if (chosen := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != precision:
        sys.exit(f"error: OpenVINO computes in {chosen} on this CPU, not in {precision}")
    for node in compiled.get_runtime_model().get_ordered_ops() if avx2 else ():
        if "avx512" in (kernel := node.get_rt_info()["primitiveType"].astype(str)):
            sys.exit(f"error: OpenVINO was held to AVX2, yet it chose {kernel}")
    request = compiled.create_infer_request()

    def infer() -> Any:
        return request.infer(feeds, share_inputs=True, share_outputs=True)

    return infer, lambda: {name: array for port, array in infer().items() for name in port.get_names()}


ENGINES: dict[str, Callable[[str, Arrays, int | None], Engine]] = {
    "buildtc": open_buildtc,
    "ONNX Runtime": open_onnxruntime,
    "OpenVINO": open_openvino,
    "OpenVINO bf16": partial(open_openvino, precision="bf16"),
    "OpenVINO AVX2": partial(open_openvino, avx2=True),
}


def memory_bytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def first(engine: str, path: str, feeds: Arrays) -> None:
    """Prints the seconds to a first result on the engine's default threads, and the peak bytes it added."""
    resident = memory_bytes("VmRSS")
    start = time.perf_counter()
    infer, _ = ENGINES[engine](path, feeds, None)
    infer()
    print(time.perf_counter() - start, memory_bytes("VmHWM") - resident)


def burst(infer: Infer, seconds: float) -> list[float]:
    """The time of each call, for at least one call."""
    times = []
    now = time.perf_counter()
    deadline = now + seconds
    while now < deadline:
        start = now
        infer()
        now = time.perf_counter()
        times.append(now - start)
    return times


def serve(engine: str, path: str, feeds: Arrays, threads: str, outputs_path: str) -> None:
    """Saves the outputs, then answers each line of stdin with the seconds of one call in a warmed burst.

    That is the median, or for the line `sustained` the mean, in which every stall counts.
    """
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever an engine prints stays out of the replies
    infer, outputs = ENGINES[engine](path, feeds, int(threads))
    with open(outputs_path, "wb") as file:
        pickle.dump(outputs(), file)
    for request in sys.stdin:
        burst(infer, WARM_SECONDS)
        sustained = request.strip() == "sustained"
        seconds = np.mean(burst(infer, SUSTAINED_SECONDS)) if sustained else np.median(burst(infer, BURST_SECONDS))
        print(seconds, file=replies, flush=True)


def main(mode: str, engine: str, path: str, feeds_path: str, *rest: str) -> None:
    with open(feeds_path, "rb") as file:
        feeds = pickle.load(file)
    if mode == "first":
        first(engine, path, feeds)
    else:
        serve(engine, path, feeds, *rest)


if __name__ == "__main__":
    main(*sys.argv[1:])
