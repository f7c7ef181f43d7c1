"""Compiling configs that a benchmark is about to force."""

from __future__ import annotations

from collections.abc import Sequence

from torch_tunedops.tuning.benchmarker import Benchmarker
from torch_tunedops.tuning.contract import Config, Task
from torch_tunedops.tuning.progress import Progress


def refusals(op: str, title: str, task: Task, configs: Sequence[Config]) -> dict[Config, str]:
    """Compile side by side, as a search does. Returns why each config that cannot run cannot."""
    refused = {config: "the op does not accept it" for config in configs if not task.accepts(config)}
    with Progress(op, title) as progress:
        compiled = Benchmarker(task, progress, refused).compile([config for config in configs if config not in refused])
        progress.outcome = f"{len(compiled)} of {len(configs)} configs can run"
    return refused
