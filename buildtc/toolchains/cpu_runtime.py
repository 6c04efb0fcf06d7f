"""The code that every CPU library shares, as LLVM IR: the thread pool, the step loop and the CPUID check.

It keeps no global state, and needs only the C library. A step is cut into parts that threads claim one at
a time, from their own share first. The caller claims parts too, and waits only for parts that were claimed.
So a run finishes, with the same result, when workers are asleep, descheduled, or lost to a fork.
Fields are stored with release and read with acquire ordering or stronger, which is what Arm needs.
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
    SCRATCH_BYTES,
    STATUS_OK,
)
from buildtc.toolchains import cpu_probe

_I8, _I32, _I64, _PTR, _VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()
_I1 = ir.IntType(1)
_KERNEL = ir.FunctionType(_VOID, [_PTR, _I64, _I64, _PTR, _PTR, _I64])

# A pool, as (byte offset, type). Fields that different threads write are two cache lines apart.
_EPOCH = (0, _I32)  # Counts published steps. Workers sleep on it.
_STOP = (4, _I32)
_THREADS = (8, _I64)
_JOB_KERNEL, _JOB_OPERANDS, _JOB_CONTEXT = (16, _PTR), (24, _PTR), (32, _PTR)
_JOB_SHARE, _JOB_PARTS, _JOB_NUMBER = (40, _I64), (48, _I64), (56, _I64)
_DONE = (128, _I64)
_SLEEPERS, _BUSY, _STARTED = (256, _I32), (260, _I32), (264, _I64)
_LAST_ALONE = (272, _I64)  # When the last run ended that left the workers asleep, in nanoseconds.
_SLOTS, _SLOT_BYTES = 384, 128
_SLOT_UNCLAIMED, _SLOT_THREAD = (0, _I64), (8, _I64)
# After the slots comes each worker's scratch memory. The caller's is the start of the workspace.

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
_BURST_NANOSECONDS = 50_000  # A run that follows another this closely will probably have more behind it.
_CLOCK_MONOTONIC = 1
_FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 128, 129

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98}
# Arm's YIELD takes no time on most cores, so a full ISB is the pause there.
_PAUSE = {"x86_64": ("llvm.x86.sse2.pause", ()), "aarch64": ("llvm.aarch64.isb", (_I32(15),))}

# All that a library may call. LLVM itself turns some loads and stores into the last three.
LIBC = "libc.so.6"
_LIBC_FUNCTIONS = (
    *("aligned_alloc", "clock_gettime", "free", "pthread_create", "pthread_join", "sched_yield", "syscall"),
    *("memcpy", "memmove", "memset"),
)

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

    def external(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args], var_arg=name == "syscall")
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), args)

    def futex(self, pool: ir.Value, operation: int, value: ir.Value) -> None:
        number, word = _I64(_SYS_FUTEX[self.module.triple]), self.field(pool, _EPOCH)
        self.external("syscall", _I64, number, word, _I64(operation), self.zext(value, _I64), _PTR(None))

    def now(self, timespec: ir.Value) -> ir.Value:
        """In nanoseconds. `timespec` is memory for the call."""
        self.external("clock_gettime", _I32, _I32(_CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = (self.load(self.field(timespec, (offset, _I64)), typ=_I64) for offset in (0, 8))
        return self.add(self.mul(seconds, _I64(10**9)), nanoseconds)

    def spin(self, count: ir.Value) -> None:
        """Wait a moment, and now and then let a thread that shares this core run."""
        intrinsic, args = _PAUSE[self.module.triple]
        self.external(intrinsic, _VOID, *args)
        last = _I64(_SPINS_BEFORE_YIELD - 1)
        with self.if_then(self.icmp_signed("==", self.and_(count, last), last)):
            self.external("sched_yield", _I32)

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


def libc_source() -> str:
    """A stand-in to link against, so that a library names the C library and can call nothing else."""
    return "\n".join(f"define void @{name}() nounwind {{ ret void }}" for name in _LIBC_FUNCTIONS)


def source(architecture: str) -> str:
    module = ir.Module("runtime")
    module.triple = architecture
    claim = _claim(module)
    wake = _wake(module)
    _create_pool(module, _worker(module, claim))
    _destroy_pool(module, wake)
    _run(module, _share(module, claim, wake))
    return f"{module}\n{cpu_probe.source(architecture)}"


def _claim(module: ir.Module) -> ir.Function:
    """Runs unclaimed parts until there are none. The job is read only after a claim, which keeps it alive."""
    f = _Function(module, "pool.claim", _VOID, _PTR, _I64, _PTR)
    pool, own, scratch = f.args
    # The job and the part that would continue this thread's unbroken series of parts, and where that series began.
    awaited_job, awaited_part, since = (f.alloca(_I64) for _ in range(3))
    for variable in (awaited_job, awaited_part, since):
        f.store(_I64(-1), variable)
    threads = f.get(pool, _THREADS)
    with f.count_to(threads) as turn:
        number = f.urem(f.add(own, turn), threads)
        slot = f.element(pool, number, _SLOT_BYTES, _SLOTS)
        with f.count_while(lambda _: f.icmp_signed(">", f.get(slot, _SLOT_UNCLAIMED), _I64(0))):
            left = f.bump(slot, _SLOT_UNCLAIMED, -1)
            with f.if_then(f.icmp_signed(">", left, _I64(0))):
                part = f.sub(f.mul(f.add(number, _I64(1)), f.get(pool, _JOB_SHARE)), left)
                job = [f.get(pool, field) for field in (_JOB_KERNEL, _JOB_OPERANDS, _JOB_PARTS, _JOB_CONTEXT)]
                same_job = f.icmp_signed("==", f.load(awaited_job), f.get(pool, _JOB_NUMBER))
                continues = f.and_(same_job, f.icmp_signed("==", f.load(awaited_part), part))
                f.store(f.select(continues, f.load(since), part), since)
                f.store(f.get(pool, _JOB_NUMBER), awaited_job)
                f.store(f.add(part, _I64(1)), awaited_part)
                f.call_kernel(job[0], job[1], part, job[2], job[3], scratch, f.load(since))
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
    number = f.bump(pool, _STARTED, 1)
    own = f.add(number, _I64(1))
    scratch = f.element(f.element(pool, f.get(pool, _THREADS), _SLOT_BYTES, _SLOTS), number, SCRATCH_BYTES)
    with f.count_while(lambda _: _I1(1)):
        seen = f.get(pool, _EPOCH)
        with f.if_then(f.icmp_signed("!=", f.get(pool, _STOP), _I32(0))):
            f.ret(_PTR(None))
        f.call(claim, [pool, own, scratch])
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
    scratch = f.mul(f.sub(threads, _I64(1)), _I64(SCRATCH_BYTES))
    pool = f.external("aligned_alloc", _PTR, _I64(_SLOT_BYTES), f.add(size, scratch))
    with f.if_then(f.icmp_unsigned("==", pool, _PTR(None))):
        f.ret(pool)
    f.external("memset", _PTR, pool, _I32(0), size)
    f.set(pool, _THREADS, threads)
    with f.count_to(f.sub(threads, _I64(1))) as number:
        slot = f.element(pool, number, _SLOT_BYTES, _SLOTS)
        failure = f.external("pthread_create", _I32, f.field(slot, _SLOT_THREAD), _PTR(None), worker, pool)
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
                f.external("pthread_join", _I32, thread, _PTR(None))
        f.external("free", _VOID, pool)
    f.ret_void()


def _share(module: ir.Module, claim: ir.Function, wake: ir.Function) -> ir.Function:
    """Runs one kernel on the pool, in at most `useful` parts."""
    f = _Function(module, "pool.share", _VOID, _PTR, _PTR, _PTR, _I64, _PTR, _PTR)
    pool, kernel, operands, useful, context, scratch = f.args
    shares = f.smaller(f.get(pool, _THREADS), useful)
    each = f.smaller(f.udiv(useful, shares), _I64(_PARTS_PER_SHARE))
    parts = f.mul(shares, each)
    job = {
        _JOB_KERNEL: kernel,
        _JOB_OPERANDS: operands,
        _JOB_CONTEXT: context,
        _JOB_SHARE: each,
        _JOB_PARTS: parts,
        _JOB_NUMBER: f.add(f.get(pool, _JOB_NUMBER), _I64(1)),
    }
    for field, value in {_DONE: _I64(0), **job}.items():
        f.set(pool, field, value)
    with f.count_to(shares) as number:
        f.set(f.element(pool, number, _SLOT_BYTES, _SLOTS), _SLOT_UNCLAIMED, each)
    f.call(wake, [pool])
    f.call(claim, [pool, _I64(0), scratch])
    with f.count_while(lambda _: f.icmp_signed("<", f.get(pool, _DONE), parts)) as spins:
        f.spin(spins)
    f.ret_void()
    return f.function


def _run(module: ir.Module, share: ir.Function) -> None:
    """Runs `count` steps in order, until one sets the error word. `operands` has room for those of any step."""
    f = _Function(module, "runtime.run", _I32, _PTR, _I64, _I64, _PTR, _PTR, _PTR, _PTR, _PTR, _I1)
    steps, first, count, places, arguments, operands, context, scratch, is_brief = f.args
    owned, lets_sleep = f.alloca(_I1), f.alloca(_I1)
    timespec = f.inttoptr(f.ptrtoint(f.alloca(_I64, 2), _I64), _PTR)
    f.store(_I1(0), owned)
    f.store(_I1(0), lets_sleep)
    f.set(context, _CONTEXT_ERROR, _I32(STATUS_OK))
    pool = f.get(context, _CONTEXT_POOL)
    # A pool serves one run at a time. A run that finds it taken stays on its own thread.
    with f.if_then(f.icmp_unsigned("!=", pool, _PTR(None))):
        was_busy = f.atomic_rmw("xchg", f.field(pool, _BUSY), _I32(1), "seq_cst")
        f.store(f.icmp_signed("==", was_busy, _I32(0)), owned)
        # So does a brief one that would be over before sleeping workers were of use, unless it is one of a burst.
        with f.if_then(f.and_(is_brief, f.icmp_signed(">", f.get(pool, _SLEEPERS), _I32(0)))):
            pause = f.sub(f.now(timespec), f.get(pool, _LAST_ALONE))
            f.store(f.icmp_signed(">", pause, _I64(_BURST_NANOSECONDS)), lets_sleep)
    shares = f.and_(f.load(owned), f.not_(f.load(lets_sleep)))

    def more(number: ir.Value) -> ir.Value:
        healthy = f.icmp_signed("==", f.get(context, _CONTEXT_ERROR), _I32(STATUS_OK))
        return f.and_(f.icmp_signed("<", number, count), healthy)

    with f.count_while(more) as done:
        number = f.add(first, done)
        f.set(context, _CONTEXT_ERROR_STEP, f.trunc(number, _I32))
        step = f.element(steps, number, _STEP_BYTES)
        with f.count_to(f.get(step, _STEP_COUNT)) as operand:
            place = f.element(places, f.add(f.get(step, _STEP_FIRST), operand), _PLACE_BYTES)
            base = f.load(f.element(arguments, f.get(place, _PLACE_ARGUMENT), 8), typ=_PTR)
            f.store(f.element(base, f.get(place, _PLACE_OFFSET), 1), f.element(operands, operand, 8))
        kernel, useful = f.get(step, _STEP_KERNEL), f.get(step, _STEP_PARTS)
        with f.if_else(f.and_(shares, f.icmp_signed(">", useful, _I64(1)))) as (together, alone):
            with together:
                f.call(share, [pool, kernel, operands, useful, context, scratch])
            with alone:
                f.call_kernel(kernel, operands, _I64(0), _I64(1), context, scratch, _I64(0))
    with f.if_then(f.load(owned)):
        with f.if_then(f.load(lets_sleep)):
            f.set(pool, _LAST_ALONE, f.now(timespec))
        f.set(pool, _BUSY, _I32(0))
    f.ret(f.get(context, _CONTEXT_ERROR))
