"""GPU memory that our kernels take for a forward and a backward pass."""

from __future__ import annotations

import functools

import torch_tunedops as tt
from benchmarks.attention import passes
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS
from benchmarks.memory import extra_bytes
from benchmarks.results import Json

METHOD = "the allocator's peak during a warm forward and backward pass on our kernels, less the inputs"


def measure(case: Case, device: str) -> Json:
    options = case.arguments(device)
    tensors = [options.pop(name) for name in ("query", "key", "value")]
    tensors.append(passes.gradient_like(tensors[0]))
    function, context = CONTENDERS["ours"]
    attention = functools.partial(function, **options)
    call = functools.partial(passes.query_gradient, attention, *tensors)
    # Searches could pick kernels with different workspaces for different lengths.
    with context(), tt.settings(tune="off"):
        kernels = passes.kernels(call)
        gradient, extra = extra_bytes(call, device)
    return {"kernels": kernels, "peak_bytes": None if extra is None else extra + gradient.nbytes}
