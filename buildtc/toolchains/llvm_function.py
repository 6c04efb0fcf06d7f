"""Writes one LLVM function by hand, with loops, and with records whose fields are safe to share between threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
PTR, VOID = ir.PointerType(), ir.VoidType()

_Field = tuple[int, ir.Type]  # Its byte offset and its type.


class Function(ir.IRBuilder):  # type: ignore[misc]
    def __init__(self, module: ir.Module, name: str, result: ir.Type, *parameters: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, parameters), name)
        function.linkage = "hidden"
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.args = function.args

    def element(self, table: ir.Value, number: ir.Value, size: int, start: int = 0) -> ir.Value:
        return self.gep(table, [self.add(self.mul(number, I64(size)), I64(start))], source_etype=I8)

    def field(self, record: ir.Value, field: _Field) -> ir.Value:
        return self.gep(record, [I64(field[0])], source_etype=I8)

    def get(self, record: ir.Value, field: _Field) -> ir.Value:
        return self.load_atomic(self.field(record, field), "seq_cst", _width(field), typ=field[1])

    def set(self, record: ir.Value, field: _Field, value: ir.Value) -> None:
        value = self.ptrtoint(value, I64) if field[1] == PTR else value
        self.store_atomic(value, self.pointer_to(value.type, self.field(record, field)), "release", _width(field))

    def bump(self, record: ir.Value, field: _Field, amount: int) -> ir.Value:
        """Returns the value from before."""
        return self.atomic_rmw("add", self.field(record, field), field[1](amount), "seq_cst")

    def smaller(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed("<", left, right), left, right)

    def external(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args], var_arg=name == "syscall")
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), args)

    @contextmanager
    def count_while(self, condition: Callable[[ir.Value], ir.Value]) -> Iterator[ir.Value]:
        before = self.block
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        counter = self.phi(I64)
        counter.add_incoming(I64(0), before)
        self.cbranch(condition(counter), body, end)
        self.position_at_end(body)
        yield counter
        counter.add_incoming(self.add(counter, I64(1)), self.block)
        self.branch(head)
        self.position_at_end(end)

    @contextmanager
    def count_to(self, limit: ir.Value) -> Iterator[ir.Value]:
        with self.count_while(lambda counter: self.icmp_signed("<", counter, limit)) as counter:
            yield counter

    def pointer_to(self, pointee: ir.Type, pointer: ir.Value) -> ir.Value:
        """llvmlite takes only typed pointers for atomic stores and indirect calls."""
        return self.inttoptr(self.ptrtoint(pointer, I64), ir.PointerType(pointee))


def _width(field: _Field) -> int:
    return 4 if field[1] == I32 else 8
