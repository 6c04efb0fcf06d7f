"""A GPU target's limits and abilities, and the costs that its schedules are chosen by."""

from __future__ import annotations

from dataclasses import dataclass

CORE_THREADS = 256  # About how many threads keep one core of a GPU busy.

# In multiply-adds of one thread. They are reasoned from the rates of the hardware, and not measured on a GPU.
SHARED_LOAD_COST = 6
GLOBAL_LOAD_COST = 24  # With its address, its guards and its store to shared memory.
STEP_LATENCY = 200  # A barrier, and what is left of a load's latency.
ROUND_TRIP_COST = 32  # Of an element that one kernel writes and the next reads, when every thread has one.
MMA_COST = 8  # A thread's 64 multiply-adds of a 16 x 8 x 16 product, at eight times the rate.


@dataclass(frozen=True)
class Device:
    plane: int
    max_threads: int
    shared_bytes: int
    busy_threads: int
    asynchronous: bool
    specialised: tuple[bool, bool]
    precision: str | None
    launch_cost: int
    mma: int = 0  # The depth of its tensor-core instruction for that precision, if it has one.
    # For planning a contraction that computes its left factor: the cost of a strip of 1, 2, 4... vectors of that.
    prologue_costs: tuple[int, ...] = ()

    def crowding(self, groups: int, threads: int) -> float:
        """How many times longer than one thread alone the groups take."""
        return max(1.0, -(-groups // max(1, self.busy_threads // CORE_THREADS)) * threads / CORE_THREADS)


def powers(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]
