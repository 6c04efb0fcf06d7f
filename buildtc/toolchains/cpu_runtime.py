"""The code that every CPU library shares, as LLVM IR: the thread pool, the step loop and the CPUID check.

It keeps no global state, and needs only the C library. A step is cut into parts that threads claim one at
a time, from their own share first. The caller claims parts too, and waits only for parts that were claimed.
So a run finishes, with the same result, when workers are asleep, descheduled, or lost to a fork.
Fields are stored with release and read with acquire ordering or stronger, which is what Arm needs.
"""

from __future__ import annotations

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
from buildtc.toolchains.llvm_function import I1, I32, I64, PTR, VOID, Function

_KERNEL = ir.FunctionType(VOID, [PTR, I64, I64, PTR, PTR, I64])

# A pool, as (byte offset, type). Fields that different threads write are two cache lines apart.
_EPOCH = (0, I32)  # Counts published steps. Workers sleep on it.
_STOP = (4, I32)
_THREADS = (8, I64)
_JOB_KERNEL, _JOB_OPERANDS, _JOB_CONTEXT = (16, PTR), (24, PTR), (32, PTR)
_JOB_SHARE, _JOB_PARTS, _JOB_NUMBER = (40, I64), (48, I64), (56, I64)
_DONE = (128, I64)
_SLEEPERS, _BUSY, _STARTED = (256, I32), (260, I32), (264, I64)
_LAST_ALONE = (272, I64)  # When the last run ended that left the workers asleep, in nanoseconds.
_SLOTS, _SLOT_BYTES = 384, 128
_SLOT_UNCLAIMED, _SLOT_THREAD = (0, I64), (8, I64)
# After the slots comes each worker's scratch memory. The caller's is the start of the workspace.

_CONTEXT_POOL, _CONTEXT_ERROR, _CONTEXT_ERROR_STEP = (
    (CONTEXT_POOL, PTR),
    (CONTEXT_ERROR, I32),
    (CONTEXT_ERROR_STEP, I32),
)

# The tables that `cpu_entry` writes.
STEP_TYPE, _STEP_BYTES = "{ptr, i64, i64, i64}", 32
_STEP_KERNEL, _STEP_FIRST, _STEP_COUNT, _STEP_PARTS = (0, PTR), (8, I64), (16, I64), (24, I64)
PLACE_TYPE, _PLACE_BYTES = "{i64, i64}", 16
_PLACE_ARGUMENT, _PLACE_OFFSET = (0, I64), (8, I64)

_PARTS_PER_SHARE = 4  # Enough for a thread that is ahead to help one that is behind.
_SPINS_BEFORE_SLEEP = 1 << 13  # A fraction of a millisecond: longer than the gap between two runs.
_SPINS_BEFORE_YIELD = 1 << 9
_BURST_NANOSECONDS = 50_000  # A run that follows another this closely will probably have more behind it.
_CLOCK_MONOTONIC = 1
_FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 128, 129

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98}
# Arm's YIELD takes no time on most cores, so a full ISB is the pause there.
_PAUSE = {"x86_64": ("llvm.x86.sse2.pause", ()), "aarch64": ("llvm.aarch64.isb", (I32(15),))}

# All that a library may call. LLVM itself turns some loads and stores into the last three.
LIBC = "libc.so.6"
_LIBC_FUNCTIONS = (
    *("aligned_alloc", "clock_gettime", "free", "pthread_create", "pthread_join", "sched_yield", "syscall"),
    *("memcpy", "memmove", "memset"),
)


