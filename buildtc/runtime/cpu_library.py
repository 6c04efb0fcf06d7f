"""Opens a CPU target's library from its checked bytes, and gives its functions."""

from __future__ import annotations

import ctypes
from _ctypes import dlclose
from collections.abc import Callable, Sequence
from typing import Any

from buildtc.artifacts.blobs import checksum
from buildtc.artifacts.cpu_abi import X86_FEATURES
from buildtc.artifacts.memory_file import memory_file
from buildtc.runtime.backend import Rejected, when_dropped


class Library:
    """Checked bytes, loaded from memory: no later change to the file can reach this code."""

    def __init__(self, content: memoryview, mod_name: str) -> None:
        self._mod_name = mod_name
        # dlopen knows a library by its path, and descriptors are reused. So the path spells the checksum too,
        # in separators that all mean the same.
        bits = f"{int(checksum(content), 16):b}".translate({ord("0"): "/", ord("1"): "./"})
        try:
            with open(memory_file(f"lib{mod_name}.so"), "wb") as file:
                file.write(content)
                file.flush()
                self._handle = ctypes.CDLL(f"/proc/self/fd/{bits}{file.fileno()}")
        except OSError as error:
            cause = error.strerror or str(error).partition(": ")[2]
            raise Rejected(f"does not load: {cause}. It needs Linux with /proc mounted.") from None
        when_dropped(self, dlclose, self._handle._handle)

    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        """With no `parameters` it takes ctypes values, which is quicker than having them converted."""
        function = self._handle[f"{self._mod_name}_{name}"]
        function.restype = result
        if parameters:
            function.argtypes = parameters
        return function

    def missing(self, features: Sequence[str]) -> list[str]:
        """Those that this CPU lacks. The library asks the CPU itself, in code that any can run."""
        found = self.function("cpu_features", ctypes.c_uint64)()
        present = {feature[0] for bit, feature in enumerate(X86_FEATURES) if found >> bit & 1}
        return [feature for feature in features if feature not in present]
