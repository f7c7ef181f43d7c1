"""One search: sweep coarsely, refine around the leaders, then re-time the finalists at steady power."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf

from torch_tunedops.arch import detect
from torch_tunedops.tuning import timing, verdict
from torch_tunedops.tuning.cache import Entry
from torch_tunedops.tuning.contest import Contest, dismiss
from torch_tunedops.tuning.contract import NATIVE, Approximate, Cautious, Config, Inconclusive, Task
from torch_tunedops.tuning.exclusion import exclusive
from torch_tunedops.tuning.progress import Progress, logger


@dataclass(frozen=True)
class Effort:
    """How much a search may spend. Times are in seconds, and leave out any wait for another search."""

    exploring: float  # Once a config works, no further one is compiled or swept later than this.
    coarse: float  # For each candidate.
    challengers: int
    rounds: int  # Even, since each random order is followed by its mirror image.
    turn: float  # The longest that one finalist runs in one round.
    running: float  # For everything but compiling and a play-off. Turns shrink to fit.
    waiting: float  # For another search to leave the GPU.


EFFORTS = {
    "quick": Effort(exploring=8.0, coarse=0.012, challengers=2, rounds=4, turn=0.12, running=1.6, waiting=45.0),
    "max": Effort(exploring=inf, coarse=0.04, challengers=3, rounds=6, turn=0.2, running=inf, waiting=600.0),
}
_HOPELESS = 2.0  # A contender that is this many times slower than our fastest is not timed again.
_CLOSE = 1.15  # Nor does one that trails by more than this challenge in the final, unless it has led a sweep.
_LEADERS = 2
_SEMIFINALISTS = 7
# Kernels of lower precision gain mostly by drawing less power, which shows only once the clocks have followed.
_SETTLING_TURN = 0.4  # Seconds.
_SETTLING_GAIN = 1.25  # By up to this much, a sweep may put such a kernel too far behind.


@dataclass(frozen=True)
class Outcome:
    """The winner, if there is one, why each rejected config must not be run, and what cut the search short."""

    entry: Entry | None
    rejected: dict[Config, str]
    failure: str | None
    inconclusive: bool = False


def search(op: str, task: Task, incumbent: Config | None, tune: str) -> Outcome:
    """Find the fastest config for `task`. A search that cannot finish has no entry; it does not raise."""
    rejected: dict[Config, str] = {}
    entry = failure = None
    with Progress(op, ", ".join(f"{name}={value}" for name, value in task.key().items())) as progress:
        try:
            candidates = task.candidates(tune == "max")
            configs = _usable(task, [*([] if incumbent is None else [incumbent]), *candidates])
            variants = [config for config in candidates if config.is_native]
            if configs:
                with timing.on_device(task.device):
                    entry = _Search(task, tune, progress, rejected).run(configs, variants)
            progress.outcome = "no candidate works" if entry is None else str(entry)
        except Inconclusive as error:
            progress.outcome = f"left to a later call ({dismiss(error)})"
            return Outcome(None, rejected, None, inconclusive=True)
        except Exception as error:
            failure = dismiss(error)
            progress.outcome = f"gave up ({failure})"
    return Outcome(entry, rejected, failure)


def _usable(task: Task, configs: Iterable[Config]) -> list[Config]:
    return [config for config in dict.fromkeys(configs) if not config.is_native and task.accepts(config)]


def _adjacent(a: Config, b: Config) -> bool:
    ours, theirs = a.as_dict(), b.as_dict()
    differences = sum(ours.get(name) != theirs.get(name) for name in ours.keys() | theirs.keys())
    return a.implementation == b.implementation and differences == 1


class _Search:
    def __init__(self, task: Task, tune: str, progress: Progress, rejected: dict[Config, str]) -> None:
        self._task, self._tune, self._effort, self._rejected = task, tune, EFFORTS[tune], rejected
        self._stop_exploring = time.monotonic() + self._effort.exploring
        self._stop_running = time.monotonic() + self._effort.running
        self._coarse: dict[Config, float] = {}
        self._native = NATIVE
        self._contest = Contest(task, progress, rejected)

    def run(self, configs: list[Config], variants: list[Config]) -> Entry | None:
        """Search `configs`, beside `NATIVE` and its `variants`. The first config that works is the incumbent."""
        if detect(self._task.device).is_interpreter:
            # The interpreter's speed says nothing of a GPU's, so this only goes through the motions.
            for start in range(0, len(configs), 2):
                if times := self._contest.once(self._contest.check(self._contest.compile(configs[start : start + 2]))):
                    return self._entry(times, next(iter(times)), configs[0])
            return None
        tried = set(configs)
        self._explore(configs)
        pool = [config for config in _usable(self._task, self._task.refinements()) if config not in tried]
        while pool and not self._out_of_time():
            leaders = sorted(self._coarse, key=self._coarse.__getitem__)[:_LEADERS]
            wave = dict.fromkeys(config for leader in leaders for config in pool if _adjacent(leader, config))
            if leaders and not wave:
                break
            self._explore(list(wave or pool))
            pool = [config for config in pool if wave and config not in wave]
        return self._decide(configs[0], variants) if self._coarse else None

    def _out_of_time(self) -> bool:
        return bool(self._coarse) and time.monotonic() >= self._stop_exploring

    def _grace(self) -> float:
        """What is compiled has been paid for, so it gets time to be checked and swept even past the budget."""
        return max(self._stop_exploring, time.monotonic() + self._effort.running)

    def _explore(self, configs: Sequence[Config]) -> None:
        """Add to the coarse times. If nothing works, go on to the configs that were passed over."""
        while configs:
            began = time.monotonic()
            compiled = self._contest.compile(configs, self._stop_exploring)
            self._stop_running += time.monotonic() - began
            # The incumbent is timed whatever it spills, since it is what a winner has to beat.
            lean = [c for i, c in enumerate(compiled) if not self._contest.spills_badly(c) or not (i or self._coarse)]
            for config in set(compiled) - set(lean):
                logger.debug("pruned %s: %s", config, self._contest.compiled[config])
            with self._alone():
                right = self._contest.check(lean, self._grace())
                self._coarse |= self._contest.sweep(right, self._effort.coarse, self._grace())
            configs = [] if self._coarse else [config for config in configs if config not in self._rejected]

    def _decide(self, untuned: Config, variants: list[Config]) -> Entry | None:
        effort, ranked = self._effort, sorted(self._coarse, key=self._coarse.__getitem__)
        cutoff = _HOPELESS * self._coarse[ranked[0]]
        incumbent = next(config for config, seconds in self._coarse.items() if seconds <= cutoff)
        others = [config for config in ranked if config != incumbent and self._coarse[config] <= cutoff]
        others = list(dict.fromkeys([*self._unsettled(self._coarse, incumbent), *others]))
        with self._alone():
            # Times from different sweeps do not compare well, so the best of them all meet in one more.
            swept = self._sweep_with_pytorch([incumbent, *others[:_SEMIFINALISTS]], variants)
            self._coarse |= swept
            native = self._native
            ours = sorted(swept.keys() - {native}, key=lambda config: (swept[config], ranked.index(config)))
            if not ours:
                return None
            close = [config for config in ours if swept[config] <= _CLOSE * swept[ours[0]]]
            # Either sweep may have been disturbed, so the leaders of both are sure of a place.
            sure = dict.fromkeys([ours[0], ranked[0], *self._unsettled(swept, incumbent)])
            challengers = [config for config in sure if config != incumbent and config in swept]
            room = max(0, effort.challengers - len(challengers))
            challengers += [config for config in close if config != incumbent and config not in sure][:room]
            finalists = [*([incumbent] if incumbent in swept else []), *challengers]
            if swept.get(native, inf) <= _HOPELESS * swept[ours[0]]:
                finalists.append(native)
            if len(finalists) == 1:
                return self._entry({}, finalists[0], untuned)
            fitting = (self._stop_running - time.monotonic()) / (effort.rounds * len(finalists))
            times = self._final(finalists, min(effort.turn, max(fitting, effort.turn / 3)))
            best = self._winner(times)
            if native in finalists and native not in times:
                del self._coarse[native]
            return self._entry(times, best, untuned)

    def _unsettled(self, swept: dict[Config, float], incumbent: Config) -> list[Config]:
        """A sweep is too brief to compare precisions. Name the best config of each other kernel that may yet win."""
        if not isinstance(self._task, Approximate):
            return []
        ours = sorted((config for config in swept if not config.is_native), key=swept.__getitem__)
        firsts: dict[str, Config] = {}
        for config in ours:
            if config.implementation != incumbent.implementation and swept[config] <= _SETTLING_GAIN * swept[ours[0]]:
                firsts.setdefault(config.implementation, config)
        return list(firsts.values())

    def _final(self, configs: list[Config], turn: float) -> dict[Config, list[float]]:
        turn = _SETTLING_TURN if isinstance(self._task, Approximate) else turn
        return self._contest.final(configs, self._effort.rounds, turn)

    def _sweep_with_pytorch(self, ours: list[Config], variants: list[Config]) -> dict[Config, float]:
        """Of PyTorch's ways to run the call, keep only the fastest."""
        swept = self._contest.sweep([*ours, NATIVE, *variants], self._effort.coarse)
        self._native = min([NATIVE, *variants], key=lambda config: swept.get(config, inf))
        return {config: seconds for config, seconds in swept.items() if config == self._native or not config.is_native}

    def _winner(self, times: dict[Config, list[float]]) -> Config | None:
        """A play-off's rounds replace those in `times` that were more disturbed. What fails in it leaves `times`."""
        incumbent = next((config for config in times if not config.is_native), None)
        if incumbent is None:
            return None
        best = verdict.winner(times, incumbent)
        if (rival := verdict.rival(times, best)) is None:
            return best
        # A gain that the noise hid gets a second hearing, in longer turns.
        players = [best, rival]
        if self._pytorch_beats({config: verdict.typical(samples) for config, samples in times.items()}, best):
            players.append(self._native)  # Or only ours would gain from a GPU that has since become idle.
        play_off = self._final(players, self._effort.turn)
        pooled = [times[config] + play_off.get(config, []) for config in (rival, best)]
        for config in players:
            if config in play_off:
                times[config] = min(times[config], play_off[config], key=verdict.typical)
            else:
                del times[config]
        if best not in times or rival not in times:
            return self._winner(times)
        return rival if verdict.disjoint(play_off[rival], play_off[best]) or verdict.leads(*pooled) else best

    def _entry(self, times: dict[Config, list[float]], best: Config | None, untuned: Config) -> Entry | None:
        if best is None:
            return None
        seconds = self._coarse | {config: verdict.typical(samples) for config, samples in times.items()}
        micros = {config: round(1e6 * value, 3) for config, value in seconds.items()}
        native, native_wins = self._native, self._pytorch_beats(seconds, best)
        return Entry(best, self._tune, micros[best], micros.get(native), native_wins, micros.get(untuned), native)

    def _pytorch_beats(self, seconds: dict[Config, float], ours: Config) -> bool:
        if (to_beat := seconds.get(self._native)) is None:
            return False
        lead = self._task.lead_needed(to_beat) if isinstance(self._task, Cautious) else 0.0
        return to_beat - lead < seconds[ours]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        asked = time.monotonic()
        with exclusive(self._task.device, self._effort.waiting):
            waited = time.monotonic() - asked
            self._stop_exploring += waited
            self._stop_running += waited
            yield
