"""The rate at which this GPU streams memory, and each vector op's share of it."""

from __future__ import annotations

import contextlib
import functools
import statistics

import torch

from benchmarks.fused import speed
from benchmarks.fused.case import Case
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable, race

METHOD = "the streaming rate is that of copying or negating 1 GiB, whichever is faster"


@functools.cache
def bytes_per_us(device: str, effort: Effort, smoke: bool) -> float:
    """A plain copy may go to the copy engines, and their lower rate would flatter every kernel."""
    source = torch.empty(2**10 if smoke else 2**28, device=device)
    source.normal_(generator=torch.Generator(device).manual_seed(0))
    target = torch.empty_like(source)
    calls = {"copy": lambda: target.copy_(source), "negate": lambda: torch.neg(source, out=target)}
    for call in calls.values():
        call()
    samples = race({name: Runnable(call, contextlib.nullcontext) for name, call in calls.items()}, effort, device)
    return 2 * source.nbytes / min(map(statistics.median, samples.values()))


def measure(case: Case, device: str, *, effort: Effort, smoke: bool) -> Json:
    rate = bytes_per_us(device, effort, smoke)
    row = speed.measure(case, device, names=("eager", "compile", "ours", "default"), baseline="compile", effort=effort)
    floor_us = case.floor_bytes / rate
    for entry in row["contenders"].values():
        if "us" in entry:
            entry["share"] = floor_us / entry["us"]
    return {"floor_bytes": case.floor_bytes, "floor_us": floor_us, "streaming_tb_per_s": rate / 1e6} | row
