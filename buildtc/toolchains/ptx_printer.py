"""Prints a kernel as LLVM IR for NVPTX. Its parameters are the operands, and it declares its shared memory.

A kernel that uses the context takes it next, as 32-bit words, and then the number to report if it fails.
"""

from __future__ import annotations

from buildtc.artifacts.dtypes import ITEM_BYTES
from buildtc.artifacts.expressions import Expr
from buildtc.kernels import ir
from buildtc.toolchains.llvm_printer import Printer, element_type, splat, stored_var, vector_type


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


def _alignment(offset: Expr, lanes: int, dtype: str) -> int:
    """Every operand starts on a multiple of 16 bytes."""
    return min(16, ITEM_BYTES[dtype] * next(n for n in (8, 4, 2, 1) if n <= lanes and offset.is_multiple_of(n)))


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
        if operand <= ir.SHARED:
            return f"ptr addrspace(3) @{self.kernel.name}_stage"
        return f"ptr addrspace(1) %operand{operand}"

    def fail(self) -> None:
        self.lines.append(f"store i32 {self.emit('trunc i64 %step to i32')}, ptr addrspace(1) %context")

    def particular(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Load(target):
                self.values[target] = self._load(statement)
            case ir.Store():
                self._store(statement)
            case ir.LoadFragments(target, operand, offset, transposed):
                assert _alignment(offset, 8, self.kernel.dtype(operand)) == 16
                intrinsic = f"nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16.p3"
                self.values[target] = self._across_warp(target, intrinsic, self.address(operand, offset))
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

    def _compute(self, statement: ir.Compute) -> str:
        if not statement.op.startswith("mma_"):
            return super()._compute(statement)
        left, right, totals = (self._elements(arg) for arg in statement.args if isinstance(arg, ir.Var))
        pairs, types = left + right, "bf16"
        if statement.op == "mma_float16":  # LLVM names this one by its sums, and wants its pairs typed.
            pairs, types = [f"<2 x half> {self.emit(f'bitcast {pair} to <2 x half>')}" for pair in pairs], "f32.f32"
        return self._across_warp(statement.target, f"nvvm.mma.m16n8k{8 * len(right)}.row.col.{types}", *pairs, *totals)

    def _elements(self, var: ir.Var) -> list[str]:
        lanes = (self.emit(f"extractelement {self.typed(var)}, i32 {lane}") for lane in range(var.lanes))
        return [f"{element_type(var.dtype)} {lane}" for lane in lanes]

    def _across_warp(self, target: ir.Var, intrinsic: str, *args: str) -> str:
        """Calls what a whole warp must execute together, and makes a vector of the registers that it gives."""
        element, value = element_type(target.dtype), "poison"
        record = f"{{{', '.join([element] * target.lanes)}}}"
        registers = self.call(record, intrinsic, *args)
        self.lines[-1] += " convergent"
        for lane in range(target.lanes):
            register = self.emit(f"extractvalue {record} {registers}, {lane}")
            value = self.emit(f"insertelement {vector_type(target)} {value}, {element} {register}, i32 {lane}")
        return value

    def _load(self, load: ir.Load) -> str:
        target, dtype = load.target, self.moved_as(load.operand, load.target)

        def adjacent(offset: Expr, lanes: int) -> str:
            stored, address = stored_var(ir.Var(-1, lanes, target.dtype), dtype), self.address(load.operand, offset)
            bits = self.emit(f"load {vector_type(stored)}, {address}, align {_alignment(offset, lanes, dtype)}")
            return self.widened(bits, lanes, dtype)

        if load.active == target.lanes:
            return adjacent(load.offset, load.active)
        value, scalar = splat(target, load.fill), element_type(target.dtype)
        for lane in range(load.active):
            element = self.emit(f"extractelement <1 x {scalar}> {adjacent(load.offset + lane, 1)}, i32 0")
            value = self.emit(f"insertelement {vector_type(target)} {value}, {scalar} {element}, i32 {lane}")
        return value

    def _store(self, store: ir.Store) -> None:
        operand, offset, dtype = store.operand, store.offset, self.moved_as(store.operand, store.value)
        stored = self.narrowed(store.value, dtype)
        if store.active == store.value.lanes:
            address = self.address(operand, offset)
            self.lines.append(f"store {stored}, {address}, align {_alignment(offset, store.active, dtype)}")
            return
        for lane in range(store.active):
            element = self.emit(f"extractelement {stored}, i32 {lane}")
            self.lines.append(f"store {element_type(dtype)} {element}, {self.address(operand, offset + lane)}")

    def _copy(self, copy: ir.AsyncCopy) -> None:
        """Where the guards fail it copies no bytes, from an address that is valid, and the hardware writes zeros."""
        dtype = self.kernel.dtype(copy.operand)
        size, source = str(copy.lanes * ITEM_BYTES[dtype]), self.address(copy.operand, copy.source)
        assert _alignment(copy.source, copy.lanes, dtype) == _alignment(copy.target, copy.lanes, dtype) == int(size)
        intrinsic = f"nvvm.cp.async.ca.shared.global.{size}.s"
        if copy.guards:
            valid = self.indices.condition(copy.guards)
            size = self.emit(f"select i1 {valid}, i32 {size}, i32 0")
            source = f"ptr addrspace(1) {self.emit(f'select i1 {valid}, {source}, {self.pointer(copy.operand)}')}"
        self.call("void", intrinsic, self.address(ir.SHARED_AS[dtype], copy.target), source, f"i32 {size}")
