"""What a mask costs our kernel: one call with it and without it, timed by turns."""

from __future__ import annotations

from benchmarks.attention import speed
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS
from benchmarks.attention.reference import Reference
from benchmarks.results import Json
from benchmarks.timing import Effort


def measure(case: Case, device: str, *, effort: Effort) -> Json:
    masked = case.arguments(device)
    calls = {"unmasked": masked | {"attn_mask": None}, "ours": masked}
    entrants = {name: (CONTENDERS["ours"].bind(call), Reference(**call)) for name, call in calls.items()}
    entries = speed.compare(entrants, case.flops, effort, device, baseline="unmasked")
    return {"contenders": entries}
