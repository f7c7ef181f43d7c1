"""Time and error of some calls at each tolerance."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

import torch_tunedops as tt
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable, race, summary
from benchmarks.tolerance.captures import Call

METHOD = (
    "A time is that of all the calls, with their choice of blocks. An error is a head's, over all its rows, against"
    " SDPA's result"
)


def measure(calls: Sequence[Call], tolerances: dict[str, Sequence[float]], effort: Effort, device: str) -> Json:
    """`tolerances` are by precision. Speedups are over our exact kernel at a tolerance of 0."""

    def run(function: Callable[..., torch.Tensor]) -> torch.Tensor:
        for call in calls:
            out = function(*call)
        return out

    runnables = {"SDPA": Runnable(functools.partial(run, F.scaled_dot_product_attention), contextlib.nullcontext)}
    entries: dict[str, Json] = {"SDPA": {}}
    exact = [F.scaled_dot_product_attention(*call) for call in calls]
    for precision, values in tolerances.items():
        for tolerance in values:
            name = f"{precision}, {tolerance:g}"
            context = functools.partial(
                tt.settings, attention_precision=precision, attention_tolerance=tolerance, native="never"
            )
            runnables[name] = Runnable(functools.partial(run, tt.scaled_dot_product_attention), context)
            with context():
                entries[name] = _accuracy(calls, exact, tolerance)
    for name, samples in race(runnables, effort, device).items():
        entries[name] |= summary(samples)
    for entry in entries.values():
        entry["speedup"] = entries["exact, 0"]["us"] / entry["us"]
    return {"shape": list(calls[0][0].shape), "calls": len(calls), "contenders": entries}


def _accuracy(calls: Sequence[Call], exact: Sequence[torch.Tensor], tolerance: float) -> Json:
    def norms(x: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(x, dim=(-2, -1), dtype=torch.float32).flatten()

    with tt.trace() as records:
        pairs = zip(calls, exact, strict=True)
        errors = torch.cat([norms(tt.scaled_dot_product_attention(*call) - x) / norms(x) for call, x in pairs])
    densities = [record.density for record in records if record.density is not None]
    figures = {"median": errors.median(), "percentile_99": errors.quantile(0.99), "worst": errors.max()}
    return {name: float(x) for name, x in figures.items()} | {
        "within": float((errors <= tolerance).float().mean()) if tolerance else None,
        "density": sum(densities) / len(densities) if densities else 1.0,
        "kernel": records[0].implementation,
    }