class _Function(Function):
    """With the calls that threads make."""

    def futex(self, pool: ir.Value, operation: int, value: ir.Value) -> None:
        number, word = I64(_SYS_FUTEX[self.module.triple]), self.field(pool, _EPOCH)
        self.external("syscall", I64, number, word, I64(operation), self.zext(value, I64), PTR(None))

    def now(self, timespec: ir.Value) -> ir.Value:
        """In nanoseconds. `timespec` is memory for the call."""
        self.external("clock_gettime", I32, I32(_CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = (self.load(self.field(timespec, (offset, I64)), typ=I64) for offset in (0, 8))
        return self.add(self.mul(seconds, I64(10**9)), nanoseconds)

    def spin(self, count: ir.Value) -> None:
        """Wait a moment, and now and then let a thread that shares this core run."""
        intrinsic, args = _PAUSE[self.module.triple]
        self.external(intrinsic, VOID, *args)
        last = I64(_SPINS_BEFORE_YIELD - 1)
        with self.if_then(self.icmp_signed("==", self.and_(count, last), last)):
            self.external("sched_yield", I32)

    def call_kernel(self, kernel: ir.Value, *args: ir.Value) -> None:
        self.call(self.pointer_to(_KERNEL, kernel), args)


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
    f = _Function(module, "pool.claim", VOID, PTR, I64, PTR)
    pool, own, scratch = f.args
    # The job and the part that would continue this thread's unbroken series of parts, and where that series began.
    awaited_job, awaited_part, since = (f.alloca(I64) for _ in range(3))
    for variable in (awaited_job, awaited_part, since):
        f.store(I64(-1), variable)
    threads = f.get(pool, _THREADS)
    with f.count_to(threads) as turn:
        number = f.urem(f.add(own, turn), threads)
        slot = f.element(pool, number, _SLOT_BYTES, _SLOTS)
        with f.count_while(lambda _: f.icmp_signed(">", f.get(slot, _SLOT_UNCLAIMED), I64(0))):
            left = f.bump(slot, _SLOT_UNCLAIMED, -1)
            with f.if_then(f.icmp_signed(">", left, I64(0))):
                part = f.sub(f.mul(f.add(number, I64(1)), f.get(pool, _JOB_SHARE)), left)
                job = [f.get(pool, field) for field in (_JOB_KERNEL, _JOB_OPERANDS, _JOB_PARTS, _JOB_CONTEXT)]
                same_job = f.icmp_signed("==", f.load(awaited_job), f.get(pool, _JOB_NUMBER))
                continues = f.and_(same_job, f.icmp_signed("==", f.load(awaited_part), part))
                f.store(f.select(continues, f.load(since), part), since)
                f.store(f.get(pool, _JOB_NUMBER), awaited_job)
                f.store(f.add(part, I64(1)), awaited_part)
                f.call_kernel(job[0], job[1], part, job[2], job[3], scratch, f.load(since))
                f.bump(pool, _DONE, 1)
    f.ret_void()
    return f.function


def _wake(module: ir.Module) -> ir.Function:
    f = _Function(module, "pool.wake", VOID, PTR)
    (pool,) = f.args
    f.bump(pool, _EPOCH, 1)
    with f.if_then(f.icmp_signed(">", f.get(pool, _SLEEPERS), I32(0))):
        f.futex(pool, _FUTEX_WAKE_PRIVATE, I32(MAX_THREADS))
    f.ret_void()
    return f.function


def _worker(module: ir.Module, claim: ir.Function) -> ir.Function:
    f = _Function(module, "pool.worker", PTR, PTR)
    (pool,) = f.args
    number = f.bump(pool, _STARTED, 1)
    own = f.add(number, I64(1))
    scratch = f.element(f.element(pool, f.get(pool, _THREADS), _SLOT_BYTES, _SLOTS), number, SCRATCH_BYTES)
    with f.count_while(lambda _: I1(1)):
        seen = f.get(pool, _EPOCH)
        with f.if_then(f.icmp_signed("!=", f.get(pool, _STOP), I32(0))):
            f.ret(PTR(None))
        f.call(claim, [pool, own, scratch])
        with f.count_while(lambda _: f.icmp_signed("==", f.get(pool, _EPOCH), seen)) as spins:
            f.spin(spins)
            with f.if_then(f.icmp_signed(">=", spins, I64(_SPINS_BEFORE_SLEEP))):
                f.bump(pool, _SLEEPERS, 1)
                f.futex(pool, _FUTEX_WAIT_PRIVATE, seen)
                f.bump(pool, _SLEEPERS, -1)
    f.unreachable()
    return f.function


def _create_pool(module: ir.Module, worker: ir.Function) -> None:
    """Returns null, which runs on the calling thread, for one thread or when there is no memory."""
    f = _Function(module, "runtime.create_pool", PTR, I32)
    threads = f.smaller(f.sext(f.args[0], I64), I64(MAX_THREADS))
    with f.if_then(f.icmp_signed("<", threads, I64(2))):
        f.ret(PTR(None))
    size = f.add(f.mul(threads, I64(_SLOT_BYTES)), I64(_SLOTS))
    scratch = f.mul(f.sub(threads, I64(1)), I64(SCRATCH_BYTES))
    pool = f.external("aligned_alloc", PTR, I64(_SLOT_BYTES), f.add(size, scratch))
    with f.if_then(f.icmp_unsigned("==", pool, PTR(None))):
        f.ret(pool)
    f.external("memset", PTR, pool, I32(0), size)
    f.set(pool, _THREADS, threads)
    with f.count_to(f.sub(threads, I64(1))) as number:
        slot = f.element(pool, number, _SLOT_BYTES, _SLOTS)
        failure = f.external("pthread_create", I32, f.field(slot, _SLOT_THREAD), PTR(None), worker, pool)
        with f.if_then(f.icmp_signed("!=", failure, I32(0))):  # The others will claim its share.
            f.set(slot, _SLOT_THREAD, I64(0))
    f.ret(pool)


def _destroy_pool(module: ir.Module, wake: ir.Function) -> None:
    f = _Function(module, "runtime.destroy_pool", VOID, PTR)
    (pool,) = f.args
    with f.if_then(f.icmp_unsigned("!=", pool, PTR(None))):
        f.set(pool, _STOP, I32(1))
        f.call(wake, [pool])
        with f.count_to(f.get(pool, _THREADS)) as number:
            thread = f.get(f.element(pool, number, _SLOT_BYTES, _SLOTS), _SLOT_THREAD)
            with f.if_then(f.icmp_signed("!=", thread, I64(0))):
                f.external("pthread_join", I32, thread, PTR(None))
        f.external("free", VOID, pool)
    f.ret_void()


def _share(module: ir.Module, claim: ir.Function, wake: ir.Function) -> ir.Function:
    """Runs one kernel on the pool, in at most `useful` parts."""
    f = _Function(module, "pool.share", VOID, PTR, PTR, PTR, I64, PTR, PTR)
    pool, kernel, operands, useful, context, scratch = f.args
    shares = f.smaller(f.get(pool, _THREADS), useful)
    each = f.smaller(f.udiv(useful, shares), I64(_PARTS_PER_SHARE))
    parts = f.mul(shares, each)
    job = {
        _JOB_KERNEL: kernel,
        _JOB_OPERANDS: operands,
        _JOB_CONTEXT: context,
        _JOB_SHARE: each,
        _JOB_PARTS: parts,
        _JOB_NUMBER: f.add(f.get(pool, _JOB_NUMBER), I64(1)),
    }
    for field, value in {_DONE: I64(0), **job}.items():
        f.set(pool, field, value)
    with f.count_to(shares) as number:
        f.set(f.element(pool, number, _SLOT_BYTES, _SLOTS), _SLOT_UNCLAIMED, each)
    f.call(wake, [pool])
    f.call(claim, [pool, I64(0), scratch])
    with f.count_while(lambda _: f.icmp_signed("<", f.get(pool, _DONE), parts)) as spins:
        f.spin(spins)
    f.ret_void()
    return f.function


def _run(module: ir.Module, share: ir.Function) -> None:
    """Runs `count` steps in order, until one sets the error word. `operands` has room for those of any step."""
    f = _Function(module, "runtime.run", I32, PTR, I64, I64, PTR, PTR, PTR, PTR, PTR, I1)
    steps, first, count, places, arguments, operands, context, scratch, is_brief = f.args
    owned, lets_sleep = f.alloca(I1), f.alloca(I1)
    timespec = f.inttoptr(f.ptrtoint(f.alloca(I64, 2), I64), PTR)
    f.store(I1(0), owned)
    f.store(I1(0), lets_sleep)
    f.set(context, _CONTEXT_ERROR, I32(STATUS_OK))
    pool = f.get(context, _CONTEXT_POOL)
    # A pool serves one run at a time. A run that finds it taken stays on its own thread.
    with f.if_then(f.icmp_unsigned("!=", pool, PTR(None))):
        was_busy = f.atomic_rmw("xchg", f.field(pool, _BUSY), I32(1), "seq_cst")
        f.store(f.icmp_signed("==", was_busy, I32(0)), owned)
        # So does a brief one that would be over before sleeping workers were of use, unless it is one of a burst.
        with f.if_then(f.and_(is_brief, f.icmp_signed(">", f.get(pool, _SLEEPERS), I32(0)))):
            pause = f.sub(f.now(timespec), f.get(pool, _LAST_ALONE))
            f.store(f.icmp_signed(">", pause, I64(_BURST_NANOSECONDS)), lets_sleep)
    shares = f.and_(f.load(owned), f.not_(f.load(lets_sleep)))

    def more(number: ir.Value) -> ir.Value:
        healthy = f.icmp_signed("==", f.get(context, _CONTEXT_ERROR), I32(STATUS_OK))
        return f.and_(f.icmp_signed("<", number, count), healthy)

    with f.count_while(more) as done:
        number = f.add(first, done)
        f.set(context, _CONTEXT_ERROR_STEP, f.trunc(number, I32))
        step = f.element(steps, number, _STEP_BYTES)
        with f.count_to(f.get(step, _STEP_COUNT)) as operand:
            place = f.element(places, f.add(f.get(step, _STEP_FIRST), operand), _PLACE_BYTES)
            base = f.load(f.element(arguments, f.get(place, _PLACE_ARGUMENT), 8), typ=PTR)
            f.store(f.element(base, f.get(place, _PLACE_OFFSET), 1), f.element(operands, operand, 8))
        kernel, useful = f.get(step, _STEP_KERNEL), f.get(step, _STEP_PARTS)
        with f.if_else(f.and_(shares, f.icmp_signed(">", useful, I64(1)))) as (together, alone):
            with together:
                f.call(share, [pool, kernel, operands, useful, context, scratch])
            with alone:
                f.call_kernel(kernel, operands, I64(0), I64(1), context, scratch, I64(0))
    with f.if_then(f.load(owned)):
        with f.if_then(f.load(lets_sleep)):
            f.set(pool, _LAST_ALONE, f.now(timespec))
        f.set(pool, _BUSY, I32(0))
    f.ret(f.get(context, _CONTEXT_ERROR))
