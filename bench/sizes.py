"""The rows that set buildtc against itself at other sizes: run-time against fixed, and many nodes against few."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.report import Row, Target
from bench.rounds import OURS, interleave
from bench.runs import Server, engine_command
from bench.subject import Subject
from bench.workspace import Workspace

MANY_NODES, PARTS = 10_000, 4


def run_time_dimensions(subject: Subject, rounds: int) -> Iterator[Row]:
    """The dimensions of `--up-to` are open in one build, and fixed by `--dim` in the other."""
    workspaces = {OURS: Workspace(subject, bounded=True), "fixed sizes": Workspace(subject)}
    with ExitStack() as stack:
        turns = {}
        for name, workspace in workspaces.items():
            server = Server(partial(engine_command, "serve", subject, workspace, OURS), 1, subject.new_folder())
            turns[name] = stack.enter_context(closing(server)).burst
        results = interleave(turns, rounds, warm_up=1)
    yield Row("One inference with run-time dimensions, 1 thread", results, Target(1.15, allowance=True))


def _chain(nodes: int) -> onnx.ModelProto:
    """Residual blocks of four nodes, each with weights of its own."""
    random, graph = np.random.default_rng(0), onnx.GraphProto()
    for block in range(nodes // 4):
        x, w = f"x{block}", f"w{block}"
        graph.initializer.append(numpy_helper.from_array(random.standard_normal((8, 8, 3, 3), np.float32), w))
        graph.node.append(helper.make_node("Sigmoid", [x], [f"s{block}"]))
        graph.node.append(helper.make_node("Conv", [f"s{block}", w], [f"c{block}"], pads=[1] * 4))
        graph.node.append(helper.make_node("Relu", [f"c{block}"], [f"r{block}"]))
        graph.node.append(helper.make_node("Add", [x, f"r{block}"], [f"x{block + 1}"]))
    for ports, name in ((graph.input, "x0"), (graph.output, f"x{nodes // 4}")):
        ports.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 8, 6, 6]))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def many_nodes(subject: Subject, rounds: int) -> Iterator[Row]:
    """If time is linear, one large build takes no longer than the small ones that add up to it."""
    subjects = {}
    for nodes in (MANY_NODES, MANY_NODES // PARTS):
        subjects[nodes] = replace(subject, model=subject.new_folder() / "chain.onnx")
        onnx.save(_chain(nodes), subjects[nodes].model)
    turns = {
        OURS: lambda: Workspace(subjects[MANY_NODES]).first_build.seconds,
        f"in {PARTS} models": lambda: PARTS * Workspace(subjects[MANY_NODES // PARTS]).first_build.seconds,
    }
    yield Row(f"Cold build of {MANY_NODES} nodes", interleave(turns, rounds), Target(1.15, allowance=True))
