"""From a spec to kernel IR."""

from __future__ import annotations

from buildtc.kernels.bands import in_bands
from buildtc.kernels.gpu.choices import grid
from buildtc.kernels.gpu.contraction import Contraction
from buildtc.kernels.gpu.images import ImageBuilder
from buildtc.kernels.gpu.reduction import emit_split
from buildtc.kernels.gpu.tensor_cores import TensorContraction
from buildtc.kernels.ir import Kernel
from buildtc.kernels.loops import emit_tiled
from buildtc.kernels.rows import emit_rows
from buildtc.kernels.spec import Rows, Spec, Splitting, Staging


def emit(name: str, spec: Spec) -> Kernel:
    ir = ImageBuilder(spec.dtypes, spec.images)
    for scheduled in in_bands(ir, spec) if spec.bands else spec.nests:
        if isinstance(scheduled.choice, Staging):
            kind = TensorContraction if scheduled.choice.mma else Contraction
            kind(ir, scheduled.nest, scheduled.choice, scheduled.prologue).emit()
        elif isinstance(scheduled.choice, Splitting):
            emit_split(ir, scheduled.nest, scheduled.choice)
        elif isinstance(scheduled.choice, Rows):
            emit_rows(ir, scheduled.nest, scheduled.choice)
        else:
            emit_tiled(ir, scheduled.nest, scheduled.choice)
    images, shared = tuple(map(bool, spec.images)), grid(spec).shared if spec.threads else 0
    return Kernel(name, spec.dtypes, images, spec.dims, spec.uses_context, spec.threads, shared, ir.body, spec.scratch)
