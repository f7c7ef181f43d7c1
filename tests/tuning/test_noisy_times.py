"""Who wins a search when clocks drift or settle, or another process shares the GPU."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch

from tests.tuning.fake_op import A, B, C, FakeStopwatch, FakeTask
from torch_tunedops._settings import settings
from torch_tunedops.tuning import benchmarker, search, timing
from torch_tunedops.tuning.contract import NATIVE, Config

DRIFTS = {
    "slowing": lambda tick: 1 + 0.2 * min(tick, 24) / 24,
    "speeding": lambda tick: 1.2 - 0.2 * min(tick, 24) / 24,
    "step": lambda tick: 1.2 if tick < 15 else 1.0,
    "wave": lambda tick: 1.1 + 0.1 * math.sin(tick / 3),
}


@pytest.mark.parametrize("drift", DRIFTS)
@pytest.mark.parametrize(("challenger", "expected"), [(115, A), (85, B)])
def test_a_drifting_clock_does_not_hide_the_faster_config(op, monkeypatch, drift, challenger, expected):
    class Drifting(FakeStopwatch):
        def sample(self, settle, measure):
            return self.run() * DRIFTS[drift](next(ticks))

    seeds = itertools.count()
    monkeypatch.setattr(benchmarker, "random", SimpleNamespace(Random=lambda: random.Random(next(seeds))))
    monkeypatch.setattr(timing, "stopwatch", Drifting)
    op.microseconds = {A: 100, B: challenger, C: 115, NATIVE: 150}
    for version in range(25):
        ticks = itertools.count()
        op.fingerprint = str(version)
        op.dispatcher.forget()
        assert op.choice() == (expected, "search")


@pytest.mark.parametrize(
    ("untuned", "faster"),
    [
        ([4362, 4901, 4309, 4231, 4443, 4504, 4683, 4735], [6352, 4434, 3674, 3926, 3499, 5611, 3461, 3616]),
        ([4592, 11971, 5157, 5178, 4818, 4562, 5916, 4890], [3848, 3940, 4239, 4178, 9937, 3713, 3461, 3434]),
        ([6576, 9227, 14224, 8209, 10754, 6080, 7274, 6826], [4247, 6903, 10812, 6785, 6373, 4724, 5358, 8423]),
        ([4189, 4430, 4791, 4051, 4533, 4591, 4653, 4961], [3681, 3856, 3847, 3487, 3450, 5270, 3421, 4244]),
        ([100] * 8, [95, 95, 114, 95] * 2),
    ],
)
@pytest.mark.parametrize("rounds", [slice(4), slice(4, None)], ids=["first", "last"])
def test_a_clear_gain_shows_in_rounds_from_a_shared_gpu(op, monkeypatch, untuned, faster, rounds):
    """All but the last are exact and fp8 attention on an H200, while another process ran products in bursts."""
    monkeypatch.setattr(benchmarker.Benchmarker, "retime", lambda *args: {A: untuned[rounds], B: faster[rounds]})
    assert op.choice() == (B, "search")


@pytest.mark.parametrize(("challenger", "least", "most"), [(120, 0, 50), (80, 950, 1000)])
def test_on_a_shared_gpu_the_faster_config_wins(op, monkeypatch, challenger, least, most):
    class Shared(FakeStopwatch):
        def sample(self, settle, measure):
            busy = measure > 0.015 and generator.random() < 0.25  # A sweep's samples are too short to be hit often.
            return self.run() * generator.uniform(1, 2.3 if busy else 1.05)

    generator = random.Random(0)
    monkeypatch.setattr(benchmarker, "random", SimpleNamespace(Random=lambda: generator))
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
def test_many_kernels_crowd_neither_the_leader_nor_each_other_out_of_the_retiming(op, monkeypatch, exact, settled):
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


@pytest.mark.parametrize(
    ("times", "tune", "retimed"),
    [
        ({B: 99.5, C: 102, NATIVE: 120}, "quick", []),
        ({B: 99.5, C: 102, NATIVE: 110}, "quick", [A, NATIVE]),
        ({B: 97, NATIVE: 120}, "quick", [A, B, NATIVE]),
        ({Config.of("other"): 110, NATIVE: 120}, "quick", [A, Config.of("other"), NATIVE]),
        ({B: 102, NATIVE: 120}, "max", [A, B, NATIVE]),
    ],
)
def test_a_sweep_that_confirms_the_table_ends_a_quick_search(op, retimings, times, tune, retimed):
    op.microseconds = {A: 100} | times
    with settings(tune=tune):
        op()
    assert retimings == [retimed] * bool(retimed)


def test_a_neighbours_winner_needs_only_to_be_confirmed(op, retimings):
    op.microseconds = {A: 100, B: 90, C: 95, NATIVE: 120}
    assert [op.choice(length) for length in (8, 32)] == [(B, "search")] * 2 and len(retimings) == 1
    assert op.choice(1000) == (B, "search") and len(retimings) == 2
    op.microseconds[C] = 80
    assert op.choice(16) == (C, "search")


@pytest.fixture
def retimings(monkeypatch):
    found, retime = [], benchmarker.Benchmarker.retime

    def noted(self, configs, *args):
        found.append(list(configs))
        return retime(self, configs, *args)

    monkeypatch.setattr(benchmarker.Benchmarker, "retime", noted)
    return found


@pytest.mark.parametrize(
    ("settled", "tune", "turns", "winner"),
    [(100, "quick", 2, A), (105.5, "quick", 2, NATIVE), (110, "quick", 4, NATIVE), (100, "max", 6, A)],
)
def test_two_rounds_that_confirm_the_sweep_end_a_quick_search(op, monkeypatch, settled, tune, turns, winner):
    class Settling(FakeStopwatch):
        def sample(self, settle, measure):
            seconds = self.run()
            if op.seen("time")[-1] != A or measure < 0.03:
                return seconds
            taken.append(measure)
            return 1e-6 * settled

    taken = []
    monkeypatch.setattr(timing, "stopwatch", Settling)
    op.microseconds = {A: 100, NATIVE: 105}
    with settings(tune=tune):
        assert (op.choice()[0], len(taken)) == (winner, turns)
