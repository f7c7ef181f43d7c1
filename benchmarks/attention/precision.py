"""8 bits as a search serves them, which may be with an exact kernel, and with the 8-bit kernels forced."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch_tunedops as tt
from benchmarks.attention import speed
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS, Contender
from benchmarks.attention.reference import Reference
from benchmarks.compiling import refusals
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.tuning.contract import Config

PRECISIONS = ("int8", "fp8")
METHOD = "A forced kernel is the fastest of its candidates in an earlier, shorter run"


def measure(case: Case, device: str, *, effort: Effort) -> Json:
    """A precision that has no kernel for this GPU and call has no forced contender."""
    arguments = case.arguments(device)
    reference = Reference(**arguments)
    runnables = {name: CONTENDERS[name].bind(arguments) for name in ("sdpa", "default", *PRECISIONS)}
    shorter = Effort(effort.rounds, effort.settle_ms / 2, effort.measure_ms / 4)
    candidates: list[Json] = []
    for precision in PRECISIONS:
        configs, refused = _candidates(precision, arguments)
        forced = {str(config): _forced(precision, config, arguments) for config in configs if config not in refused}
        entries = speed.compare({name: (x, reference) for name, x in forced.items()}, case.flops, shorter, device)
        entries |= {str(config): {"refused": why} for config, why in refused.items()}
        candidates += [{"name": name} | entry for name, entry in entries.items()]
        if times := {name: entry["us"] for name, entry in entries.items() if "us" in entry}:
            runnables[f"forced {precision}"] = forced[min(times, key=times.__getitem__)]
    entrants = {name: (runnable, reference) for name, runnable in runnables.items()}
    return {"contenders": speed.compare(entrants, case.flops, effort, device), "candidates": candidates}


def _candidates(precision: str, arguments: dict[str, Any]) -> tuple[list[Config], dict[Config, str]]:
    """List an exhaustive search's configs of just this precision, and say why any of them cannot run."""
    with tt.settings(attention_precision=precision):
        task = dispatcher.describe(*(value for name, value in arguments.items() if name != "dropout_p"))
    exhaustive = arguments["query"].is_cuda  # The interpreter is too slow for all.
    configs = [config for config in task.candidates(exhaustive) if precision in config.implementation]
    return configs, refusals(dispatcher.op, f"forced {precision}", task, configs) if configs else {}


def _forced(precision: str, config: Config, arguments: dict[str, Any]) -> Runnable:
    return Contender(tt.scaled_dot_product_attention, functools.partial(_forcing, precision, config)).bind(arguments)


@contextlib.contextmanager
def _forcing(precision: str, config: Config) -> Iterator[None]:
    with tt.settings(attention_precision=precision), dispatcher.force(config):
        yield
