"""Prints a kernel as LLVM IR for NVPTX. Its parameters are the operands, and it declares its shared memory.

A kernel that uses the context takes it next, as 32-bit words, and then the number to report if it fails.
"""

from __future__ import annotations

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import Expr
from buildtc.kernels import ir
from buildtc.toolchains.llvm_printer import Printer, element_type, splat, vector_type


def print_kernel(kernel: ir.Kernel) -> str:
    printer = _PtxPrinter(kernel, "i32")
    if printer.indices.largest >= 2**31:
        printer = _PtxPrinter(kernel, "i64")
    parameters = ", ".join(
        f"ptr addrspace(1) noalias {'readonly ' * bool(n)}%operand{n}" for n in range(len(kernel.images))
    )
    parameters += ", ptr addrspace(1) %context, i64 %step" * kernel.uses_context
    attributes = f'convergent nounwind "nvvm.maxntid"="{kernel.threads}" "nvvm.minctasm"="1"'
    shared = f"@{kernel.name}_stage = internal addrspace(3) global [{kernel.shared} x float] undef, align 16\n"
    return shared * bool(kernel.shared) + printer.function(
        f"define ptx_kernel void @{kernel.name}({parameters}) {attributes}"
    )


def _alignment(offset: Expr, lanes: int, dtype: str = "float32") -> int:
    """Every operand starts on a multiple of 16 bytes."""
    return min(16, ITEM_BYTES[dtype] * next(n for n in (4, 2, 1) if n <= lanes and offset.is_multiple_of(n)))


class _PtxPrinter(Printer):
    def __init__(self, kernel: ir.Kernel, index_type: str) -> None:
        super().__init__(kernel, index_type)
        words = {
            name: self.call("i32", f"nvvm.read.ptx.sreg.{reg}.x")
            for name, reg in ((ir.THREAD, "tid"), (ir.GROUP, "ctaid"))
        }
        for number in kernel.dims:
            place = self.emit(f"getelementptr i32, ptr addrspace(1) %context, i32 {number + 1}")
            words[f"d{number}"] = self.emit(f"load i32, ptr addrspace(1) {place}")
        for name, value in words.items():
            self.indices.symbols[name] = value if index_type == "i32" else self.emit(f"zext i32 {value} to i64")
        self.block(kernel.body)

    def pointer(self, operand: int) -> str:
        if operand == ir.SHARED:
            return f"ptr addrspace(3) @{self.kernel.name}_stage"
        return f"ptr addrspace(1) %operand{operand}"

    def fail(self) -> None:
        self.lines.append(f"store i32 {self.emit('trunc i64 %step to i32')}, ptr addrspace(1) %context")

    def particular(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Load(target):
                self.values[target] = self._load(statement)
            case ir.Store(operand, offset, value, active) if active == value.lanes:
                address = self.address(operand, offset)
                self.lines.append(
                    f"store {self.typed(value)}, {address}, align {_alignment(offset, active, value.dtype)}"
                )
            case ir.Store(operand, offset, value, active):
                for lane in range(active):
                    element = self.emit(f"extractelement {self.typed(value)}, i32 {lane}")
                    self.lines.append(
                        f"store {element_type(value.dtype)} {element}, {self.address(operand, offset + lane)}"
                    )
            case ir.AsyncCopy():
                self._copy(statement)
            case ir.WaitForCopies():
                self.call("void", "nvvm.cp.async.commit.group")
                self.call("void", "nvvm.cp.async.wait.group", "i32 0")
            case ir.Barrier():
                self.call("void", "nvvm.barrier.cta.sync.aligned.all", "i32 0")
            case ir.Loop(name, extent, _, body):  # A round for each thread of the grid.
                symbols, integer, threads = self.indices.symbols, self.index_type, self.kernel.threads
                self.indices.largest = max(self.indices.largest, extent.high + threads)
                first = self.emit(f"mul {integer} {symbols[ir.GROUP]}, {threads}")
                symbols[name] = self.emit(f"add {integer} {first}, {symbols[ir.THREAD]}")
                self.branch(self.emit(f"icmp ult {integer} {symbols[name]}, {self.indices.value(extent)}"), body)
            case _:
                super().particular(statement)

    def _load(self, load: ir.Load) -> str:
        vector, offset = vector_type(load.target), load.offset
        if load.active == load.target.lanes:
            address = self.address(load.operand, offset)
            return self.emit(f"load {vector}, {address}, align {_alignment(offset, load.active, load.target.dtype)}")
        value, scalar = splat(load.target, load.fill), element_type(load.target.dtype)
        for lane in range(load.active):
            element = self.emit(f"load {scalar}, {self.address(load.operand, offset + lane)}")
            value = self.emit(f"insertelement {vector} {value}, {scalar} {element}, i32 {lane}")
        return value

    def _copy(self, copy: ir.AsyncCopy) -> None:
        """Where the guards fail it copies no bytes, from an address that is valid, and the hardware writes zeros."""
        assert _alignment(copy.source, copy.lanes) == _alignment(copy.target, copy.lanes) == copy.lanes * 4
        size, source = str(copy.lanes * 4), self.address(copy.operand, copy.source)
        intrinsic = f"nvvm.cp.async.ca.shared.global.{size}.s"
        if copy.guards:
            valid = self.indices.condition(copy.guards)
            size = self.emit(f"select i1 {valid}, i32 {size}, i32 0")
            source = f"ptr addrspace(1) {self.emit(f'select i1 {valid}, {source}, {self.pointer(copy.operand)}')}"
        self.call("void", intrinsic, self.address(ir.SHARED, copy.target), source, f"i32 {size}")
