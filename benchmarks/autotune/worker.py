"""One tuner on one kernel, in a process of its own. It starts up, says so, and waits to be given the GPU."""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import triton

import torch_tunedops as tt
from benchmarks import timing
from benchmarks.autotune import kernel
from benchmarks.autotune.cases import CASES, Case
from benchmarks.results import Json

EFFORT = timing.Effort(rounds=3, settle_ms=200.0, measure_ms=150.0)
SMOKE_EFFORT = timing.Effort(rounds=1, settle_ms=0.0, measure_ms=0.0)


def seconds(call: Callable[[], object], device: str) -> float:
    timing.synchronize(device)
    started = time.perf_counter()
    call()
    timing.synchronize(device)
    return time.perf_counter() - started


def tune(case: Case, tuner: str, device: str, smoke: bool) -> Json:
    bases = [triton.Config(values) for values in case.bases[: 2 if smoke else None]]
    lists = {"num_warps": [4], "num_stages": [2]} if smoke else {}
    tuned: Any = tt.max_autotune(bases, case.key, case.kernel_type, **lists)(case.kernel)
    configs = tuned.configs
    if tuner == "triton":
        # Triton's own timer needs a GPU.
        timer = None if device == "cuda" else lambda call, quantiles: [seconds(call, device)] * len(quantiles)
        tuned = triton.autotune(configs, case.key, do_bench=timer)(case.kernel)
    with tt.trace() as calls:
        cold = seconds(lambda: tuned[case.grid](*case.arguments), device)
    expected = case.expected()
    return {
        "label": case.label,
        "configs": len(configs),
        "cold_seconds": cold,
        "winner": tuned.best_config.all_kwargs(),
        "error": float((case.out.float() - expected).abs().max() / expected.abs().max()),
        **({"source": calls[0].source, "gain": tuned.gain} if tuner == "ours" else {}),
    }


def race(case: Case, winners: dict[str, Json], device: str, smoke: bool) -> dict[str, float]:
    runnables = {}
    for tuner, winner in winners.items():
        call = functools.partial(case.kernel[case.grid], *case.arguments, **winner)
        call()
        runnables[tuner] = timing.Runnable(call, contextlib.nullcontext)
    samples = timing.race(runnables, SMOKE_EFFORT if smoke else EFFORT, device)
    return {tuner: statistics.median(times) for tuner, times in samples.items()}


def main(name: str, tuner: str, device: str, smoke: bool) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # Whatever else is printed must not pass for a reply.
    case = CASES[name](device, smoke)
    # What the first Triton kernel of any process pays, tuned or not: hashing the compiler and building the driver.
    scratch = torch.empty(1, device=device)
    start_up = seconds(lambda: kernel.start_up[1,](scratch), device)
    print(json.dumps("ready"), file=replies, flush=True)
    rival = json.loads(sys.stdin.readline())
    result = {**tune(case, tuner, device, smoke), "start_up_seconds": start_up}
    if rival is not None:
        result["race"] = race(case, {"ours": result["winner"], "triton": rival}, device, smoke)
    print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4] == "smoke")
