"""GPU memory that a call takes beyond its output."""

from __future__ import annotations

import tempfile
from collections.abc import Callable

import torch

import torch_tunedops as tt
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS, traced
from benchmarks.results import Json

METHOD = "the allocator's peak during one call of our kernel, less the inputs and the output"


def extra_bytes(call: Callable[[], torch.Tensor], device: str) -> tuple[torch.Tensor, int | None]:
    """Return the call's output and its peak beyond that. The CPU's allocator keeps no such figure."""
    if device != "cuda":
        return call(), None
    # Requested bytes, since the allocator may hand out a cached block that is up to a megabyte too large.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    output = call()
    return output, max(0, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - output.nbytes)


def measure(case: Case, device: str) -> Json:
    call, context = CONTENDERS["ours"].bind(case.arguments(device))
    with tempfile.TemporaryDirectory() as empty, tt.settings(cache_dir=empty), context():
        with tt.trace() as calls:
            _, searching = extra_bytes(call, device)
        _, warm = extra_bytes(call, device)
        return traced(call) | {"source": calls[0].source, "search_bytes": searching, "warm_bytes": warm}
