"""The ONNX operators. Each is one function that checks shapes and lowers to primitives.

To add one, write a function with `@operator` in the file of its family. Every module of this folder is imported.
"""

import importlib
import pkgutil

from buildtc.graph.operators.call import OPERATORS, Call

__all__ = ["OPERATORS", "Call"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
