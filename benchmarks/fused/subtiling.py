"""What it gives to store a linear's tile in one, two or four parts, with every other option held."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.compiling import refusals
from benchmarks.fused import contenders, speed
from benchmarks.fused.accuracy import SampledReference
from benchmarks.fused.case import Case
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable
from torch_tunedops.library import registry
from torch_tunedops.tuning.contract import Config, Task

COUNTS = (1, 2, 4)


def measure(case: Case, device: str, *, training: bool, effort: Effort) -> Json:
    """A contender is named for its starting config and its count, as "winner 2". One that cannot run is `refused`."""
    arguments = case.arguments(device)
    call = functools.partial(_forward, contenders.function("ours", case.op, device), arguments, training)
    with contenders.context("ours")():
        _, (kernel,) = contenders.traced(call)
    dispatcher = registry.dispatcher_for(kernel["op"])
    task = dispatcher.describe(*arguments, training)  # Whether the pre-activation is saved too.

    starts = {"winner": Config.of(kernel["implementation"], **kernel["config"])}
    if kernel["config"].get("last_wave") == "halved":  # That takes two subtiles or more, which would leave no baseline.
        starts["winner unhalved"] = Config.of(kernel["implementation"], **kernel["config"] | {"last_wave": "whole"})
    if (portable := _portable(task)) is not None:
        starts["portable"] = portable
    options = ("subtiles", "saved_subtiles") if training else ("subtiles",)
    configs = {
        f"{name} {count}": Config.of(start.implementation, **(start.as_dict() | dict.fromkeys(options, count)))
        for name, start in starts.items()
        for count in COUNTS
    }
    refused = refusals(dispatcher.op, "subtiling", task, list(dict.fromkeys(configs.values())))
    runnables = {
        name: Runnable(call, functools.partial(dispatcher.force, config))
        for name, config in configs.items()
        if config not in refused
    }
    entries = speed.compare(runnables, SampledReference(case.op, arguments), effort, device)
    entries |= {name: {"refused": refused[config]} for name, config in configs.items() if config in refused}
    return {"starts": {name: str(start) for name, start in starts.items()}, "contenders": entries}


def _forward(function: contenders.Function, arguments: Sequence[Any], training: bool) -> torch.Tensor:
    with torch.set_grad_enabled(training):
        return function(*(contenders.leaves(arguments) if training else arguments)).detach()


def _portable(task: Task) -> Config | None:
    """A quick search may leave the portable kernel out where there is a specialised one."""
    for exhaustive in (False, True):
        for config in task.candidates(exhaustive):
            if config.implementation == "portable" and config.as_dict().get("descriptors"):
                return config
    return None
