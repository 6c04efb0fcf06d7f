"""All that an artifact says of itself, as plain data: what `inspect --json` prints, and the table and page show."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import Any

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import from_plain
from buildtc.cli.subject import Subject, Target
from buildtc.runtime.launches import read_storage, scopes_of

Record = dict[str, Any]


def survey(subject: Subject, targets: list[Target]) -> Record:
    described = [_target(target) for target in targets]
    return {
        "artifact": subject.name,
        "digest": subject.digest,
        "mod_name": subject.manifest.mod_name,
        **{name: described[0][name] for name in ("inputs", "outputs", "dimensions", "guards")},
        "targets": described,
        "omitted": list(subject.manifest.omitted),
    }


def kernels_of(target: Target, dims: Mapping[str, int]) -> list[Record]:
    """One for each step. `flops` is for those dimensions, and None if the artifact does not say."""
    graph, ours, steps = target.graph, target.graph["metadata"], target.details["steps"]
    scopes, kernels = scopes_of(graph), []
    for step, node in enumerate(graph["nodes"][target.first :]):
        entry = target.first + step
        names = ours["onnx_nodes"][entry]
        kernel = {"step": step, "name": node["attrs"]["func_name"], "onnx_nodes": names}
        kernel["op_types"] = steps[step]["op_types"] if steps else [""] * len(names)
        kernel["onnx_value"] = steps[step]["value"]["name"] if steps and steps[step]["value"] else None
        kernel |= {"dtype": graph["attrs"]["dltype"][1][entry], "shape": graph["attrs"]["shape"][1][entry]}
        kernel |= {"scope": scopes[entry], "flops": from_plain(steps[step]["flops"]).evaluate(dims) if steps else None}
        if "launches" in ours:
            launch = ours["launches"][entry]
            kernel |= {"groups": from_plain(launch["groups"]).evaluate(dims), "threads": launch["threads"]}
        kernels.append(kernel)
    return kernels


def operators(kernel: Record) -> str:
    op_types = list(filter(None, kernel["op_types"]))
    if op_types and kernel["flops"] == 0 and kernel["onnx_value"] is None:
        return f"copy for {op_types[0]}"
    return " + ".join(op_types) or ("copy" if kernel["flops"] == 0 else "kernel")


def settings(target: Record) -> str:
    """What the code is for, in a few words."""
    if target["kind"] == "cpu":
        return ", ".join([target["triple"], *target["features"][-1:]])
    if target["kind"] == "cuda":
        return f"{target['sm']}, PTX {target['ptx']}{', with a cubin' * target['cubin']}"
    return f"OpenCL C, with a binary for {target['device']['name']}" if target["device"] else "OpenCL C"


def _target(target: Target) -> Record:
    metadata, ours = target.metadata, target.graph["metadata"]
    names = dict(zip(target.signature.bounds, (dimension["name"] for dimension in ours["dimensions"]), strict=True))

    def spelled(plain: Any) -> int | str:
        return plain if isinstance(plain, int) else re.sub(r"\bd\d+\b", lambda d: names[d[0]], repr(from_plain(plain)))

    record = {**target.entry, "files": {name: len(content) for name, content in target.files.items()}}
    for ports, infos in (("input", metadata.inputs), ("output", metadata.outputs)):
        pairs = zip(infos, ours[f"{ports}_shapes"], strict=True)
        record[f"{ports}s"] = [info._asdict() | {"run_time_shape": list(map(spelled, shape))} for info, shape in pairs]
    tensors = _tensors(target)
    scopes = {tensor["scope"]: {"tensors": 0, "bytes": 0} for tensor in tensors}
    for tensor in tensors:
        scopes[tensor["scope"]]["tensors"] += 1
        scopes[tensor["scope"]]["bytes"] += tensor["bytes"]
    return record | {
        "dimensions": ours["dimensions"],
        "guards": [
            {"condition": f"{spelled(g['value'])} {'==' if g['equality'] else '>='} 0", "message": g["message"]}
            for g in ours["guards"]
        ],
        "workspace_pools": [pool._asdict() for pool in metadata.workspace_pools],
        "constant_pools": [pool._asdict() for pool in metadata.constant_pools],
        "scopes": scopes,
        "kernels": kernels_of(target, target.signature.bounds),
        "tensors": tensors,
    }


def _tensors(target: Target) -> list[Record]:
    """One for each entry of the graph, with the step that writes it and those that read it. Sizes are the most."""
    graph, storage = target.graph, read_storage(target.graph)
    tensors: list[Record] = []
    places = ["input"] * len(target.metadata.inputs) + ["output"] * len(target.metadata.outputs)
    places += ["weights", "workspace"]
    columns = (graph["attrs"][name][1] for name in ("storage_id", "shape", "dltype"))
    for entry, (node, scope, number, shape, dtype) in enumerate(
        zip(graph["nodes"], scopes_of(graph), *columns, strict=True)
    ):
        block, step = storage[number], entry - target.first if entry >= target.first else None
        tensor = {"name": node["name"], "dtype": dtype, "shape": shape, "bytes": prod(shape) * ITEM_BYTES[dtype]}
        tensor |= {"scope": scope, "place": places[block.argument], "byte_offset": block.byte_offset}
        tensors.append(tensor | {"storage_id": number, "written_by": step, "read_by": []})
        for source, *_ in node["inputs"]:
            tensors[source]["read_by"].append(step)
    return tensors
