"""Time and error of each contender on one call."""

from __future__ import annotations

import statistics
import traceback
from collections.abc import Sequence

from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS, traced
from benchmarks.memory import extra_bytes
from benchmarks.results import Json
from benchmarks.timing import Effort, race, summary
from benchmarks.verdicts import values
from torch_tunedops.cli.accuracy import SampledReference


def measure(case: Case, device: str, *, names: Sequence[str], effort: Effort) -> Json:
    arguments = case.arguments(device)
    reference = SampledReference(**arguments)
    entries: dict[str, Json] = {}
    runnables = {}
    for name in names:
        if name == "flash2" and case.mask:
            continue  # It takes no mask.
        runnable = CONTENDERS[name].bind(arguments)
        try:
            with runnable.context():
                entry = traced(runnable.call)  # Any search happens here.
                output, entry["extra_bytes"] = extra_bytes(runnable.call, device)
        except Exception as error:  # The other contenders are still worth timing.
            traceback.print_exc()
            entries[name] = {"failure": repr(error)}
            continue
        entries[name] = entry | {"error": reference.error(output)._asdict()}
        runnables[name] = runnable
    for name, samples in race(runnables, effort, device).items():
        entries[name] |= summary(samples)
        entries[name]["tflops"] = case.flops / entries[name]["us"] / 1e6
    for name in runnables if "sdpa" in runnables else ():
        entries[name]["speedup"] = entries["sdpa"]["us"] / entries[name]["us"]
    return {"contenders": entries}


def mean_speedup(rows: Sequence[Json], name: str) -> tuple[float, int] | None:
    """Return the geometric mean over the calls that a contender ran, and how many those are."""
    speedups = [found[0] for row in rows if (found := values([row], name, "speedup"))]
    return (statistics.geometric_mean(speedups), len(speedups)) if speedups else None
