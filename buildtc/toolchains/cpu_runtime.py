"""The code that every CPU library shares, as LLVM IR: the thread pool, the step loop and the CPUID check.

It keeps no global state, and needs only the C library. A step is cut into parts that threads claim one at
a time, from their own share first. The caller claims parts too, and waits only for parts that were claimed.
So a run finishes, with the same result, when workers are asleep, descheduled, or lost to a fork.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from buildtc.artifacts.cpu_abi import (
    CONTEXT_ERROR,
    CONTEXT_ERROR_STEP,
    CONTEXT_POOL,
    MAX_THREADS,
    STATUS_OK,
    X86_FEATURES,
)

_I8, _I32, _I64, _PTR, _VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()
_KERNEL = ir.FunctionType(_VOID, [_PTR, _I64, _I64, _PTR])

# A pool, as (byte offset, type). Fields that different threads write are two cache lines apart.
_EPOCH = (0, _I32)  # Counts published steps. Workers sleep on it.
_STOP = (4, _I32)
_THREADS = (8, _I64)
_JOB_KERNEL, _JOB_OPERANDS, _JOB_CONTEXT = (16, _PTR), (24, _PTR), (32, _PTR)
_JOB_SHARE, _JOB_PARTS = (40, _I64), (48, _I64)
_DONE = (128, _I64)
_SLEEPERS, _BUSY, _STARTED = (256, _I32), (260, _I32), (264, _I64)
_SLOTS, _SLOT_BYTES = 384, 128
_SLOT_UNCLAIMED, _SLOT_THREAD = (0, _I64), (8, _I64)

_CONTEXT_POOL, _CONTEXT_ERROR, _CONTEXT_ERROR_STEP = (
    (CONTEXT_POOL, _PTR),
    (CONTEXT_ERROR, _I32),
    (CONTEXT_ERROR_STEP, _I32),
)

# The tables that `cpu_entry` writes.
STEP_TYPE, _STEP_BYTES = "{ptr, i64, i64, i64}", 32
_STEP_KERNEL, _STEP_FIRST, _STEP_COUNT, _STEP_PARTS = (0, _PTR), (8, _I64), (16, _I64), (24, _I64)
PLACE_TYPE, _PLACE_BYTES = "{i64, i64}", 16
_PLACE_ARGUMENT, _PLACE_OFFSET = (0, _I64), (8, _I64)

_PARTS_PER_SHARE = 4  # Enough for a thread that is ahead to help one that is behind.
_SPINS_BEFORE_SLEEP = 1 << 13  # A fraction of a millisecond: longer than the gap between two runs.
_SPINS_BEFORE_YIELD = 1 << 9
_SYS_FUTEX, _FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 202, 128, 129

_Field = tuple[int, ir.Type]


class _Function(ir.IRBuilder):  # type: ignore[misc]
    """An IR builder with loops and record fields."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, *parameters: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, parameters), name)
        function.linkage = "hidden"
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.args = function.args

    def element(self, table: ir.Value, number: ir.Value, size: int, start: int = 0) -> ir.Value:
        return self.gep(table, [self.add(self.mul(number, _I64(size)), _I64(start))], source_etype=_I8)

    def field(self, record: ir.Value, field: _Field) -> ir.Value:
        return self.gep(record, [_I64(field[0])], source_etype=_I8)

    def get(self, record: ir.Value, field: _Field) -> ir.Value:
        return self.load_atomic(self.field(record, field), "seq_cst", _width(field), typ=field[1])

    def set(self, record: ir.Value, field: _Field, value: ir.Value) -> None:
        value = self.ptrtoint(value, _I64) if field[1] == _PTR else value
        self.store_atomic(value, self.pointer_to(value.type, self.field(record, field)), "release", _width(field))

    def bump(self, record: ir.Value, field: _Field, amount: int) -> ir.Value:
        """Returns the value from before."""
        return self.atomic_rmw("add", self.field(record, field), field[1](amount), "seq_cst")

    def smaller(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed("<", left, right), left, right)

    def libc(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args], var_arg=name == "syscall")
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), args)

    def futex(self, pool: ir.Value, operation: int, value: ir.Value) -> None:
        self.libc("syscall", _I64, _I64(_SYS_FUTEX), self.field(pool, _EPOCH), _I32(operation), value, _PTR(None))

    def spin(self, count: ir.Value) -> None:
        """Wait a moment, and now and then let a thread that shares this core run."""
        self.asm(ir.FunctionType(_VOID, []), "pause", "", [], side_effect=True)
        last = _I64(_SPINS_BEFORE_YIELD - 1)
        with self.if_then(self.icmp_signed("==", self.and_(count, last), last)):
            self.libc("sched_yield", _I32)

    @contextmanager
    def count_while(self, condition: Callable[[ir.Value], ir.Value]) -> Iterator[ir.Value]:
        before = self.block
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        counter = self.phi(_I64)
        counter.add_incoming(_I64(0), before)
        self.cbranch(condition(counter), body, end)
        self.position_at_end(body)
        yield counter
        counter.add_incoming(self.add(counter, _I64(1)), self.block)
        self.branch(head)
        self.position_at_end(end)

    @contextmanager
    def count_to(self, limit: ir.Value) -> Iterator[ir.Value]:
        with self.count_while(lambda counter: self.icmp_signed("<", counter, limit)) as counter:
            yield counter

    def pointer_to(self, pointee: ir.Type, pointer: ir.Value) -> ir.Value:
        """llvmlite takes only typed pointers for atomic stores and indirect calls."""
        return self.inttoptr(self.ptrtoint(pointer, _I64), ir.PointerType(pointee))

    def call_kernel(self, kernel: ir.Value, *args: ir.Value) -> None:
        self.call(self.pointer_to(_KERNEL, kernel), args)


