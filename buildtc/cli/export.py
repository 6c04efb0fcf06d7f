"""`buildtc export`: builds a model, and writes its artifact as one archive."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from functools import partial

from buildtc.artifacts import archive
from buildtc.cache.atomic import write_atomically
from buildtc.cli.build import build_command
from buildtc.cli.session import graph_of
from buildtc.cli.stores import OpenStore
from buildtc.cli.subject import Subject
from buildtc.errors import UsageError
from buildtc.runtime.artifact import Artifact
from buildtc.workspace.labels import ALL, parse_pattern
from buildtc.workspace.root import Workspace


def export_command(args: Namespace) -> int:
    workspace = Workspace()
    label, _ = parse_pattern(args.labels[0], workspace.current_package)
    if len(args.labels) > 1 or label.name == ALL:
        raise UsageError(f"{' '.join(args.labels)} is not one label. An archive holds one model: name it.")
    destination = os.path.realpath(args.output)
    if os.path.exists(destination) and not os.path.isfile(destination):
        raise UsageError(f"{args.output} is not a plain file. Give -o a file's name, such as net.tar.")
    if not os.path.isdir(os.path.dirname(destination)):
        raise UsageError(f"the folder of {args.output} does not exist. Create it, or give -o another place.")
    with OpenStore(workspace) as store:
        if [rule.kind for rule in graph_of(workspace, store, [(label, False)], ()).wanted] != ["model"]:
            raise UsageError(f"{label} is not a model. Name a model rule: `buildtc query //...` lists the rules.")
    if status := build_command(args):
        return status
    if os.path.exists(destination):  # Only a build knows all its sources, and this one has nothing to run.
        Subject(Namespace(**vars(args) | {"model": str(label), "trace": None})).check_destination(args.output)
    artifact = Artifact(str(label))
    manifest = artifact.manifest()
    write_atomically(destination, archive.write(manifest, partial(artifact.file, manifest)))
    if not args.json:
        print(f"Wrote {args.output}: {os.path.getsize(destination):,} bytes.", file=sys.stderr)
    return 0
