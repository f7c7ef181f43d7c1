"""Time and error of calls that may run a backward pass too, and so several kernels."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping

import torch

import torch_tunedops as tt
from benchmarks.memory import extra_bytes
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable, race, summary

Tensor = torch.Tensor

BACKWARD_WORK = 2.5
"""Five products, beside the forward pass's two."""


def query_gradient(attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, grad: Tensor) -> Tensor:
    """Compute all three gradients, and return the first."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (query, key, value)]
        return torch.autograd.grad(attention(*leaves), leaves, grad)[0]


def gradient_like(output: Tensor) -> Tensor:
    return torch.empty_like(output).normal_(generator=torch.Generator(output.device).manual_seed(1))


def kernels(call: Callable[[], object]) -> list[Json]:
    """Run a call, and list the kernels that the trace saw."""
    with tt.trace() as calls:
        call()
    return [{"implementation": record.implementation, "config": record.config} for record in calls]


def compare(
    runnables: Mapping[str, Runnable], error: Callable[[str, Tensor], float] | None, effort: Effort, device: str
) -> dict[str, Json]:
    """`error` takes a contender's name and its result."""
    entries: dict[str, Json] = {}
    for name, (call, context) in runnables.items():
        try:
            with context():
                entries[name] = {"kernels": kernels(call)}  # Any search or compilation happens here.
                found, entries[name]["extra_bytes"] = extra_bytes(call, device)
        except Exception as failure:  # The other contenders are still worth timing.
            traceback.print_exc()
            entries[name] = {"failure": repr(failure)}
            continue
        if error:
            entries[name]["error"] = {"relative_l2": error(name, found) if found.isfinite().all() else torch.inf}
    working = {name: runnable for name, runnable in runnables.items() if "failure" not in entries[name]}
    for name, samples in race(working, effort, device).items():
        entries[name] |= summary(samples)
    return entries


def add_rate(entry: Json, flops: float) -> None:
    if "us" in entry:
        entry["tflops"] = flops / entry["us"] / 1e6


def add_speedup(entry: Json, baseline: Json) -> None:
    if "us" in entry and "us" in baseline:
        entry["speedup"] = baseline["us"] / entry["us"]