def _width(field: _Field) -> int:
    return 4 if field[1] == _I32 else 8


def source() -> str:
    module = ir.Module("runtime")
    claim = _claim(module)
    wake = _wake(module)
    _create_pool(module, _worker(module, claim))
    _destroy_pool(module, wake)
    _run(module, _share(module, claim, wake))
    _cpu_features(module)
    return str(module)


def _claim(module: ir.Module) -> ir.Function:
    """Runs unclaimed parts until there are none. The job is read only after a claim, which keeps it alive."""
    f = _Function(module, "pool.claim", _VOID, _PTR, _I64)
    pool, own = f.args
    threads = f.get(pool, _THREADS)
    with f.count_to(threads) as turn:
        number = f.urem(f.add(own, turn), threads)
        slot = f.element(pool, number, _SLOT_BYTES, _SLOTS)
        with f.count_while(lambda _: f.icmp_signed(">", f.get(slot, _SLOT_UNCLAIMED), _I64(0))):
            left = f.bump(slot, _SLOT_UNCLAIMED, -1)
            with f.if_then(f.icmp_signed(">", left, _I64(0))):
                part = f.sub(f.mul(f.add(number, _I64(1)), f.get(pool, _JOB_SHARE)), left)
                job = [f.get(pool, field) for field in (_JOB_KERNEL, _JOB_OPERANDS, _JOB_PARTS, _JOB_CONTEXT)]
                f.call_kernel(job[0], job[1], part, job[2], job[3])
                f.bump(pool, _DONE, 1)
    f.ret_void()
    return f.function


def _wake(module: ir.Module) -> ir.Function:
    f = _Function(module, "pool.wake", _VOID, _PTR)
    (pool,) = f.args
    f.bump(pool, _EPOCH, 1)
    with f.if_then(f.icmp_signed(">", f.get(pool, _SLEEPERS), _I32(0))):
        f.futex(pool, _FUTEX_WAKE_PRIVATE, _I32(MAX_THREADS))
    f.ret_void()
    return f.function


