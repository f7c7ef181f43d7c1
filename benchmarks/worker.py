"""One contender on one model, in a process of its own. It answers each line of JSON on its input with another."""

from __future__ import annotations

import abc
import collections
import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator

import filelock
import torch

import torch_tunedops as tt
from benchmarks.results import Json
from benchmarks.timing import ms_per_run, synchronize, take_turns_with_inductor
from torch_tunedops.tuning import search

_EAGERLY, _PATIENTLY = 0.002, 0.05
"""Seconds between tries for the GPU. Inductor's turns are many and short, so they go before a search's long ones."""


class Worker(abc.ABC):
    def __init__(self, device: str, lock: str) -> None:
        self._device, self._waited = device, 0.0
        # Other contenders may be starting too. Searches and Inductor's autotuning take turns with each other.
        search.exclusive = lambda device, timeout: self._alone(_PATIENTLY)  # type: ignore[assignment]
        take_turns_with_inductor(self._alone)
        self._lock = filelock.FileLock(lock)

    @abc.abstractmethod
    def step(self) -> torch.Tensor: ...

    def first_step(self) -> Json:
        """Time spent waiting for the GPU does not count."""
        started, self._waited = time.perf_counter(), 0.0
        with tt.rewrites() as decisions:
            calls = self.traced_step()
        return {
            "start_s": time.perf_counter() - started - self._waited,
            "rewrites": collections.Counter(decision.rewrite for decision in decisions if decision.applied),
            **calls,
        }

    def traced_step(self) -> Json:
        with tt.trace() as calls:
            self.step()
        synchronize(self._device)
        return {
            "our_calls": collections.Counter(call.op for call in calls if call.implementation != "native"),
            "attention_kernels": collections.Counter(call.implementation for call in calls if call.op == "flash_attn"),
            "native_calls": collections.Counter(call.op for call in calls if call.implementation == "native"),
        }

    def time(self, settle_ms: float, measure_ms: float) -> float:
        """Return the microseconds of a step, host time included."""
        once = ms_per_run(self.step, 1, self._device)
        for _ in range(int(settle_ms / once)):
            self.step()
        return 1e3 * ms_per_run(self.step, max(1, math.ceil(measure_ms / once)), self._device)

    def kernels(self) -> list[tuple[str, int, float]]:
        """List a step's kernels, each with its count and its microseconds in all, the longest first."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step()
            synchronize(self._device)
        found = [(event.key, event.count, event.self_device_time_total) for event in profile.key_averages()]
        return sorted((row for row in found if row[2]), key=lambda row: -row[2])

    @contextlib.contextmanager
    def _alone(self, poll: float = _EAGERLY) -> Iterator[None]:
        asked = time.perf_counter()
        with self._lock.acquire(poll_interval=poll):
            self._waited += time.perf_counter() - asked
            yield


def serve(make: Callable[..., Worker]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever else prints must not be taken for an answer.
    worker = make(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(worker, method)(*args)), file=answers)
