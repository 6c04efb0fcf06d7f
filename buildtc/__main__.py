"""`python -m buildtc` is the `buildtc` command."""

from buildtc.cli.main import main

main()
