"""The CPU schedule: `tiling` makes the choices, and `loops` and `tile` emit them."""
