"""Time and error of each contender on one call."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence

from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS, traced
from benchmarks.attention.passes import add_rate
from benchmarks.attention.reference import Reference
from benchmarks.memory import extra_bytes
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable, race, summary


def measure(case: Case, device: str, *, names: Sequence[str], effort: Effort) -> Json:
    arguments = case.arguments(device)
    reference = Reference(**arguments)
    names = [name for name in names if not (name == "flash2" and case.mask)]  # It takes no mask.
    entrants = {name: (CONTENDERS[name].bind(arguments), reference) for name in names}
    return {"contenders": compare(entrants, case.flops, effort, device)}


def compare(
    entrants: Mapping[str, tuple[Runnable, Reference]], flops: int, effort: Effort, device: str, baseline: str = "sdpa"
) -> dict[str, Json]:
    entries: dict[str, Json] = {}
    runnables = {}
    for name, (runnable, reference) in entrants.items():
        try:
            with runnable.context():
                entry = traced(runnable.call)  # Any search happens here.
                output, entry["extra_bytes"] = extra_bytes(runnable.call, device)
        except Exception as error:  # The other contenders are still worth timing.
            traceback.print_exc()
            entries[name] = {"failure": repr(error)}
            continue
        entries[name] = entry | {"error": reference.figures(output)}
        runnables[name] = runnable
    for name, samples in race(runnables, effort, device).items():
        entries[name] |= summary(samples)
        add_rate(entries[name], flops)
    for name in runnables if baseline in runnables else ():
        entries[name]["speedup"] = entries[baseline]["us"] / entries[name]["us"]
    return entries
