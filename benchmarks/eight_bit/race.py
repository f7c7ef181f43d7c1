"""Start all contenders on all models side by side. Then time each model at full depth, as many at once as fit."""

from __future__ import annotations

import contextlib
import math
import random
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.eight_bit.cases import BASELINES, Case
from benchmarks.process import Entrant, Process
from benchmarks.results import Json
from benchmarks.runner import Options
from benchmarks.timing import summary
from torch_tunedops.cli.accuracy import error_between
from torch_tunedops.tuning.benchmarker import usable_cpus


@dataclass(frozen=True)
class Plan:
    """`folder` holds the caches and the logs. `timeout` is the most that one start may take."""

    contenders: Sequence[str]
    folder: Path
    timeout: float
    profile: bool


def rows(cases: Sequence[Case], options: Options, plan: Plan) -> Generator[Json, None, None]:
    began = time.monotonic()

    def say(text: str) -> None:
        print(f"  [{time.monotonic() - began:3.0f} s] {text}", file=sys.stderr, flush=True)

    def start(entrant: Entrant) -> None:
        with entrant.guarded():
            entrant.figures |= entrant.process.ask("start", timeout=plan.timeout)
            say(f"{entrant.folder.name} is compiled")

    count = max(1, len(cases) * len(plan.contenders))
    # The processes end before the pool does, so that an interrupt need not wait for their compiles.
    with ThreadPoolExecutor(count) as pool, contextlib.ExitStack() as stack:
        threads = max(1, min(usable_cpus(), 4 * usable_cpus() // count))
        teams = [[_launch(case, name, options, plan, threads, stack) for name in plan.contenders] for case in cases]
        list(pool.map(start, [entrant for team in teams for entrant in team]))
        for case, team in zip(cases, teams, strict=True):
            for entrant in turns(team, options, plan):
                times = [round(x / 1e3, 1) for x in entrant.figures["samples_us"]]
                say(f"{entrant.folder.name}: {times} ms")
            for entrant in team:
                entrant.process.close()
            yield _row(case, team)


def _launch(case: Case, name: str, options: Options, plan: Plan, threads: int, stack: contextlib.ExitStack) -> Entrant:
    entrant = Entrant(name, plan.folder / f"{case.model}-{name}")
    request = {"model": case.model, "name": name, "device": options.device, "smoke": options.smoke}
    # What two contenders have in common is compiled and searched once.
    shared = {"TUNEDOPS_CACHE_DIR": str(plan.folder / "tunedops"), "TRITON_CACHE_DIR": str(plan.folder / "triton")}
    entrant.process = Process("benchmarks.eight_bit.worker", request, entrant.folder, threads, shared)
    stack.callback(entrant.process.close)
    return entrant


def _order(team: Sequence[Entrant], rounds: int) -> list[Entrant]:
    """Each random order is followed by its mirror image, which cancels a drift and spares some growing."""
    order: list[Entrant] = []
    for index in range(rounds):
        order += order[: -len(team) - 1 : -1] if index % 2 else random.sample(team, len(team))
    return order


def turns(team: Sequence[Entrant], options: Options, plan: Plan) -> Iterator[Entrant]:
    """Yield each contender when it has had a turn."""
    order, effort = _order(team, options.effort.rounds), options.effort
    grown: list[Entrant] = []
    for index, entrant in enumerate(order):
        if entrant.failed:
            continue
        figures, ask, later = entrant.figures, entrant.process.ask, order[index + 1 :]
        with entrant.guarded():
            if entrant not in grown:
                _make_room(entrant, grown, later)
                figures["growing_s"] = figures.get("growing_s", 0) + ask("grow")
                grown.append(entrant)
            if "us" not in figures:
                figures |= ask("inspect", str(entrant.folder / "result"), timeout=plan.timeout)
            figures |= summary([*figures.get("samples_us", []), ask("time", effort.settle_ms, effort.measure_ms)])
            yield entrant
            if plan.profile and entrant not in later:  # Not sooner: a profiler leaves the host slower.
                figures["kernels"] = ask("kernels")


def _make_room(entrant: Entrant, grown: list[Entrant], later: list[Entrant]) -> None:
    """Shrink the others until there is room, first those whose next turn is furthest off."""
    grown.sort(key=lambda other: later.index(other) if other in later else math.inf)
    while grown and not entrant.process.ask("has_room"):
        if not (other := grown.pop()).failed:
            with other.guarded():
                other.process.ask("shrink")


def _row(case: Case, team: Sequence[Entrant]) -> Json:
    timed = {entrant.name: entrant for entrant in team if "us" in entrant.figures}
    results = {name: torch.load(entrant.folder / "result") for name, entrant in timed.items()}
    for name, entrant in timed.items():
        figures = entrant.figures
        figures["speedups"] = {x: timed[x].figures["us"] / figures["us"] for x in BASELINES if x in timed}
        if "bf16" in timed:
            figures["error"] = error_between(results[name], results["bf16"]).relative_l2
        if not results[name].isfinite().all():
            figures.setdefault("failure", "the result is not finite, so the time does not stand for a real step's")
    model = f"{' + '.join(map(str, case.depths.values()))} blocks, {case.size}"
    return {"name": case.name, "model": model, "contenders": {entrant.name: entrant.figures for entrant in team}}
