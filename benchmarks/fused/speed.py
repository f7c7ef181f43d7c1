"""Time and error of each contender on one call."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from benchmarks.fused import contenders
from benchmarks.fused.accuracy import SampledReference
from benchmarks.fused.case import Case
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable, race, summary
from torch_tunedops.cli.accuracy import Error


class Reference(Protocol):
    def error(self, result: torch.Tensor) -> Error: ...


def measure(case: Case, device: str, *, names: Sequence[str], baseline: str, effort: Effort) -> Json:
    if contenders.COMPILE_MODES.keys() & set(names):
        torch.compiler.reset()  # Dynamo compiles one function for only so many shapes.
    arguments = case.arguments(device)
    runnables = {name: contenders.bind(name, case.op, arguments, device) for name in names}
    entries = compare(runnables, SampledReference(case.op, arguments), effort, device)
    return {"contenders": with_speedups(entries, baseline)}


def compare(runnables: Mapping[str, Runnable], reference: Reference, effort: Effort, device: str) -> dict[str, Json]:
    """A contender that runs the same configs as an earlier one shares its times, and names it as `same_as`."""
    entries: dict[str, Json] = {}
    first_with: dict[str, str] = {}
    timed = {}
    for name, runnable in runnables.items():
        try:
            with runnable.context():
                _, kernels = contenders.traced(runnable.call)  # Any search or compile happens here.
                entries[name] = {"kernels": kernels, "error": reference.error(runnable.call())._asdict()}
        except Exception as error:  # The other contenders are still worth timing.
            traceback.print_exc()
            entries[name] = {"failure": repr(error)}
            continue
        configs = repr([(kernel["op"], kernel["implementation"], kernel["config"]) for kernel in kernels])
        if kernels and first_with.setdefault(configs, name) != name:
            entries[name]["same_as"] = first_with[configs]
        else:
            timed[name] = runnable
    samples = race(timed, effort, device)
    for name, entry in entries.items():
        if "failure" not in entry:
            entry |= summary(samples[entry.get("same_as", name)])
    return entries


def with_speedups(entries: dict[str, Json], baseline: str) -> dict[str, Json]:
    for entry in entries.values():
        if "us" in entry and "us" in entries[baseline]:
            entry["speedup"] = entries[baseline]["us"] / entry["us"]
    return entries
