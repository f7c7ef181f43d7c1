"""Host time of a warm call."""

from __future__ import annotations

import functools
import random
import statistics
import time
from collections.abc import Callable

import torch

import torch_tunedops as tt
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS, Contender, traced
from benchmarks.results import Json
from benchmarks.timing import synchronize


def _contenders() -> dict[str, Contender]:
    functions: dict[str, Callable[..., torch.Tensor]] = {
        "torch.ops.tuned.flash_attn": torch.ops.tuned.flash_attn,
        "tt.scaled_dot_product_attention": tt.scaled_dot_product_attention,
    }
    return {"sdpa": CONTENDERS["sdpa"]} | {
        f"{name}, native={native}": Contender(function, functools.partial(tt.settings, native=native))
        for native in ("never", "always")
        for name, function in functions.items()
    }


def measure(case: Case, device: str, *, rounds: int, burst: int) -> Json:
    """Time bursts from an idle GPU. They are too short to fill the launch queue, so the host never waits."""
    arguments = case.arguments(device)
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    contenders = _contenders()
    entries = {}
    for name, (function, context) in contenders.items():
        with context():
            entries[name] = traced(functools.partial(function, query, key, value))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            function, context = contenders[name]
            with context():
                function(query, key, value)  # The first call after a change of settings may look its plan up again.
                synchronize(device)
                started = time.perf_counter()
                for _ in range(burst):
                    function(query, key, value)
                samples[name].append(1e6 * (time.perf_counter() - started) / burst)
    for name, times in samples.items():
        median = statistics.median(times)
        entries[name] |= {"us": median, "least_us": min(times), "cost": median / statistics.median(samples["sdpa"])}
    return {"contenders": entries}
