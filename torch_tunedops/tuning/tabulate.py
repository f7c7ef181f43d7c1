"""Measure a table's rows. A config earns a row only by doing well on every kind of call that the row serves."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Any

import torch

from torch_tunedops.arch import Row, detect
from torch_tunedops.tuning import timing
from torch_tunedops.tuning.benchmarker import Benchmarker
from torch_tunedops.tuning.contract import NATIVE, Config, Task
from torch_tunedops.tuning.exclusion import exclusive
from torch_tunedops.tuning.progress import Progress
from torch_tunedops.tuning.search import EFFORTS, Effort

_TOLERATED_LOSS = 1.02  # PyTorch's kernel comes first where it is this much faster than ours on any call.

Times = dict[Config, list[float]]
"""Each config's seconds on each of a region's calls."""


@dataclass(frozen=True)
class Region:
    """The keys that one entry serves, and calls that span them."""

    kind: str
    when: Mapping[str, Any]
    tasks: Sequence[Task]
    native_when: Mapping[str, Any]
    """Further conditions for a row that names PyTorch's kernel: those under which it was timed."""
    spares: Collection[str] = ()
    """The kernels whose second best config gets a row too, since another Triton release may refuse their best."""


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Make an argument for one of a region's calls. It takes no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


def measure(op: str, region: Region, tune: str) -> list[Row]:
    """Return the region's rows: PyTorch's if it has to come first, our best, and a spare if that needs one.

    Raises `RuntimeError` if no config is right on every call.
    """
    tasks, effort = region.tasks, EFFORTS[tune]
    proposed = dict.fromkeys(config for task in tasks for config in task.candidates(tune == "max"))
    configs = [config for config in proposed if not config.is_native and all(task.accepts(config) for task in tasks)]
    rejected: dict[Config, str] = {}  # Shared, so that a config that fails on one call is out on all.
    device = tasks[0].device
    with Progress(op, f"{region.kind}, {region.when}") as progress, timing.on_device(device):
        benchmarkers = [Benchmarker(task, progress, rejected) for task in tasks]
        with ThreadPoolExecutor(len(benchmarkers)) as pool:
            list(pool.map(lambda benchmarker: benchmarker.compile(configs), benchmarkers))
        with exclusive(device, effort.waiting):
            for benchmarker in benchmarkers:
                configs = benchmarker.check([config for config in configs if config not in rejected])
            times = _time(benchmarkers, configs, effort, device)
        ranked = _rank(times)
        if not ranked:
            causes = "; ".join(f"{config}: {reason}" for config, reason in rejected.items())
            raise RuntimeError(f"no config of {op} serves all of {region.kind}, {region.when}. {causes}")
        progress.outcome = str(ranked[0])

    native = times.get(NATIVE)
    loses = native and any(a > _TOLERATED_LOSS * b for a, b in zip(times[ranked[0]], native, strict=True))
    kernel = ranked[0].implementation
    ours = [config for config in ranked if config.implementation == kernel][: 2 if kernel in region.spares else 1]
    return [_row(region, config, times) for config in [*([NATIVE] if loses else []), *ours]]


def _time(benchmarkers: Sequence[Benchmarker], configs: list[Config], effort: Effort, device: torch.device) -> Times:
    if detect(device).is_interpreter:
        return _by_config([benchmarker.once(configs[:2]) for benchmarker in benchmarkers])
    swept = [benchmarker.sweep([*configs, NATIVE], effort.sweep) for benchmarker in benchmarkers]
    ranked = _by_config([{config: [seconds] for config, seconds in times.items()} for times in swept])
    leaders = [*_rank(ranked)[: effort.leaders], *([NATIVE] if NATIVE in ranked else [])]
    return _by_config(
        [benchmarker.retime(leaders, effort.rounds // 4 * 2, effort.turn) for benchmarker in benchmarkers]
    )


def _by_config(calls: Sequence[Mapping[Config, Sequence[float]]]) -> Times:
    """Keep the configs that were timed on every call."""
    timed = [config for config in calls[0] if all(config in call for call in calls)]
    return {config: [median(call[config]) for call in calls] for config in timed}


def _rank(times: Times) -> list[Config]:
    """Order our configs by how far they trail each call's best: on average, and equally on their worst call."""
    ours = {config: seconds for config, seconds in times.items() if config != NATIVE}
    best = [min(column) for column in zip(*ours.values(), strict=True)]

    def regret(config: Config) -> float:
        ratios = [seconds / least for seconds, least in zip(ours[config], best, strict=True)]
        return geometric_mean(ratios) * max(ratios)

    return sorted(ours, key=regret)


def _row(region: Region, config: Config, times: Times) -> Row:
    note = f"{detect(region.tasks[0].device).gpu}, {len(region.tasks)} call{'s' * (len(region.tasks) > 1)}"
    if config == NATIVE:
        note += ": faster than ours on some"
    elif NATIVE in times:
        speeds = [theirs / ours for ours, theirs in zip(times[config], times[NATIVE], strict=True)]
        note += f": {min(speeds):.2f}x to {max(speeds):.2f}x PyTorch's speed"
    when = {**region.when, **region.native_when} if config == NATIVE else region.when
    return Row(when, config.implementation, config.options, "measured", f"{note}.", region.kind)
