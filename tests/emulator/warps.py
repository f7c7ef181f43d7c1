"""A block's partitions, which take turns in a seeded order, and the barriers between them.

Each partition and each mbarrier has an entry in a vector clock. A barrier hands its arrivals' clocks to those who wait.
"""

import functools
import random
from collections import defaultdict

import numpy as np
from greenlet import getcurrent, greenlet

from tests.emulator.tensors import Fault

MOST_PARTITIONS, _CLOCKS = 4, 32


def _quietly(function, arguments):
    with np.errstate(all="ignore"):  # A coroutine does not inherit this.
        function(*arguments)


class Partition:
    def __init__(self, number, warps):
        self.number, self.threads, self.clock = number, 32 * warps, np.zeros(_CLOCKS, np.int32)
        self.clock[number] = 1
        self.products, self.copies, self.unfenced = [], [], []
        self.ready, self.awaited = lambda: True, None

    @property
    def now(self):
        return self.clock[self.number]

    def release(self, into):
        np.maximum(into, self.clock, out=into)
        self.clock[self.number] += 1

    def acquire(self, clock):
        np.maximum(self.clock, clock, out=self.clock)


class _Round:
    """One use of a named barrier."""

    def __init__(self):
        self.members, self.threads, self.clock = [], None, np.zeros(_CLOCKS, np.int32)

    def is_full(self):
        return sum(member.threads for member in self.members) == self.threads


class MBarrier:
    def __init__(self, number, count):
        self.number, self.count, self.arrivals, self.bytes, self.phases = number, count, 0, 0, 0
        self.gathered, self.clock = np.zeros(_CLOCKS, np.int32), np.zeros(_CLOCKS, np.int32)

    def update(self, arrivals, size):
        self.arrivals, self.bytes = self.arrivals + arrivals, self.bytes + size
        if self.arrivals > self.count:
            raise Fault("an mbarrier has too many arrivals")
        if self.arrivals == self.count and self.bytes == 0:
            self.arrivals, self.phases = 0, self.phases + 1
            self.gathered[self.number] = self.phases
            self.clock = self.gathered.copy()


class Block:
    running = None

    def __init__(self, program, programs):
        self.program, self.programs = program, programs
        self.partition, self.mbarriers = Partition(0, 4), {}
        self._named, self._random = defaultdict(_Round), random.Random(program)

    def specialise(self, jobs, warps, registers):
        partitions = [Partition(number, count) for number, count in enumerate([4, *warps])]
        left = {p: greenlet(functools.partial(_quietly, *job)) for p, job in zip(partitions, jobs, strict=True)}
        eagerness = {p: 8 ** self._random.random() for p in partitions}
        while left:
            ready = [p for p in left if p.ready()]
            if not ready:
                raise Fault("deadlock: " + ", ".join(f"partition {p.number} waits for {p.awaited}" for p in left))
            (self.partition,) = self._random.choices(ready, [eagerness[p] for p in ready])
            left[self.partition].switch()
            if left[self.partition].dead:
                del left[self.partition]
        if self._named:
            raise Fault(f"named barriers {sorted(self._named)} are left half full")
        if any(p.products or p.copies for p in partitions):
            raise Fault("the block ends with a product or a copy in flight")

    def _pause(self, ready, awaited):
        self.partition.ready, self.partition.awaited = ready, awaited
        getcurrent().parent.switch()

    def arrive(self, barrier, threads, waits):
        own, use = self.partition, self._named[barrier]
        if not 0 <= barrier < 16 or own in use.members or use.threads not in (None, threads):
            raise Fault(f"partition {own.number} misuses named barrier {barrier}")
        use.members.append(own)
        use.threads = threads
        own.release(use.clock)
        if use.is_full():
            del self._named[barrier]
        self._pause(lambda: not waits or use.is_full(), f"named barrier {barrier}")
        if waits:
            own.acquire(use.clock)

    def add_mbarrier(self, address, count):
        self.mbarriers[address] = MBarrier(MOST_PARTITIONS + len(self.mbarriers), count)

    def await_phase(self, barrier, parity):
        self._pause(lambda: barrier.phases % 2 != parity, f"phase {parity} of mbarrier {barrier.number}")
        self.partition.acquire(barrier.clock)
