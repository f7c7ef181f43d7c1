"""The steps that every search is made of: compile in threads, prune, check, and time."""

from __future__ import annotations

import contextlib
import os
import random
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from math import ceil, inf
from pathlib import Path

import torch

from torch_tunedops.arch import detect
from torch_tunedops.tuning import timing
from torch_tunedops.tuning.contract import Config, Inconclusive, Resources, Task, Trial
from torch_tunedops.tuning.progress import Progress, logger, summarise

HARMLESS_SPILL = 256
"""Bytes for each thread. So few are often outside the main loop."""

SMALLEST_GAIN = 1.01
"""For less, the expected config stays."""

WARM_UP = 0.1
"""Seconds. A GPU that has worked as lately as this needs none."""


def usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container's quota does not show in the affinity mask.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, ceil(int(quota) / int(period)))
    return count


def dismiss(error: Exception) -> str:
    """Summarise `error` and empty its frames, which would keep the trial's tensors if it is part of a cycle."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = None  # In Python 3.12, a context manager that swallows an error makes such a cycle.
    return summarise(error)


def _can_wait(config: Config, done: Iterable[Config], last_start: float) -> bool:
    """However late it is, each kernel has one config checked and timed, since the winner is saved for good."""
    return time.monotonic() >= last_start and any(other.implementation == config.implementation for other in done)


def _leads(config: Config | None, times: dict[Config, list[float]]) -> bool:
    best = {x: min(samples) for x, samples in times.items() if len(samples) == 2}
    return config in best and best[config] <= SMALLEST_GAIN * min(best.values())


class Benchmarker:
    """Owns a task's trial, and so its tensors. Nothing that outlives the search may refer to it.

    A config that fails at any step drops out, and `rejected` is told why.
    """

    def __init__(self, task: Task, progress: Progress, rejected: dict[Config, str]) -> None:
        self.compiled: dict[Config, Resources | None] = {}
        self._device = task.device
        self._shared_memory = detect(task.device).shared_memory or inf
        self._progress = progress
        self._rejected = rejected
        self._watches: dict[Config, timing.Stopwatch] = {}
        self._warm_until = -inf
        self._trial: Trial = task.trial()

    def compile(self, configs: Sequence[Config], last_start: float = inf) -> list[Config]:
        """Return the configs that compile and fit, in their order.

        Once one has succeeded, none starts after the monotonic time `last_start`.
        """

        def compile_one(config: Config) -> None:
            if not (self.compiled.keys() - self._rejected.keys()) or time.monotonic() < last_start:
                with self._rejecting(config):
                    try:
                        needs = self._trial.compile(config)
                    except SystemError:  # Some CPython releases' `ast.parse` fails now and then in threads.
                        needs = self._trial.compile(config)
                    if needs is not None and needs.shared > self._shared_memory:
                        raise ValueError(f"needs {needs.shared} bytes of shared memory, over {self._shared_memory}")
                    self.compiled[config] = needs

        # Running compiles are awaited, not abandoned: they would keep the trial's tensors, and disturb the timing.
        pool = ThreadPoolExecutor(max(min(len(configs), usable_cpus()), 1), thread_name_prefix="tunedops-compile")
        try:
            # In the caller's context, since a user's hooks and heuristics run there and may call our ops.
            pending = {pool.submit(copy_context().run, compile_one, c) for c in configs if c not in self.compiled}
            while pending:
                self._progress.show("compiling", len(configs) - len(pending), len(configs))
                finished, pending = wait(pending, timeout=0.25)
                for future in finished:
                    future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return [config for config in configs if config in self.compiled and config not in self._rejected]

    def spills_badly(self, config: Config) -> bool:
        """Say whether a compiled config spills far more than the best of its implementation's still in the running."""
        spills = {c: needs.spilled if needs else 0 for c, needs in self.compiled.items() if c not in self._rejected}
        least = min(spilled for c, spilled in spills.items() if c.implementation == config.implementation)
        return spills[config] > max(HARMLESS_SPILL, 2 * least)

    def check(self, configs: Sequence[Config], last_start: float = inf) -> list[Config]:
        """Return the configs that give the right answer."""
        right: list[Config] = []
        for done, config in enumerate(configs):
            if _can_wait(config, right, last_start):
                continue
            self._progress.show("checking", done, len(configs))
            with self._rejecting(config):
                self._trial.check(config)
                right.append(config)
        return right

    def once(self, configs: Sequence[Config]) -> dict[Config, list[float]]:
        """Time one run of each on the host."""
        times = {}
        for config in configs:
            with self._rejecting(config):
                times[config] = [timing.HostStopwatch(self._trial.runner(config)).sample(0.0, 0.0)]
        return times

    def sweep(self, configs: Sequence[Config], seconds: float, last_start: float = inf) -> dict[Config, float]:
        """Time each for about `seconds`, which is enough to tell the leaders from the rest.

        A rested GPU runs at a clock that it cannot keep up, so it is warmed first and the list is timed both ways.
        """
        ready: list[Config] = []
        for config in configs:
            if _can_wait(config, ready, last_start):
                continue
            with self._rejecting(config):
                if config not in self._watches:
                    self._watches[config] = timing.stopwatch(self._trial.runner(config), self._device)
                ready.append(config)
        timing.time_alike(self._watches.values())
        there: dict[Config, float] = {}
        is_warm = time.monotonic() < self._warm_until
        last_start = max(last_start, time.monotonic() + 1.0)  # Not all of the time may go on getting ready.
        for done, config in enumerate(ready):
            if _can_wait(config, there, last_start):
                continue
            self._progress.show("timing", done, len(ready))
            with self._rejecting(config):
                there[config] = self._watches[config].sample(seconds / 8 if there or is_warm else WARM_UP, seconds / 2)
        back = {}
        for config in reversed(there):
            with self._rejecting(config):
                back[config] = self._watches[config].sample(seconds / 8, seconds / 2)
        self._warm_until = time.monotonic() + WARM_UP
        # The mean cancels a drift. The cap keeps one outlier from eliminating a candidate.
        pairs = {config: sorted((there[config], back[config])) for config in there if config in back}
        times = {config: min((low + high) / 2, 1.1 * low) for config, (low, high) in pairs.items()}
        logger.debug("swept %s", {str(config): round(1e6 * value, 1) for config, value in times.items()})
        return times

    def retime(
        self, configs: Sequence[Config], rounds: int, turn: float, favourite: Config | None = None
    ) -> dict[Config, list[float]]:
        """Time swept configs once a round, for `turn` seconds of which half let the clocks settle. `rounds` is even.

        Two rounds are enough if no config is clearly faster than `favourite` in them.
        """
        shuffler = random.Random()
        schedule: list[Config] = []
        for _ in range(rounds // 2):
            order = shuffler.sample(list(configs), len(configs))
            schedule += order + order[::-1]  # A steady drift then favours each side of a pair equally often.
        times: dict[Config, list[float]] = {config: [] for config in configs}
        for done, config in enumerate(schedule):
            if done == 2 * len(configs) and _leads(favourite, times):
                rounds = 2
                break
            self._progress.show("retiming", done, len(schedule))
            with self._rejecting(config):
                times[config].append(self._watches[config].sample(turn / 2, turn / 2))
        logger.debug("timed %s", {str(c): [round(1e6 * t, 1) for t in samples] for c, samples in times.items()})
        return {config: samples for config, samples in times.items() if len(samples) == rounds}

    @contextlib.contextmanager
    def _rejecting(self, config: Config) -> Iterator[None]:
        try:
            yield
        except Inconclusive:
            raise
        except Exception as error:
            # Lack of memory says nothing about a config, and a winner among the rest would be saved for good.
            if isinstance(error, torch.OutOfMemoryError) and not config.is_native:
                raise
            reason = dismiss(error)
            logger.debug("rejected %s: %s", config, reason)
            if not config.is_native:
                self._rejected[config] = reason
