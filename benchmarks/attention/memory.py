"""GPU memory that a call takes beyond its output."""

from __future__ import annotations

import tempfile

import torch_tunedops as tt
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS, traced
from benchmarks.memory import extra_bytes
from benchmarks.results import Json

METHOD = "the allocator's peak during one call of our kernel, less the inputs and the output"


def measure(case: Case, device: str) -> Json:
    call, context = CONTENDERS["ours"].bind(case.arguments(device))
    with tempfile.TemporaryDirectory() as empty, tt.settings(cache_dir=empty), context():
        with tt.trace() as calls:
            _, searching = extra_bytes(call, device)
        _, warm = extra_bytes(call, device)
        return traced(call) | {"source": calls[0].source, "search_bytes": searching, "warm_bytes": warm}
