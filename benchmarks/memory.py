"""GPU memory that a call takes beyond its output."""

from __future__ import annotations

from collections.abc import Callable

import torch


def extra_bytes(call: Callable[[], torch.Tensor], device: str) -> tuple[torch.Tensor, int | None]:
    """Return the call's output and its peak beyond that. The CPU's allocator keeps no such figure."""
    if device != "cuda":
        return call(), None
    # Requested bytes, since the allocator may hand out a cached block that is up to a megabyte too large.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    output = call()
    return output, max(0, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - output.nbytes)