def _worker(module: ir.Module, claim: ir.Function) -> ir.Function:
    f = _Function(module, "pool.worker", _PTR, _PTR)
    (pool,) = f.args
    own = f.add(f.bump(pool, _STARTED, 1), _I64(1))
    with f.count_while(lambda _: ir.IntType(1)(1)):
        seen = f.get(pool, _EPOCH)
        with f.if_then(f.icmp_signed("!=", f.get(pool, _STOP), _I32(0))):
            f.ret(_PTR(None))
        f.call(claim, [pool, own])
        with f.count_while(lambda _: f.icmp_signed("==", f.get(pool, _EPOCH), seen)) as spins:
            f.spin(spins)
            with f.if_then(f.icmp_signed(">=", spins, _I64(_SPINS_BEFORE_SLEEP))):
                f.bump(pool, _SLEEPERS, 1)
                f.futex(pool, _FUTEX_WAIT_PRIVATE, seen)
                f.bump(pool, _SLEEPERS, -1)
    f.unreachable()
    return f.function


def _create_pool(module: ir.Module, worker: ir.Function) -> None:
    """Returns null, which runs on the calling thread, for one thread or when there is no memory."""
    f = _Function(module, "runtime.create_pool", _PTR, _I32)
    threads = f.smaller(f.sext(f.args[0], _I64), _I64(MAX_THREADS))
    with f.if_then(f.icmp_signed("<", threads, _I64(2))):
        f.ret(_PTR(None))
    size = f.add(f.mul(threads, _I64(_SLOT_BYTES)), _I64(_SLOTS))
    pool = f.libc("aligned_alloc", _PTR, _I64(_SLOT_BYTES), size)
    with f.if_then(f.icmp_unsigned("==", pool, _PTR(None))):
        f.ret(pool)
    f.libc("memset", _PTR, pool, _I32(0), size)
    f.set(pool, _THREADS, threads)
    with f.count_to(f.sub(threads, _I64(1))) as number:
        slot = f.element(pool, number, _SLOT_BYTES, _SLOTS)
        failure = f.libc("pthread_create", _I32, f.field(slot, _SLOT_THREAD), _PTR(None), worker, pool)
        with f.if_then(f.icmp_signed("!=", failure, _I32(0))):  # The others will claim its share.
            f.set(slot, _SLOT_THREAD, _I64(0))
    f.ret(pool)


def _destroy_pool(module: ir.Module, wake: ir.Function) -> None:
    f = _Function(module, "runtime.destroy_pool", _VOID, _PTR)
    (pool,) = f.args
    with f.if_then(f.icmp_unsigned("!=", pool, _PTR(None))):
        f.set(pool, _STOP, _I32(1))
        f.call(wake, [pool])
        with f.count_to(f.get(pool, _THREADS)) as number:
            thread = f.get(f.element(pool, number, _SLOT_BYTES, _SLOTS), _SLOT_THREAD)
            with f.if_then(f.icmp_signed("!=", thread, _I64(0))):
                f.libc("pthread_join", _I32, thread, _PTR(None))
        f.libc("free", _VOID, pool)
    f.ret_void()


def _share(module: ir.Module, claim: ir.Function, wake: ir.Function) -> ir.Function:
    """Runs one kernel on the pool, in at most `useful` parts."""
    f = _Function(module, "pool.share", _VOID, _PTR, _PTR, _PTR, _I64, _PTR)
    pool, kernel, operands, useful, context = f.args
    shares = f.smaller(f.get(pool, _THREADS), useful)
    each = f.smaller(f.udiv(useful, shares), _I64(_PARTS_PER_SHARE))
    parts = f.mul(shares, each)
    job = {
        _JOB_KERNEL: kernel,
        _JOB_OPERANDS: operands,
        _JOB_CONTEXT: context,
        _JOB_SHARE: each,
        _JOB_PARTS: parts,
    }
    for field, value in {_DONE: _I64(0), **job}.items():
        f.set(pool, field, value)
    with f.count_to(shares) as number:
        f.set(f.element(pool, number, _SLOT_BYTES, _SLOTS), _SLOT_UNCLAIMED, each)
    f.call(wake, [pool])
    f.call(claim, [pool, _I64(0)])
    with f.count_while(lambda _: f.icmp_signed("<", f.get(pool, _DONE), parts)) as spins:
        f.spin(spins)
    f.ret_void()
    return f.function


