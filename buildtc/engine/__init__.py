"""Keys, scheduling and worker processes. Nothing here knows about models."""
