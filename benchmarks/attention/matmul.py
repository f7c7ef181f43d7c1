"""The rate at which this GPU multiplies matrices, which attention's is set beside."""

from __future__ import annotations

import contextlib
import functools
import statistics

import torch

from benchmarks.timing import Effort, Runnable, race

SIDE = 8192
METHOD = f"The matmul rate is cuBLAS's on {SIDE} x {SIDE} x {SIDE} in bf16, measured in the same run"


@functools.cache
def tflops(device: str, effort: Effort, smoke: bool) -> float:
    """On normal noise, as attention is: zeros would draw less power, and so run at a higher clock."""
    side = 32 if smoke else SIDE
    generator = torch.Generator(device).manual_seed(0)
    left, right = torch.randn(2, side, side, generator=generator, device=device, dtype=torch.bfloat16)
    call = functools.partial(torch.mm, left, right.T)
    call()
    (samples,) = race({"matmul": Runnable(call, contextlib.nullcontext)}, effort, device).values()
    return 2 * side**3 / statistics.median(samples) / 1e6
