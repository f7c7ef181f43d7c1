"""Memory that a warm call takes beyond its output, at inference."""

from __future__ import annotations

from benchmarks.fused import contenders
from benchmarks.fused.case import Case
from benchmarks.memory import extra_bytes
from benchmarks.results import Json

METHOD = "the allocator's peak during one warm call, less the inputs and the output"


def measure(case: Case, device: str) -> Json:
    arguments, entries = case.arguments(device), {}
    for name in ("eager", "ours", "default"):
        call, context = contenders.bind(name, case.op, arguments, device)
        with context():
            output, kernels = contenders.traced(call)
            _, extra = extra_bytes(call, device)
        entries[name] = {"kernels": kernels, "output_bytes": output.nbytes, "extra_bytes": extra}
    return {"contenders": entries}
