"""Start every contender from empty caches, time them by turns, check them, and start them again warm."""

from __future__ import annotations

import contextlib
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from benchmarks.process import Entrant, Process
from benchmarks.results import Json
from benchmarks.runner import Options
from benchmarks.step.cases import COMPILED, SEARCHING, Case
from benchmarks.timing import summary
from torch_tunedops.tuning.benchmarker import usable_cpus

_NOISY = 0.1
"""Rounds that spread by more show the host's noise, and not the patch."""
_PAIRS_FOR_EACH_ROUND = 24
_PTXAS = Path(torch.__file__).parent / "bin" / "ptxas"


@dataclass(frozen=True)
class Plan:
    """`together` starts every contender on all models at once. `timeout` is the most that one start may take."""

    contenders: Collection[str]
    together: bool
    timeout: float
    profile: bool


@dataclass(eq=False)
class _Entrant(Entrant):
    case: Case

    def launch(self, options: Options, threads: int) -> None:
        """The folder is empty for a cold start, and used again for a warm one."""
        request = {"case": asdict(self.case), "name": self.name, "device": options.device, "smoke": options.smoke}
        variables = {}
        if self.name == "max-autotune" and _PTXAS.exists():
            # Inductor's compile workers use this one. With another, the parent would compile every template again.
            variables["TRITON_PTXAS_PATH"] = os.environ.get("TRITON_PTXAS_PATH", str(_PTXAS))
        self.process = Process("benchmarks.step.worker", request, self.folder, threads, variables)


def rows(cases: Sequence[Case], options: Options, plan: Plan) -> Iterator[Json]:
    for batch in [cases] if plan.together else [[case] for case in cases]:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            entrants = [
                _Entrant(name, Path(folder, f"{index}-{name}"), case)
                for index, case in enumerate(batch)
                for name in case.contenders
                if name in plan.contenders
            ]
            _start(entrants, "cold", options, plan, stack)
            teams = [[x for x in entrants if x.case is case] for case in batch]
            for team in filter(None, teams):
                _time([x for x in team if not x.failed], options)
                _check([x for x in team if not x.failed], plan)
            stack.close()
            _start([x for x in entrants if x.name != "eager" and not x.failed], "warm", options, plan, stack)
        yield from (_row(team) for team in teams if team)


def _start(entrants: list[_Entrant], kind: str, options: Options, plan: Plan, stack: contextlib.ExitStack) -> None:
    def start(entrant: _Entrant) -> None:
        entrant.launch(options, threads=min(usable_cpus(), 12 if plan.together else 32))
        stack.callback(entrant.process.close)
        with entrant.guarded():
            found = entrant.process.ask("start", timeout=plan.timeout)
            seconds = entrant.figures[f"{kind}_start_s"] = found.pop("start_s")
            entrant.figures = found | entrant.figures
            print(
                f"  {entrant.case.name}, {entrant.name}: {kind} start in {seconds:.0f} s", file=sys.stderr, flush=True
            )
            if kind == "warm" and entrant.case.further_pixels:
                entrant.figures["resized_start_s"] = entrant.process.ask("resize", timeout=plan.timeout)
        if kind == "warm":
            entrant.process.close()

    with ThreadPoolExecutor(max(1, len(entrants) * plan.together)) as pool:
        list(pool.map(start, entrants))


def _time(team: list[_Entrant], options: Options) -> None:
    effort = options.effort
    samples: dict[str, list[float]] = {entrant.name: [] for entrant in team}
    for _ in range(effort.rounds):
        for entrant in random.sample(team, len(team)):
            if not entrant.failed:
                with entrant.guarded():
                    samples[entrant.name].append(entrant.process.ask("time", effort.settle_ms, effort.measure_ms))
                    entrant.figures |= summary(samples[entrant.name])
    noisy = any(x.figures.get("spread", 0) > _NOISY for x in team if x.name not in COMPILED)
    for entrant in team:
        if entrant.name == "patched" and noisy and not entrant.failed:
            with entrant.guarded():
                ratios = entrant.process.ask("pairs", _PAIRS_FOR_EACH_ROUND * effort.rounds)
                entrant.figures |= {
                    "speedup": statistics.median(ratios),
                    "pairs": len(ratios),
                    "paired_speedups": ratios,
                }
        rounds = [round(sample) for sample in samples[entrant.name]]
        print(f"  {entrant.case.name}, {entrant.name}: {rounds} µs", file=sys.stderr, flush=True)


def _check(team: list[_Entrant], plan: Plan) -> None:
    for entrant in team:
        with entrant.guarded():
            entrant.figures["peak_bytes"] = entrant.process.ask("save", str(entrant.folder / "result"))
            if plan.profile:
                entrant.figures["kernels"] = entrant.process.ask("kernels")
    if plain := next((x for x in team if x.name not in SEARCHING and not x.failed), None):
        with plain.guarded():
            plain.process.ask("save_reference", str(plain.folder / "reference"))
            exact = torch.load(plain.folder / "reference").double()
            for entrant in (x for x in team if not x.failed):
                difference = torch.load(entrant.folder / "result") - exact
                entrant.figures["error"] = float(difference.norm() / exact.norm())
    for entrant in team:
        entrant.process.close()


def _row(team: list[_Entrant]) -> Json:
    titles = [entrant.figures.pop("title") for entrant in team if "title" in entrant.figures]
    found = {entrant.name: entrant.figures for entrant in team}
    for name, figures in found.items():
        baseline = found.get("eager" if name in ("eager", "patched") else "compile", {})
        if "us" in figures and "us" in baseline:  # The host's speed drifts, so each round is compared by itself.
            rounds = zip(baseline["samples_us"], figures["samples_us"], strict=False)
            figures.setdefault("speedup", statistics.median(theirs / ours for theirs, ours in rounds))
        for ratio, of in [("memory_ratio", "peak_bytes"), ("error_ratio", "error")]:
            if figures.get(of) and baseline.get(of):
                figures[ratio] = figures[of] / baseline[of]
    return {"name": team[0].case.name, "model": titles[0] if titles else "", "contenders": found}
