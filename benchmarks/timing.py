"""Timing at steady power.

A large GPU runs these kernels at its power limit, so in short interleaved bursts each inherits its neighbour's
clocks. Here a contender first runs on its own until the clocks have settled, and the order changes every round.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

GRAPH_MS = 5.0
MAX_CALLS_PER_GRAPH = 100


@dataclass(frozen=True)
class Effort:
    rounds: int = 3
    settle_ms: float = 200.0
    measure_ms: float = 200.0
    single_calls: bool = False
    """Time one plain call per round. For calls so long that launch cost and settling do not matter."""

    def __str__(self) -> str:
        if self.single_calls:
            return f"median of {self.rounds} single calls, in random order"
        return (
            f"median of {self.rounds} rounds in random order, each replaying a CUDA graph "
            f"for {self.settle_ms:g} ms to settle and {self.measure_ms:g} ms to measure"
        )


class Runnable(NamedTuple):
    """A call, and the settings that it has to run under."""

    call: Callable[[], torch.Tensor]
    context: Callable[[], AbstractContextManager[object]]


class _Batch(NamedTuple):
    run: Callable[[], object]
    calls: int = 1
    settle_runs: int = 0
    measure_runs: int = 1


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def race(runnables: Mapping[str, Runnable], effort: Effort, device: str) -> dict[str, list[float]]:
    """Return the microseconds per call in each round. Every call must be warm already."""
    batches = {}
    for name, (call, context) in runnables.items():
        with context():
            batches[name] = _Batch(call) if effort.single_calls else _batch(call, effort, device)
    samples: dict[str, list[float]] = {name: [] for name in batches}
    for _ in range(effort.rounds):
        for name in random.sample(list(batches), len(batches)):
            batch = batches[name]
            with runnables[name].context():
                for _ in range(batch.settle_runs):
                    batch.run()
                samples[name].append(1e3 * ms_per_run(batch.run, batch.measure_runs, device) / batch.calls)
    return samples


def summary(samples: list[float]) -> dict[str, Any]:
    median = statistics.median(samples)
    return {"us": median, "spread": (max(samples) - min(samples)) / median, "samples_us": samples}


def take_turns_with_inductor(alone: Callable[[], AbstractContextManager[object]]) -> None:
    """Inductor keeps the configs that it timed fastest. Timed on a shared GPU, they would be a weak baseline."""
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmark = benchmarker.benchmark_gpu

    def in_turn(call: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
        call()  # A first call may compile, which needs no turn.
        with alone():
            return benchmark(call, *args, **kwargs)

    benchmarker.benchmark_gpu = in_turn  # type: ignore[method-assign]


def _batch(call: Callable[[], object], effort: Effort, device: str) -> _Batch:
    """Put enough calls in one graph that the host's time to launch it is hidden."""
    run, calls = call, 1
    if device == "cuda":
        call()  # A dispatcher keeps plans for only so many settings and forced configs.
        calls = max(1, min(MAX_CALLS_PER_GRAPH, int(GRAPH_MS / ms_per_run(call, 1, device))))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        run = graph.replay
        run()  # The first replay also uploads the graph.
    run_ms = ms_per_run(run, 1, device)
    return _Batch(run, calls, math.ceil(effort.settle_ms / run_ms), max(1, math.ceil(effort.measure_ms / run_ms)))


def ms_per_run(run: Callable[[], object], repeats: int, device: str) -> float:
    if device != "cuda":
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        return 1e3 * (time.perf_counter() - started) / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats
