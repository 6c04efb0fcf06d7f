"""`buildtc inspect`: what an artifact holds, as a table, as JSON or as a page, or the code of one kernel."""

from __future__ import annotations

import json
import sys
from argparse import Namespace

from buildtc.artifacts.manifest import WEIGHTS
from buildtc.cli.files import write_file
from buildtc.cli.subject import Subject, Target
from buildtc.cli.survey import Record, kernels_of, operators, settings, survey
from buildtc.cli.text import counted, figure, print_table, printable, tensor_type
from buildtc.errors import ArtifactError, UsageError, suggestion
from buildtc.workspace.sizes import spell_size

_TITLES = {"ir": "kernel IR", "llvm": "LLVM IR", "asm": "assembly", "ptx": "PTX", "opencl": "OpenCL C"}


def inspect_command(args: Namespace) -> None:
    if args.kernel is not None and args.html is not None:
        raise UsageError("--kernel prints code, and --html writes a page. Leave one out.")
    if args.emit and args.kernel is None:
        raise UsageError("--emit chooses what --kernel prints. Give --kernel NAME too.")
    subject = Subject(args)
    targets = [subject.target(name) for name in subject.target_names]
    if args.kernel is not None:
        return _print_kernel(subject, targets, args)
    record = survey(subject, targets)
    if args.html is not None:
        _write_page(subject, targets, record, args)
    if args.json:
        print(json.dumps(record))
    elif args.html is None:
        _print_survey(record)


def _write_page(subject: Subject, targets: list[Target], record: Record, args: Namespace) -> None:
    from buildtc.cli.page.document import document
    from buildtc.cli.timing import measure

    path = args.html or f"{subject.manifest.mod_name}.html"
    subject.check_destination(path)
    timings = []
    for target in targets:
        try:
            timings.append(measure(subject, target, args, True) if args.seconds else {"skipped": "--seconds is 0."})
        except UsageError as error:
            if args.input or args.dim or args.threads or args.device:
                raise
            timings.append({"skipped": f"it does not take seeded inputs: {error} Give --input or --dim."})
    write_file(path, document(record, timings, subject.builds).encode(errors="backslashreplace"))
    print(f"Wrote {printable(path)}.", file=sys.stderr)


def _print_survey(record: Record) -> None:
    print(printable(f"{record['artifact']}  {record['digest']}"))
    sections = {
        title: [[port["name"], tensor_type(port["dtype"], port["run_time_shape"])] for port in record[title.lower()]]
        for title in ("Inputs", "Outputs")
    }
    sections["Guards"] = [[f"1 <= {each['name']} <= {each['bound']}", "up_to"] for each in record["dimensions"]]
    sections["Guards"] += [[guard["condition"], guard["message"]] for guard in record["guards"]]
    sections["Targets"] = [[target["name"], target["kind"], settings(target)] for target in record["targets"]]
    sections["Targets"] += [[name, "", "left out by --target"] for name in record["omitted"]]
    for title, rows in sections.items():
        print(f"\n{title}")
        print_table(rows or [["none"]])
    for target in record["targets"]:
        _print_target(target)


def _print_target(target: Record) -> None:
    name, kernels = printable(target["name"]), target["kernels"]
    print(f"\nPools of {name}")
    pools = [[pool["name"], spell_size(pool["shape"][0]), ""] for pool in target["workspace_pools"]]
    constants = ["constants", spell_size(target["files"][WEIGHTS]), counted(len(target["constant_pools"]), "tensor")]
    print_table([*pools, constants], right=(1,))
    print(f"\nScopes of {name}")
    scopes = target["scopes"].items()
    print_table([[scope, spell_size(use["bytes"]), counted(use["tensors"], "tensor")] for scope, use in scopes], (1,))
    distinct = len({kernel["name"] for kernel in kernels})
    print(f"\nKernels of {name}: {distinct}, in {counted(len(kernels), 'step')}")
    rows = [["Step", "Kernel", "Result", "Scope", "MFLOP", "ONNX nodes"]]
    for kernel in kernels:
        work = "-" if kernel["flops"] is None else figure(kernel["flops"] / 1e6)
        result = tensor_type(kernel["dtype"], kernel["shape"])
        nodes = f"{', '.join(kernel['onnx_nodes'])} ({operators(kernel)})"
        rows.append([kernel["step"], kernel["name"], result, kernel["scope"], work, nodes])
    print_table(rows, right=(0, 4))


def _print_kernel(subject: Subject, targets: list[Target], args: Namespace) -> None:
    from buildtc.cli.listing import FORMS, listing

    fit = [target for target in targets if not args.emit or args.emit in FORMS[target.kind]]
    if not fit:
        forms = ", ".join(dict.fromkeys(form for target in targets for form in FORMS[target.kind]))
        raise UsageError(f"--emit: none of these targets has {_TITLES[args.emit]}. Choose from {forms}.")
    found = []
    for target, kernel in _matching(subject, fit, args.kernel):
        texts = {}
        for form in [args.emit] if args.emit else FORMS[target.kind][::-1]:
            try:
                texts[form] = listing(target, kernel["name"], form)
            except ArtifactError as error:
                if not texts:
                    raise
                print(f"note: {error}", file=sys.stderr)
                break
        found.append({"target": target.name, **kernel, "code": dict(reversed(texts.items()))})
    if args.json:
        print(json.dumps({"kernels": found}))
        return
    for each in found:
        for form, text in each["code"].items():
            if len(found) > 1 or not args.emit:
                print(printable(f"==== {each['name']} on {each['target']}: {_TITLES[form]} ===="))
            print(*(printable(line, also="\t") for line in text.splitlines()), sep="\n")


def _matching(subject: Subject, targets: list[Target], wanted: str) -> list[tuple[Target, Record]]:
    """By a kernel's name, an ONNX node, a step's number, or else the start of one kernel's name."""
    every = [(target, kernel) for target in targets for kernel in kernels_of(target, target.signature.bounds)]
    found = [(t, k) for t, k in every if wanted in (k["name"], *k["onnx_nodes"])]
    found = found or [(t, k) for t, k in every if wanted == str(k["step"])]
    if not found:
        found = [(t, k) for t, k in every if k["name"].startswith(wanted)]
        if len(names := list(dict.fromkeys(kernel["name"] for _, kernel in found))) > 1:
            raise UsageError(f"--kernel: {wanted!r} starts {len(names)} names, such as {names[0]}. Give more of one.")
    if not found:
        known = list(dict.fromkeys(name for _, k in every for name in (k["name"], *k["onnx_nodes"])))
        hint = printable(suggestion(wanted, known, "kernels and nodes"))
        raise UsageError(f"{subject.name} has no kernel {wanted!r}. {hint}")
    return list({(target.name, kernel["name"]): (target, kernel) for target, kernel in reversed(found)}.values())[::-1]
