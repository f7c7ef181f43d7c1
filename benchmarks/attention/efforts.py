"""How much speed a quick search leaves for an exhaustive one to find."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time

import torch_tunedops as tt
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import Contender, traced
from benchmarks.results import Json
from benchmarks.timing import Effort, race, synchronize


def measure(case: Case, device: str, *, effort: Effort) -> Json:
    arguments = case.arguments(device)
    entries, runnables = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for tune in ("quick", "max"):
            context = functools.partial(tt.settings, tune=tune, native="never", cache_dir=f"{folder}/{tune}")
            runnables[tune] = Contender(tt.scaled_dot_product_attention, context).bind(arguments)
            started = time.perf_counter()
            with context():
                entries[tune] = traced(runnables[tune].call)
            synchronize(device)
            entries[tune]["search_seconds"] = time.perf_counter() - started
        for tune, samples in race(runnables, effort, device).items():
            median = statistics.median(samples)
            entries[tune] |= {"us": median, "spread": (max(samples) - min(samples)) / median}
    quick, best = ((entry["implementation"], entry["config"]) for entry in entries.values())
    return {"same_winner": quick == best, "contenders": entries}
