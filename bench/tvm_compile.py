"""Compiles an ONNX file to a shared library with TVM, untuned: `tvm_compile.py MODEL CPU|host LIBRARY`."""

import sys

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx


def main(model: str, cpu: str, library: str) -> None:
    if cpu == "host":
        cpu = tvm.target.codegen.llvm_get_system_cpu()
    module = relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(model)))
    tvm.compile(module, tvm.target.Target({"kind": "llvm", "mcpu": cpu})).export_library(library)


if __name__ == "__main__":
    main(*sys.argv[1:])
