"""The peer compilers. Each function takes an ONNX file to a loadable module, and returns the seconds."""

from pathlib import Path
from tempfile import TemporaryDirectory

from bench.processes import PYTHON, console_script, run


def iree(model: Path, cpu: str | None) -> float:
    options = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu or 'host'}",
        "--iree-opt-level=O3",
    ]
    with TemporaryDirectory() as folder:
        imported = run([console_script("iree-import-onnx"), model, "-o", "model.mlir"], Path(folder))
        compiled = run([console_script("iree-compile"), "model.mlir", *options, "-o", "model.vmfb"], Path(folder))
    return imported.seconds + compiled.seconds


def tvm(model: Path, cpu: str | None) -> float:
    script = Path(__file__).with_name("tvm_compile.py")
    with TemporaryDirectory() as folder:
        return run([*PYTHON, script, model, cpu or "host", "model.so"], Path(folder)).seconds
