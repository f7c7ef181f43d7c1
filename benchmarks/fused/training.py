"""Forward and backward together, with a gradient for every tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.fused import contenders, speed
from benchmarks.fused.accuracy import SampledReference
from benchmarks.fused.case import Case
from benchmarks.fused.expressions import EXPRESSIONS
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable


def measure(case: Case, device: str, *, effort: Effort) -> Json:
    arguments = case.arguments(device)
    upstream = EXPRESSIONS[case.op](*arguments).normal_(generator=torch.Generator(device).manual_seed(1))
    runnables = {}
    for name in ("eager", "ours", "default"):
        step = functools.partial(_step, contenders.function(name, case.op, device), arguments, upstream)
        runnables[name] = Runnable(step, contenders.context(name))
    entries = speed.compare(runnables, SampledReference(case.op, arguments, upstream), effort, device)
    return {"contenders": speed.with_speedups(entries, "eager")}


def _step(function: contenders.Function, arguments: Sequence[Any], upstream: torch.Tensor) -> torch.Tensor:
    """Return the input's gradient."""
    leaves = contenders.leaves(arguments)
    with torch.enable_grad():
        output = function(*leaves)
    return torch.autograd.grad(output, [x for x in leaves if isinstance(x, torch.Tensor)], upstream)[0]
