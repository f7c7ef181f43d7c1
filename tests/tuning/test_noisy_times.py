"""Who wins a search when clocks drift or settle, or another process shares the GPU."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch

from tests.tuning.fake_op import A, B, C, FakeStopwatch, FakeTask
from torch_tunedops._settings import settings
from torch_tunedops.tuning import contest, search, timing, verdict
from torch_tunedops.tuning.contract import NATIVE, Config

DRIFTS = {
    "slowing": lambda tick: 1 + 0.2 * min(tick, 24) / 24,
    "speeding": lambda tick: 1.2 - 0.2 * min(tick, 24) / 24,
    "step": lambda tick: 1.2 if tick < 15 else 1.0,
    "wave": lambda tick: 1.1 + 0.1 * math.sin(tick / 3),
}


@pytest.mark.parametrize("drift", DRIFTS)
@pytest.mark.parametrize(("challenger", "expected"), [(100, A), (65, B)])
def test_a_drifting_clock_neither_makes_nor_hides_a_winner(op, monkeypatch, drift, challenger, expected):
    class Drifting(FakeStopwatch):
        def sample(self, settle, measure):
            return self.run() * DRIFTS[drift](next(ticks))

    seeds = itertools.count()
    monkeypatch.setattr(contest, "random", SimpleNamespace(Random=lambda: random.Random(next(seeds))))
    monkeypatch.setattr(timing, "stopwatch", Drifting)
    op.microseconds = {A: 100, B: challenger, C: 100, NATIVE: 150}
    for version in range(25):
        ticks = itertools.count()
        op.fingerprint = str(version)
        op.dispatcher.forget()
        assert op.choice() == (expected, "search")


@pytest.mark.parametrize(("noise", "challenger", "least", "most"), [(0.2, 1.0, 0, 10), (0.02, 0.95, 980, 1000)])
def test_random_noise_rarely_decides(noise, challenger, least, most):
    generator = random.Random(0)
    replaced = 0
    for _ in range(1000):
        speeds = {A: 1.0, B: challenger, C: 1.0, NATIVE: 1.0}
        times = {config: [t * generator.uniform(1, 1 + noise) for _ in range(4)] for config, t in speeds.items()}
        replaced += verdict.winner(times, A) != A
    assert least <= replaced <= most


@pytest.mark.parametrize(("ratio", "expected"), [(0.97, A), (0.9, B)])
def test_the_incumbent_stays_unless_the_ranges_are_disjoint(ratio, expected):
    rounds = [1.0, 1.02, 1.04, 1.06]
    assert verdict.winner({A: rounds, B: [ratio * t for t in rounds]}, A) == expected


def test_a_gain_that_one_bad_round_hides_wins_the_play_off(op, monkeypatch):
    class Disturbed(FakeStopwatch):
        def sample(self, settle, measure):
            seconds = self.run()
            if measure > 0.015 and op.seen("time")[-1] == B and not disturbed:
                disturbed.append(B)
                return 1.2 * seconds
            return seconds

    disturbed = []
    monkeypatch.setattr(timing, "stopwatch", Disturbed)
    op.microseconds = {A: 100, B: 95, NATIVE: 150}
    assert op.choice() == (B, "search")
    assert disturbed


@pytest.mark.parametrize(
    ("incumbent", "challenger"),
    [
        ([4362, 4901, 4309, 4231, 4443, 4504, 4683, 4735], [6352, 4434, 3674, 3926, 3499, 5611, 3461, 3616]),
        ([4592, 11971, 5157, 5178, 4818, 4562, 5916, 4890], [3848, 3940, 4239, 4178, 9937, 3713, 3461, 3434]),
        ([6576, 9227, 14224, 8209, 10754, 6080, 7274, 6826], [4247, 6903, 10812, 6785, 6373, 4724, 5358, 8423]),
        ([4189, 4430, 4791, 4051, 4533, 4591, 4653, 4961], [3681, 3856, 3847, 3487, 3450, 5270, 3421, 4244]),
    ],
)
def test_a_clear_gain_shows_in_rounds_from_a_shared_gpu(incumbent, challenger):
    """Exact and fp8 attention on an H200, in microseconds, while another process ran products in bursts."""
    assert verdict.leads(challenger, incumbent)
    assert not verdict.leads(incumbent, challenger)


@pytest.mark.parametrize(("challenger", "least", "most"), [(100, 0, 20), (80, 950, 1000)])
def test_on_a_shared_gpu_a_gain_is_found_and_none_is_made_up(op, monkeypatch, challenger, least, most):
    class Shared(FakeStopwatch):
        def sample(self, settle, measure):
            busy = measure > 0.015 and generator.random() < 0.25  # A sweep's samples are too short to be hit often.
            return self.run() * generator.uniform(1, 2.3 if busy else 1.05)

    generator = random.Random(0)
    monkeypatch.setattr(contest, "random", SimpleNamespace(Random=lambda: generator))
    monkeypatch.setattr(timing, "stopwatch", Shared)
    op.microseconds = {A: 100, B: challenger, NATIVE: 135}
    task = op.dispatcher.describe(torch.zeros(4))
    winners = [search.search("fake", task, A, "quick").entry.config for _ in range(1000)]
    assert least <= winners.count(B) <= most


def test_two_disturbed_rounds_do_not_hand_the_call_to_pytorch(op, monkeypatch):
    class Disturbed(FakeStopwatch):
        def sample(self, settle, measure):
            seconds = self.run()
            return 2 * seconds if measure > 0.015 and op.seen("time")[-1] == A and next(rounds) < 2 else seconds

    rounds = itertools.count()
    monkeypatch.setattr(timing, "stopwatch", Disturbed)
    op.microseconds = {A: 100, NATIVE: 120}
    assert op.choice() == (A, "search")


@pytest.mark.parametrize("first", range(8))
@pytest.mark.parametrize("samples", [1, 2])
def test_one_disturbance_never_gives_the_win_to_a_slower_challenger(op, monkeypatch, first, samples):
    """Another process takes the GPU for one or two of the best config's samples, wherever in the search they fall."""

    class Disturbed(FakeStopwatch):
        def sample(self, settle, measure):
            seconds = self.run()
            hit = op.seen("time")[-1] == B and 0 <= next(ticks) - first < samples
            return 1.45 * seconds if hit else seconds

    ticks = itertools.count()
    monkeypatch.setattr(timing, "stopwatch", Disturbed)
    op.microseconds = {A: 100, B: 76, C: 86, NATIVE: 130}
    assert op.choice() == (B, "search")


