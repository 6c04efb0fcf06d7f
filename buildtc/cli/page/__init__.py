"""The page that `inspect --html` writes. It is complete without its script, and loads nothing."""
