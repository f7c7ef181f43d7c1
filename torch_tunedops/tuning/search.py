"""One search: compile, check, time coarsely, then re-time the leaders at steady power."""

from __future__ import annotations

import contextlib
import os
import random
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from math import ceil, inf
from pathlib import Path
from statistics import median

import torch

from torch_tunedops.arch import detect
from torch_tunedops.tuning import timing, verdict
from torch_tunedops.tuning.cache import Entry
from torch_tunedops.tuning.contract import NATIVE, Config, Task, Trial
from torch_tunedops.tuning.progress import Progress, logger, summarise


@dataclass(frozen=True)
class Effort:
    """How much a search may spend. Times are in seconds."""

    compiling: float  # No compile starts later than this, once one has succeeded.
    coarse: float  # For each candidate.
    challengers: int
    rounds: int  # Even, since each random order is followed by its mirror image.
    turn: float  # The longest that one finalist runs in one round.
    running: float  # For everything but compiling. Turns shrink to fit.


EFFORTS = {
    "quick": Effort(compiling=8.0, coarse=0.012, challengers=2, rounds=4, turn=0.12, running=1.9),
    "max": Effort(compiling=inf, coarse=0.05, challengers=4, rounds=6, turn=0.4, running=inf),
}
_HOPELESS = 2.0  # A contender that is this many times slower than our fastest is not timed again.


@dataclass(frozen=True)
class Outcome:
    """The winner, if there is one, and why each rejected config must not be run."""

    entry: Entry | None
    rejected: dict[Config, str]


def search(op: str, task: Task, incumbent: Config | None, tune: str) -> Outcome:
    """Find the fastest config for `task`. A search that cannot finish has no entry; it does not raise."""
    rejected: dict[Config, str] = {}
    entry = None
    with Progress(op, ", ".join(f"{name}={value}" for name, value in task.key().items())) as progress:
        try:
            proposed = [*([] if incumbent is None else [incumbent]), *task.candidates(tune == "max")]
            configs = [config for config in dict.fromkeys(proposed) if config != NATIVE and task.accepts(config)]
            if configs:
                with timing.on_device(task.device):
                    entry = _Search(task, tune, progress, rejected).run(configs)
            progress.outcome = "no candidate works" if entry is None else str(entry)
        except Exception as error:
            progress.outcome = f"gave up ({_dismiss(error)})"
    return Outcome(entry, rejected)


def usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container's quota does not show in the affinity mask.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, ceil(int(quota) / int(period)))
    return count


def _dismiss(error: Exception) -> str:
    """Summarise `error` and empty its frames, which would keep the trial's tensors if it is part of a cycle."""
    traceback.clear_frames(error.__traceback__)
    return summarise(error)