@pytest.mark.parametrize(("failing", "expected"), [({B}, C), ({C}, B), ({B, C}, A)])
def test_a_config_that_fails_in_the_play_off_never_wins(op, monkeypatch, failing, expected):
    finals = iter([{A: 4 * [100], B: [70, 70, 70, 101], C: 4 * [78]}, {x: 4 * [70] for x in {B, C} - failing}])
    monkeypatch.setattr(contest.Contest, "final", lambda *args: next(finals))
    monkeypatch.setattr(verdict, "winner", lambda times, incumbent: C if C in times else list(times)[-1])
    entry = search.search("fake", op.describe(torch.zeros(4)), A, "quick").entry
    assert entry.config == expected and next(finals, None) is None


@pytest.mark.parametrize(
    ("final", "idle", "expected"),
    [
        ({A: [100, 145, 145, 145], B: 4 * [105], NATIVE: 4 * [115]}, {A: 100, B: 105, NATIVE: 115}, A),
        ({A: [140, 138, 143, 141], B: [136, 134, 139, 137], NATIVE: 4 * [112]}, {A: 100, B: 97, NATIVE: 80}, NATIVE),
        ({A: [140, 138, 143, 141], B: [136, 134, 139, 137], NATIVE: 4 * [50]}, {A: 100, B: 97}, B),
    ],
    ids=["ours was disturbed", "all were disturbed", "PyTorch fails in the play-off"],
)
def test_ours_and_pytorch_are_compared_alike_after_a_play_off(op, monkeypatch, final, idle, expected):
    finals = iter([final])

    def timed(self, configs, *args):
        return next(finals, None) or {config: 4 * [idle[config]] for config in configs if config in idle}

    monkeypatch.setattr(contest.Contest, "final", timed)
    assert op.choice() == (expected, "search")


def test_a_play_off_spends_no_time_on_a_pytorch_that_has_lost(op, monkeypatch):
    finals = []

    def timed(self, configs, *args):
        finals.append(set(configs))
        return {config: {A: [99, 100, 100, 101], B: [96, 96, 97, 104], NATIVE: 4 * [105]}[config] for config in configs}

    op.microseconds = {A: 100, B: 97, NATIVE: 105}
    monkeypatch.setattr(contest.Contest, "final", timed)
    assert op.choice()[0] != NATIVE and finals == [{A, B, NATIVE}, {A, B}]


def settle_to(op, monkeypatch, config, microseconds):
    """Let the task round, and give `config` this time once its clock has settled."""

    class Settling(FakeStopwatch):
        def sample(self, settle, measure):
            seconds = self.run()
            return 1e-6 * microseconds if op.seen("time")[-1] == config and settle >= 0.2 else seconds

    monkeypatch.setattr(timing, "stopwatch", Settling)
    monkeypatch.setattr(FakeTask, "without_rounding", lambda self: None, raising=False)


@pytest.mark.parametrize("tune", ["quick", "max"])
@pytest.mark.parametrize(("settled", "wins"), [(88, True), (97, True), (106, False)])
def test_a_rounding_kernel_is_judged_at_the_clock_that_it_can_keep(op, monkeypatch, tune, settled, wins):
    """It draws less power. At a neighbour's clock it trails every exact config, and another rounding kernel."""
    frugal = Config.of("frugal")
    op.microseconds = {Config.of("kernel", block=block): 99.8 + block / 5 for block in range(1, 10)} | {NATIVE: 120}
    op.microseconds |= {Config.of("rounding", stages=2): 104, Config.of("rounding", stages=3): 105, frugal: 118}
    settle_to(op, monkeypatch, frugal, settled)
    with settings(tune=tune):
        assert op.choice() == (frugal if wins else A, "search")


@pytest.mark.parametrize(("exact", "settled"), [(88, 109), (100, 90)])
def test_many_kernels_crowd_neither_the_leader_nor_each_other_out_of_the_final(op, monkeypatch, exact, settled):
    frugal = Config.of("frugal")
    op.microseconds = {
        A: 100,
        B: exact,
        Config.of("portable"): 104,
        Config.of("rounding"): 107,
        frugal: 109,
        NATIVE: 95,
    }
    settle_to(op, monkeypatch, frugal, settled)
    assert op.choice() == (B if exact < settled else frugal, "search")


def test_the_first_configs_gain_nothing_from_a_rested_gpu(op, monkeypatch):
    """The clock falls by a quarter over the first 150 ms of work, and the best config is the last to be swept."""

    class Throttling(FakeStopwatch):
        def sample(self, settle, measure):
            busy.append(settle + measure)
            return self.run() * (1 + 0.33 * min(sum(busy) / 0.15, 1))

    busy = []
    monkeypatch.setattr(timing, "stopwatch", Throttling)
    configs = [Config.of("kernel", block=block) for block in range(1, 17)]
    op.microseconds = dict.fromkeys(configs, 100) | {configs[-1]: 88, NATIVE: 150}
    assert op.choice() == (configs[-1], "search")