def _run(module: ir.Module, share: ir.Function) -> None:
    """Runs the steps in order, until one sets the error word. `operands` is scratch space."""
    f = _Function(module, "runtime.run", _I32, _PTR, _I64, _PTR, _PTR, _PTR, _PTR)
    steps, count, places, arguments, operands, context = f.args
    f.set(context, _CONTEXT_ERROR, _I32(STATUS_OK))
    pool, before = f.get(context, _CONTEXT_POOL), f.block
    # A pool serves one run at a time. A run that finds it taken stays on its own thread.
    with f.if_then(f.icmp_unsigned("!=", pool, _PTR(None))):
        was_busy = f.atomic_rmw("xchg", f.field(pool, _BUSY), _I32(1), "seq_cst")
        taken, tried = f.icmp_signed("==", was_busy, _I32(0)), f.block
    owned = f.phi(taken.type)
    owned.add_incoming(taken.type(0), before)
    owned.add_incoming(taken, tried)

    def more(number: ir.Value) -> ir.Value:
        healthy = f.icmp_signed("==", f.get(context, _CONTEXT_ERROR), _I32(STATUS_OK))
        return f.and_(f.icmp_signed("<", number, count), healthy)

    with f.count_while(more) as number:
        f.set(context, _CONTEXT_ERROR_STEP, f.trunc(number, _I32))
        step = f.element(steps, number, _STEP_BYTES)
        with f.count_to(f.get(step, _STEP_COUNT)) as operand:
            place = f.element(places, f.add(f.get(step, _STEP_FIRST), operand), _PLACE_BYTES)
            base = f.load(f.element(arguments, f.get(place, _PLACE_ARGUMENT), 8), typ=_PTR)
            f.store(f.element(base, f.get(place, _PLACE_OFFSET), 1), f.element(operands, operand, 8))
        kernel, useful = f.get(step, _STEP_KERNEL), f.get(step, _STEP_PARTS)
        with f.if_else(f.and_(owned, f.icmp_signed(">", useful, _I64(1)))) as (together, alone):
            with together:
                f.call(share, [pool, kernel, operands, useful, context])
            with alone:
                f.call_kernel(kernel, operands, _I64(0), _I64(1), context)
    with f.if_then(owned):
        f.set(pool, _BUSY, _I32(0))
    f.ret(f.get(context, _CONTEXT_ERROR))


def _cpu_features(module: ir.Module) -> None:
    """A bit for each of X86_FEATURES that the CPU has, and whose registers the operating system saves."""
    f = _Function(module, "runtime.cpu_features", _I64)

    def instruction(name: str, constraints: str, results: int, *args: int) -> list[ir.Value]:
        signature = ir.FunctionType(ir.LiteralStructType([_I32] * results), [_I32] * len(args))
        registers = f.asm(signature, name, constraints, [_I32(arg) for arg in args], side_effect=True)
        return [f.extract_value(registers, number) for number in range(results)]

    def has(register: ir.Value, bits: int) -> ir.Value:
        return f.icmp_unsigned("==", f.and_(register, _I32(bits)), _I32(bits))

    leaves = {leaf: instruction("cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", 4, leaf, 0) for leaf in (0, 1, 7)}
    before = f.block
    with f.if_then(has(leaves[1][2], 1 << 27)):  # OSXSAVE
        enabled, asked = instruction("xgetbv", "={ax},={dx},{cx}", 2, 0)[0], f.block
    saved = f.phi(_I32)
    saved.add_incoming(_I32(0), before)
    saved.add_incoming(enabled, asked)
    found = _I64(0)
    for number, (name, _, leaf, register, bit) in enumerate(X86_FEATURES):
        state = 0xE6 if name.startswith("avx512") else 0 if "sse" in name else 0x06
        present = f.and_(f.icmp_unsigned(">=", leaves[0][0], _I32(leaf)), has(leaves[leaf][register], 1 << bit))
        found = f.or_(found, f.select(f.and_(present, has(saved, state)), _I64(1 << number), _I64(0)))
    f.ret(found)
