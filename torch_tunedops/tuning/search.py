"""One search: sweep the candidates briefly, then retime the leaders in turns, at steady power."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from statistics import median_low

from torch_tunedops.arch import detect
from torch_tunedops.tuning import timing
from torch_tunedops.tuning.benchmarker import SMALLEST_GAIN, Benchmarker, dismiss
from torch_tunedops.tuning.cache import Entry
from torch_tunedops.tuning.contract import NATIVE, Approximate, Cautious, Config, Inconclusive, Task
from torch_tunedops.tuning.exclusion import exclusive
from torch_tunedops.tuning.progress import Progress, logger, spelled


@dataclass(frozen=True)
class Effort:
    """How much a search may spend. Times are in seconds, and leave out any wait for another search."""

    exploring: float  # Once a config works, no further one is compiled or swept later than this.
    sweep: float  # For each candidate.
    leaders: int  # How many are retimed, beside the untuned config and PyTorch.
    rounds: int  # Even, since each random order is followed by its mirror image.
    turn: float  # The longest that one config runs in one round.
    running: float  # For everything but compiling. Turns shrink to fit.
    waiting: float  # For another search to leave the GPU.


EFFORTS = {
    "quick": Effort(exploring=8.0, sweep=0.012, leaders=3, rounds=4, turn=0.12, running=1.6, waiting=45.0),
    "max": Effort(exploring=inf, sweep=0.04, leaders=4, rounds=6, turn=0.2, running=inf, waiting=600.0),
}
_HOPELESS = 2.0  # What the sweep finds this many times slower than our fastest is not retimed.
_CLEAR_LEAD = 1.15  # A sweep runs at a higher clock, which flatters one kernel against another by up to a tenth.
_REFINED = 2  # The leaders whose neighbours are tried.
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


def search(op: str, task: Task, untuned: Config | None, tune: str, proven: Collection[Config] = ()) -> Outcome:
    """Find the fastest config for `task`. A search that cannot finish has no entry; it does not raise.

    `proven` holds the winners for similar calls.
    """
    rejected: dict[Config, str] = {}
    entry = failure = None
    with Progress(op, spelled(task.key())) as progress:
        try:
            candidates = task.candidates(tune == "max")
            configs = _usable(task, [*([] if untuned is None else [untuned]), *candidates])
            variants = [config for config in candidates if config.is_native]
            if configs:
                with timing.on_device(task.device):
                    entry = _Search(task, tune, progress, rejected).run(configs, variants, proven)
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
        self._swept: dict[Config, float] = {}
        self._approximate = isinstance(task, Approximate)
        self._benchmarker = Benchmarker(task, progress, rejected)

    def run(self, configs: list[Config], variants: list[Config], proven: Collection[Config]) -> Entry | None:
        """Search `configs`, beside `NATIVE` and its `variants`. The first config is the one that runs untuned."""
        if detect(self._task.device).is_interpreter:
            # The interpreter's speed says nothing of a GPU's, so this only goes through the motions.
            for start in range(0, len(configs), 2):
                if times := self._benchmarker.once(
                    self._benchmarker.check(self._benchmarker.compile(configs[start : start + 2]))
                ):
                    return self._entry({config: first for config, (first,) in times.items()}, configs[0])
            return None
        tried = set(configs)
        self._explore(configs)
        pool = [config for config in _usable(self._task, self._task.refinements()) if config not in tried]
        while pool and not self._out_of_time():
            leaders = sorted(self._swept, key=self._swept.__getitem__)[:_REFINED]
            wave = dict.fromkeys(config for leader in leaders for config in pool if _adjacent(leader, config))
            if leaders and not wave:
                break
            self._explore(list(wave or pool))
            pool = [config for config in pool if wave and config not in wave]
        return self._decide(configs[0], variants, proven) if self._swept else None

    def _out_of_time(self) -> bool:
        return bool(self._swept) and time.monotonic() >= self._stop_exploring

    def _grace(self) -> float:
        """What is compiled has been paid for, so it gets time to be checked and swept even past the budget."""
        return max(self._stop_exploring, time.monotonic() + self._effort.running)

    def _explore(self, configs: Sequence[Config]) -> None:
        """Sweep more configs. If nothing works, go on to the configs that were passed over."""
        while configs:
            began = time.monotonic()
            compiled = self._benchmarker.compile(configs, self._stop_exploring)
            self._stop_running += time.monotonic() - began
            # The untuned config is timed whatever it spills, since it is what a winner has to beat.
            lean = [
                c for i, c in enumerate(compiled) if not self._benchmarker.spills_badly(c) or not (i or self._swept)
            ]
            for config in set(compiled) - set(lean):
                logger.debug("pruned %s: %s", config, self._benchmarker.compiled[config])
            with self._alone():
                right = self._benchmarker.check(lean, self._grace())
                self._swept |= self._benchmarker.sweep(right, self._effort.sweep, self._grace())
            configs = [] if self._swept else [config for config in configs if config not in self._rejected]

    def _decide(self, untuned: Config, variants: list[Config], proven: Collection[Config]) -> Entry | None:
        effort, configs = self._effort, self._leaders(untuned)
        with self._alone():
            theirs = self._benchmarker.sweep([NATIVE, *variants], effort.sweep)
            native = min(theirs, key=theirs.__getitem__, default=NATIVE)
            swept = self._swept | theirs
            clear = self._clear_winner([untuned, *proven]) if self._tune == "quick" else None
            if clear is not None:
                configs = [clear]
            if theirs.get(native, inf) <= (_HOPELESS if clear is None else _CLEAR_LEAD) * min(self._swept.values()):
                configs.append(native)
                del theirs[native]  # Unless it is retimed, it has failed.
            times = {config: self._swept[config] for config in configs[:1]}
            if len(configs) > 1:
                fitting = (self._stop_running - time.monotonic()) / (effort.rounds * len(configs))
                turn = min(effort.turn, max(fitting, effort.turn / 3))
                turn = _SETTLING_TURN if self._approximate else turn
                favourite = min(configs, key=swept.__getitem__) if self._tune == "quick" else None
                rounds = self._benchmarker.retime(configs, effort.rounds, turn, favourite)
                # Another process on the GPU can only lengthen a round, so the slower half of them is left out.
                times = {config: median_low(seconds) for config, seconds in rounds.items()}
        return self._entry(times | ({native: theirs[native]} if native in theirs else {}), untuned, native)

    def _clear_winner(self, expected: list[Config]) -> Config | None:
        """Return an expected config that is level with its own kernel's best, and far ahead of every other kernel."""
        lead = _SETTLING_GAIN if self._approximate else _CLEAR_LEAD
        for config in (config for config in expected if config in self._swept):
            needed = {x: 1 / SMALLEST_GAIN if x.implementation == config.implementation else lead for x in self._swept}
            if all(self._swept[x] >= ratio * self._swept[config] for x, ratio in needed.items()):
                return config
        return None

    def _leaders(self, untuned: Config) -> list[Config]:
        ranked = sorted(self._swept, key=self._swept.__getitem__)
        fastest = self._swept[ranked[0]]
        found = [untuned, *[config for config in ranked if config != untuned][: self._effort.leaders]]
        if self._approximate:  # A sweep is too brief to compare precisions, so each implementation's best is retimed.
            firsts = {config.implementation: config for config in reversed(ranked)}.values()
            found += [config for config in firsts if self._swept[config] <= _SETTLING_GAIN * fastest]
        return [config for config in dict.fromkeys(found) if self._swept.get(config, inf) <= _HOPELESS * fastest]

    def _entry(self, times: dict[Config, float], untuned: Config, native: Config = NATIVE) -> Entry | None:
        ours = [config for config in times if not config.is_native]
        if not ours:
            return None
        best = min(ours, key=lambda config: times[config] * (1 if config == untuned else SMALLEST_GAIN))
        to_beat = times.get(native, inf)
        if native in times and isinstance(self._task, Cautious):
            to_beat -= self._task.lead_needed(to_beat)
        micros = {config: round(1e6 * seconds, 3) for config, seconds in (self._swept | times).items()}
        native_wins = to_beat < times[best]
        return Entry(best, self._tune, micros[best], micros.get(native), native_wins, micros.get(untuned), native)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        asked = time.monotonic()
        with exclusive(self._task.device, self._effort.waiting):
            waited = time.monotonic() - asked
            self._stop_exploring += waited
            self._stop_running += waited
            yield
