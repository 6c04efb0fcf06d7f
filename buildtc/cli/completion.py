"""Shell completion, through argcomplete, which also does the quoting. Completing builds nothing and prints no error."""

from __future__ import annotations

from argparse import Namespace
from contextlib import suppress

from buildtc.cli.stores import OpenStore
from buildtc.errors import BuildtcError
from buildtc.rules import tree
from buildtc.rules.declarations import Declarations
from buildtc.workspace.labels import ALL, join, parse_pattern
from buildtc.workspace.root import Workspace


def completion_command(args: Namespace) -> None:
    import argcomplete

    print(argcomplete.shellcode(["buildtc"], shell=args.shell))


def labels_starting(prefix: str) -> list[str]:
    """Before a colon, the packages too. Only a package whose path is typed in full is evaluated."""
    labels = []
    with suppress(BuildtcError, OSError):
        workspace = Workspace()
        folder, colon, _ = prefix.partition(":")
        if not colon:
            start, base = ("//", "") if "//".startswith(prefix[:2]) else ("", workspace.current_package)
            packages = [package[len(base) :].lstrip("/") for package in tree.packages_under(workspace, base)]
            labels += [f"{start}{package}:" for package in packages]
            typed = [package for package in packages if package and prefix.startswith(f"{start}{package}/")]
            labels += [f"{start}{join(package, '...')}" for package in ["", *typed]]
            folder = folder if len(folder) > 1 or not start else start
        package = parse_pattern(f"{folder}:{ALL}", workspace.current_package)[0].package
        if path := tree.build_file(workspace, package):
            with OpenStore(workspace) as store, Declarations(workspace, store) as declarations:
                names = [attributes.get("name") for _, attributes, _ in declarations.of(package, path)]
            labels += [f"{folder}:{name}" for name in [*names, ALL] if isinstance(name, str)]
    return [label for label in labels if label.startswith(prefix)]
