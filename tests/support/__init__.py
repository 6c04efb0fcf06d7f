"""What the tests share: workspaces, model builders and the comparison with a reference."""
