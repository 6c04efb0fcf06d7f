"""The GPU rows that need no GPU, under the command line of `python -m bench`."""

import sys

from bench import __main__ as command
from bench.gpu import rows

if __name__ == "__main__":
    command.BENCHMARKS.clear()
    command.BENCHMARKS.update(ptx=(rows.cold_ptx, 3), opencl=(rows.inference, 10), clbin=(rows.first_result, 3))
    sys.exit(command.main())
