"""Prints a CPU kernel: `void name(ptr operands, i64 part, i64 parts, ptr context)`, which does one of `parts`
equal parts of each shared loop."""

from __future__ import annotations

from buildtc.artifacts.cpu_abi import CONTEXT_DIMS, CONTEXT_ERROR, STATUS_BAD_INDEX
from buildtc.kernels import ir
from buildtc.toolchains.llvm_printer import Printer, constants, splat, suffix, vector_type


def print_kernel(kernel: ir.Kernel) -> str:
    printer = _CpuPrinter(kernel, "i64")
    for operand in range(len(kernel.images)):
        slot = printer.emit(f"getelementptr ptr, ptr %operands, i64 {operand}")
        printer.lines.append(f"%operand{operand} = load ptr, ptr {slot}")
    for number in kernel.dims:
        dims = printer.emit(f"load ptr, ptr {printer.emit(f'getelementptr i8, ptr %context, i64 {CONTEXT_DIMS}')}")
        place = printer.emit(f"getelementptr i64, ptr {dims}, i64 {number}")
        printer.indices.symbols[f"d{number}"] = printer.emit(f"load i64, ptr {place}")
    printer.block(kernel.body)
    signature = f"void @{kernel.name}(ptr %operands, i64 %part, i64 %parts, ptr %context)"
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
            case ir.Load(target, operand, offset, active, fill):
                vector, address = vector_type(target), self.address(operand, offset)
                if active == target.lanes:
                    self.values[target] = self.emit(f"load {vector}, {address}, align 1")
                else:
                    args = (address, _mask(target, active), f"{vector} {splat(target, fill)}")
                    self.values[target] = self.call(vector, f"masked.load.{suffix(target)}.p0", *args)
            case ir.Store(operand, offset, value, active):
                address = self.address(operand, offset)
                if active == value.lanes:
                    self.lines.append(f"store {self.typed(value)}, {address}, align 1")
                else:
                    self.call(
                        "void", f"masked.store.{suffix(value)}.p0", self.typed(value), address, _mask(value, active)
                    )
            case ir.Prefetch(operand, offset):  # For reading, into L2.
                self.call("void", "prefetch.p0", self.address(operand, offset), "i32 0", "i32 2", "i32 1")
            case ir.Loop(_, extent):
                rounds = self.indices.value(extent)
                scaled = self.emit(f"mul i64 {rounds}, %part")
                bounds = (scaled, self.emit(f"add i64 {scaled}, {rounds}"))
                self.loop(statement, *(self.emit(f"udiv i64 {bound}, %parts") for bound in bounds))
            case _:
                super().particular(statement)