class _Search:
    """Owns the trial, and so its tensors. Nothing that outlives the search may refer to it."""

    def __init__(self, task: Task, tune: str, progress: Progress, rejected: dict[Config, str]) -> None:
        self._device = task.device
        self._tune = tune
        self._effort = EFFORTS[tune]
        self._progress = progress
        self._rejected = rejected
        self._deadline = time.monotonic() + self._effort.running
        self._trial: Trial = task.trial()

    def run(self, configs: list[Config]) -> Entry | None:
        """Search `configs`. The first of them that works is the incumbent."""
        if detect(self._device).is_interpreter:
            return self._interpreted(configs[:2])
        watches, coarse = self._sweep([*self._survivors(configs), NATIVE])
        ours = [config for config in coarse if config != NATIVE]
        if not ours:
            return None
        cutoff = _HOPELESS * min(coarse[config] for config in ours)
        incumbent, *others = (config for config in ours if coarse[config] <= cutoff)
        finalists = [incumbent, *sorted(others, key=coarse.__getitem__)[: self._effort.challengers]]
        if coarse.get(NATIVE, inf) <= cutoff:
            finalists.append(NATIVE)
        times = self._final({config: watches[config] for config in finalists})
        if NATIVE in times:
            return self._entry(times, median(times[NATIVE]))
        return self._entry(times, None if NATIVE in finalists else coarse.get(NATIVE))

    def _interpreted(self, configs: list[Config]) -> Entry | None:
        """The interpreter's speed says nothing of a GPU's, so this only goes through the motions."""
        times = {}
        for config in self._survivors(configs):
            with self._rejecting(config):
                times[config] = [timing.HostStopwatch(self._trial.runner(config)).sample(0.0, 0.0)]
        return self._entry(times, None)

    def _entry(self, times: dict[Config, list[float]], native: float | None) -> Entry | None:
        incumbent = next((config for config in times if config != NATIVE), None)
        if incumbent is None:
            return None
        best = verdict.winner(times, incumbent)
        seconds = median(times[best])
        if native is None:
            return Entry(best, self._tune, round(seconds * 1e6, 3), None, False)
        return Entry(best, self._tune, round(seconds * 1e6, 3), round(native * 1e6, 3), native < seconds)

    def _survivors(self, configs: list[Config]) -> list[Config]:
        """Return the configs that compile in time and give the right answer, in their order."""
        survivors: list[Config] = []
        while configs and not survivors:
            compiled = self._compile(configs)
            for done, config in enumerate(compiled):
                self._progress.show("checking", done, len(compiled))
                with self._rejecting(config):
                    self._trial.check(config)
                    survivors.append(config)
            configs = [config for config in configs if config not in self._rejected]
        return survivors

    def _compile(self, configs: Sequence[Config]) -> list[Config]:
        started = time.monotonic()
        compiled: set[Config] = set()

        def compile_one(config: Config) -> None:
            if not compiled or time.monotonic() - started < self._effort.compiling:
                try:
                    self._trial.compile(config)
                    compiled.add(config)
                except Exception as error:
                    self._reject(config, error)

        # Running compiles are awaited, not abandoned: they would keep the trial's tensors, and disturb the timing.
        pool = ThreadPoolExecutor(min(len(configs), usable_cpus()), thread_name_prefix="tunedops-compile")
        try:
            pending = {pool.submit(compile_one, config) for config in configs}
            while pending:
                self._progress.show("compiling", len(configs) - len(pending), len(configs))
                finished, pending = wait(pending, timeout=0.25)
                for future in finished:
                    future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        self._deadline += time.monotonic() - started
        return [config for config in configs if config in compiled]

    def _sweep(self, configs: list[Config]) -> tuple[dict[Config, timing.Stopwatch], dict[Config, float]]:
        watches, seconds = {}, {}
        for done, config in enumerate(configs):
            self._progress.show("timing", done, len(configs))
            with self._rejecting(config):
                watches[config] = watch = timing.stopwatch(self._trial.runner(config), self._device)
                # The better of two, so that one hiccup does not put a contender out.
                seconds[config] = min(watch.sample(self._effort.coarse / 8, self._effort.coarse / 2) for _ in range(2))
        return watches, seconds

    def _final(self, watches: dict[Config, timing.Stopwatch]) -> dict[Config, list[float]]:
        """Time each finalist once a round. Half of a turn lets the clocks settle to this kernel's power draw."""
        effort = self._effort
        turns = effort.rounds * len(watches)
        turn = min(effort.turn, max((self._deadline - time.monotonic()) / turns, effort.turn / 3))
        shuffler = random.Random()
        schedule: list[Config] = []
        for _ in range(effort.rounds // 2):
            order = shuffler.sample(list(watches), len(watches))
            schedule += order + order[::-1]  # A steady drift then favours each side of a pair equally often.
        times: dict[Config, list[float]] = {config: [] for config in watches}
        for done, config in enumerate(schedule):
            self._progress.show("final", done, turns)
            with self._rejecting(config):
                times[config].append(watches[config].sample(turn / 2, turn / 2))
        return {config: rounds for config, rounds in times.items() if len(rounds) == effort.rounds}

    @contextlib.contextmanager
    def _rejecting(self, config: Config) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Lack of memory says nothing about a config, and a winner among the rest would be saved for good.
            if isinstance(error, torch.OutOfMemoryError) and config != NATIVE:
                raise
            self._reject(config, error)

    def _reject(self, config: Config, error: Exception) -> None:
        reason = _dismiss(error)
        logger.debug("rejected %s: %s", config, reason)
        if config != NATIVE:
            self._rejected[config] = reason
