"""The test and the benchmark that need PyTorch on a real GPU."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from bench.engine import Arrays
from bench.gpu.folder import Prepared
from bench.gpu.measures import burst_of, relative_error, require_right
from bench.gpu.torch_model import Tensor, TorchModel
from bench.report import Row, Target
from bench.rounds import OURS, interleave
from buildtc.runtime import Model

_WARM_UP_RUNS = 3
_SPIN_CYCLES = 200_000_000  # About a tenth of a second.


def _to_host(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def check_dlpack(prepared: Prepared, model: Model) -> None:
    """Each input is written late, on a stream of PyTorch's. The outputs are read after later runs, and `close`."""
    results = []
    for (feeds, _), stream in zip(prepared.cases, (torch.cuda.default_stream(), torch.cuda.Stream()), strict=True):
        with torch.cuda.stream(stream):
            sources = {name: torch.tensor(array, device="cuda") for name, array in feeds.items()}
            inputs = {name: torch.zeros_like(tensor) for name, tensor in sources.items()}
            torch.cuda._sleep(_SPIN_CYCLES)
            for name, tensor in inputs.items():
                tensor.copy_(sources[name])
            results.append({name: torch.from_dlpack(a) for name, a in model.run(inputs, output="dlpack").items()})
    model.close()
    for tensors, (_, expected) in zip(results, prepared.cases, strict=True):
        require_right(_to_host(tensors), expected)


class _Replay:
    """The model captured as one CUDA graph, with the convolutions that cuDNN timed to be fastest."""

    def __init__(self, prepared: Prepared, channels_last: bool) -> None:
        self._model = TorchModel(prepared, "cuda", channels_last)
        self._inputs = {name: self._model.place(array) for name, array in prepared.cases[0][0].items()}
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(_WARM_UP_RUNS):
                self._model(self._inputs)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = self._model(self._inputs)

    def _replay(self, inputs: Mapping[str, Tensor]) -> None:
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor, non_blocking=True)
        self._graph.replay()

    def on_host(self, feeds: Arrays) -> Arrays:
        self._replay({name: torch.from_numpy(array) for name, array in feeds.items()})
        return _to_host(self._outputs)

    def on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._replay(inputs)
        outputs = {name: tensor.clone() for name, tensor in self._outputs.items()}
        torch.cuda.current_stream().synchronize()
        return outputs


def speed(prepared: Prepared, model: Model, rounds: int) -> Iterator[Row]:
    """Every call is given its inputs, and returns finished outputs that the caller owns."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    peers = {"PyTorch NCHW": _Replay(prepared, False), "PyTorch NHWC": _Replay(prepared, True)}
    feeds, expected = prepared.cases[1]
    inputs = {name: torch.tensor(array, device="cuda") for name, array in feeds.items()}
    on_host: dict[str, Callable[[], Any]] = {OURS: partial(model.run, feeds)}
    on_host |= {name: partial(peer.on_host, feeds) for name, peer in peers.items()}
    on_device: dict[str, Callable[[], Any]] = {OURS: partial(model.run, inputs, output="dlpack")}
    on_device |= {name: partial(peer.on_device, inputs) for name, peer in peers.items()}
    errors = {name: relative_error(infer(), expected) for name, infer in on_host.items()}
    for title, calls in (("numpy arrays", on_host), ("device arrays", on_device)):
        results = interleave({name: partial(burst_of, infer) for name, infer in calls.items()}, rounds, warm_up=1)
        yield Row(f"One inference as {model.target}, on {title}", results, Target(2), errors=errors)
