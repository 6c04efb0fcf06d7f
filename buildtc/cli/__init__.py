"""The `buildtc` command."""
