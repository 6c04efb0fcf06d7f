"""The GPU rows that need no GPU, under the command line of `python -m bench`."""

import sys

from bench.__main__ import main
from bench.gpu import rows

if __name__ == "__main__":
    sys.exit(main({"ptx": (rows.cold_ptx, 3), "opencl": (rows.inference, 10), "clbin": (rows.first_result, 3)}))
