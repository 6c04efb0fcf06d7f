"""Finding things in a workspace: its root, its settings and its labels. The loader uses this too."""
