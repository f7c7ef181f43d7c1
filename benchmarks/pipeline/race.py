"""Compile all contenders on all cases side by side, in two waves. Then time each case, as many at once as fit."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.eight_bit.race import Plan, turns
from benchmarks.pipeline.cases import BASELINES, EIGHT_BIT, Case
from benchmarks.process import Entrant, Process
from benchmarks.results import Json
from benchmarks.runner import Options
from torch_tunedops.cli.accuracy import error_between
from torch_tunedops.tuning.benchmarker import usable_cpus

_WAVES = 2


def rows(cases: Sequence[Case], options: Options, plan: Plan) -> Generator[Json, None, None]:
    began = time.monotonic()

    def say(text: str) -> None:
        print(f"  [{time.monotonic() - began:3.0f} s] {text}", file=sys.stderr, flush=True)

    def start(case: Case, entrant: Entrant, wave: int) -> None:
        if entrant.failed:
            return
        with entrant.guarded():
            entrant.process.ask("choose", 1, timeout=plan.timeout)  # It answers when it has built its models.
            if part := _part(case, entrant.name, wave):
                entrant.figures[f"{part}_start_s"] = entrant.process.ask("start", part, timeout=plan.timeout)
                say(f"{entrant.folder.name}: its {part} is compiled")

    count = max(1, len(cases) * len(plan.contenders))
    # The processes end before the pool does, so that an interrupt need not wait for their compiles.
    with ThreadPoolExecutor(count) as pool, contextlib.ExitStack() as stack:
        threads = max(1, min(usable_cpus(), 4 * usable_cpus() // count))
        teams = [(x, [_launch(x, name, options, plan, threads, stack) for name in plan.contenders]) for x in cases]
        for wave in range(_WAVES):
            for future in [pool.submit(start, case, entrant, wave) for case, team in teams for entrant in team]:
                future.result()
        for case, team in teams:
            for steps in case.steps:
                yield _row(case, steps, team, options, plan)
                say(f"{case.name} is timed")
            for entrant in team:
                entrant.process.close()


def _part(case: Case, name: str, wave: int) -> str | None:
    """VAEs take the most memory. Those of the 8-bit contenders are like the others, so they come from caches."""
    if name == "eager":
        return None
    if not case.model:
        return "vae" if wave == case.wave else None
    return "vae" if wave == (name in EIGHT_BIT) else "denoiser"


def _launch(case: Case, name: str, options: Options, plan: Plan, threads: int, stack: contextlib.ExitStack) -> Entrant:
    entrant = Entrant(name, plan.folder / f"{case.model or f'{case.vae}-{case.vae_dtype}'}-{name}")
    request = {"case": case.name, "name": name, "device": options.device, "smoke": options.smoke}
    # A lone VAE has caches of its own, so that its time to compile is that of a first run.
    folders = {"TUNEDOPS_CACHE_DIR": "tunedops", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    shared = {variable: str(plan.folder / x) for variable, x in folders.items()} if case.model else {}
    entrant.process = Process("benchmarks.pipeline.worker", request, entrant.folder, threads, shared)
    stack.callback(entrant.process.close)
    return entrant


def _row(case: Case, steps: int, team: Sequence[Entrant], options: Options, plan: Plan) -> Json:
    for entrant in team:
        entrant.figures = {key: x for key, x in entrant.figures.items() if key == "failure" or key.endswith("start_s")}
    _ask_each(team, "shrink")
    _ask_each(team, "choose", steps)
    list(turns(team, options, plan))
    _ask_each(team, "totals")
    timed = {entrant.name: entrant for entrant in team if "peak_bytes" in entrant.figures}
    results = {name: torch.load(entrant.folder / "result") for name, entrant in timed.items()}
    for name, entrant in timed.items():
        figures = entrant.figures
        figures["speedups"] = {x: timed[x].figures["us"] / figures["us"] for x in BASELINES if x in timed}
        if "eager" in timed:
            figures["error"] = error_between(results[name], results["eager"]).relative_l2
        if not results[name].isfinite().all():
            figures["failure"] = "the result is not finite, so the time does not stand for a real run's"
    name = f"{case.name}, {steps} steps" if case.model else case.name
    return {"name": name, "size": case.size, "contenders": {entrant.name: entrant.figures for entrant in team}}


def _ask_each(team: Sequence[Entrant], method: str, *args: int) -> None:
    for entrant in team:
        if not entrant.failed:
            with entrant.guarded():
                entrant.figures |= entrant.process.ask(method, *args) or {}
