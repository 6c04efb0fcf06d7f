"""The GPU schedules, for PTX and OpenCL alike: `choices` makes the choices, and the rest emit them."""
