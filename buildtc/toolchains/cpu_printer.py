"""Prints a CPU kernel, which does one of `parts` equal parts of each shared loop.

`scratch` is the thread's own memory. It holds what the thread left there in the parts from `since` to this one.
"""

from __future__ import annotations

from buildtc.artifacts.cpu_abi import CONTEXT_DIMS, CONTEXT_ERROR, STATUS_BAD_INDEX
from buildtc.kernels import ir
from buildtc.toolchains.llvm_printer import Printer, constants, splat, stored_var, suffix, vector_type


def print_kernel(kernel: ir.Kernel) -> str:
    printer = _CpuPrinter(kernel, "i64")
    for operand in range(len(kernel.images)):
        if 0 < operand <= len(kernel.scratch):
            pointer = f"getelementptr i8, ptr %scratch, i64 {sum(kernel.scratch[: operand - 1])}"
        else:
            slot = printer.emit(f"getelementptr ptr, ptr %operands, i64 {max(0, operand - len(kernel.scratch))}")
            pointer = f"load ptr, ptr {slot}"
        printer.lines.append(f"%operand{operand} = {pointer}")
    for number in kernel.dims:
        dims = printer.emit(f"load ptr, ptr {printer.emit(f'getelementptr i8, ptr %context, i64 {CONTEXT_DIMS}')}")
        place = printer.emit(f"getelementptr i64, ptr {dims}, i64 {number}")
        printer.indices.symbols[f"d{number}"] = printer.emit(f"load i64, ptr {place}")
    printer.block(kernel.body)
    signature = f"void @{kernel.name}(ptr %operands, i64 %part, i64 %parts, ptr %context, ptr %scratch, i64 %since)"
    return printer.function(f'define hidden {signature} nounwind "min-legal-vector-width"="512"')


def _mask(var: ir.Var, active: int) -> str:
    return constants("i1", tuple(int(lane < active) for lane in range(var.lanes)))


class _CpuPrinter(Printer):
    def pointer(self, operand: int) -> str:
        return f"ptr %operand{operand}"

    def fail(self) -> None:
        error = self.emit(f"getelementptr i8, ptr %context, i64 {CONTEXT_ERROR}")
        self.lines.append(f"store atomic i32 {STATUS_BAD_INDEX}, ptr {error} monotonic, align 4")

    def particular(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Load(target):
                self.values[target] = self._load(statement)
            case ir.Store(operand, offset, value, active):
                dtype, address = self.kernel.dtypes[operand], self.address(operand, offset)
                stored = self.narrowed(value, dtype)
                if active == value.lanes:
                    self.lines.append(f"store {stored}, {address}, align 1")
                else:
                    intrinsic = f"masked.store.{suffix(stored_var(value, dtype))}.p0"
                    self.call("void", intrinsic, stored, address, _mask(value, active))
            case ir.Prefetch(operand, offset):  # For reading, into L2.
                self.call("void", "prefetch.p0", self.address(operand, offset), "i32 0", "i32 2", "i32 1")
            case ir.Loop(_, extent):
                rounds = self.indices.value(extent)
                parts = ("%since", "%part", self.emit("add i64 %part, 1"))
                since, begin, end = (
                    self.emit(f"udiv i64 {self.emit(f'mul i64 {rounds}, {n}')}, %parts") for n in parts
                )
                self.indices.symbols[ir.UNBROKEN] = since
                self.loop(statement, begin, end)
            case _:
                super().particular(statement)

    def _load(self, load: ir.Load) -> str:
        target, address = load.target, self.address(load.operand, load.offset)
        dtype = self.moved_as(load.operand, target)
        stored = stored_var(target, dtype)
        vector, narrow = vector_type(stored), stored.dtype != target.dtype
        if load.active == target.lanes:
            return self.widened(self.emit(f"load {vector}, {address}, align 1"), target.lanes, dtype)
        mask, others = _mask(target, load.active), f"{vector} {splat(stored, 0 if narrow else load.fill)}"
        value = self.widened(
            self.call(vector, f"masked.load.{suffix(stored)}.p0", address, mask, others), target.lanes, dtype
        )
        if narrow and load.fill:
            vector = vector_type(target)
            return self.emit(f"select {mask}, {vector} {value}, {vector} {splat(target, load.fill)}")
        return value
