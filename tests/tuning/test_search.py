import dataclasses
import gc
import itertools
import json
import math
import random
import threading
from types import SimpleNamespace

import pytest
import torch

from tests.tuning.fake_op import A, B, C, FakeStopwatch, FakeTask
from torch_tunedops._settings import settings
from torch_tunedops.arch import detection
from torch_tunedops.tuning import choices, contest, search, timing, verdict
from torch_tunedops.tuning.contract import NATIVE, Config, Resources


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_the_fastest_candidate_is_rejected_if_wrong(op):
    op.half_written = {B}
    assert op.choice() == (C, "search")
    assert B not in op.seen("time")
    op.dispatcher.forget()
    assert op.choice() == (C, "cache")


def test_a_default_that_proved_wrong_is_never_run(op, cache_dir):
    op.half_written = {A, B, C}
    with pytest.warns(RuntimeWarning, match="WrongAnswer"):
        assert op.choice() == (NATIVE, "fallback")
    assert not list(cache_dir.rglob("*.json"))


@pytest.mark.parametrize("step", ["compile", "check", "time"])
def test_a_failing_candidate_only_loses(op, step):
    op.hooks[step, B] = RuntimeError
    assert op.choice() == (C, "search")


@pytest.mark.parametrize(("failing", "expected"), [(B, C), (NATIVE, B)])
def test_a_finalist_that_fails_late_only_loses(op, failing, expected):
    def fail_late():
        if op.seen("time").count(failing) > 3:
            raise RuntimeError

    op.microseconds[failing] = 50 if failing == B else 10
    op.hooks["time", failing] = fail_late
    assert op.choice() == (expected, "search")


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_pytorch_loses_if_it_raises(op, error):
    op.microseconds[NATIVE] = 1
    op.hooks["time", NATIVE] = error
    assert op.choice() == (B, "search")


@pytest.mark.parametrize(("variant_time", "expected"), [(20, "variant"), (45, "plain"), (None, "plain")])
def test_the_fastest_of_pytorchs_ways_stands_for_it(op, variant_time, expected):
    variant = Config.of("native", epilogue="library")
    op.microseconds |= {NATIVE: 40, variant: variant_time or 1}
    if variant_time is None:
        op.hooks["time", variant] = RuntimeError
    winner = variant if expected == "variant" else NATIVE
    assert op.choice() == (winner, "search")
    op.dispatcher.forget()
    assert op.choice() == (winner, "cache")
    with settings(native="never"):
        assert op.choice() == (B, "cache")


@pytest.mark.parametrize(("native", "expected"), [(49, NATIVE), (52, NATIVE), (56, B)])
def test_a_cautious_op_leaves_pytorch_a_near_tie(op, monkeypatch, native, expected):
    monkeypatch.setattr(FakeTask, "lead_needed", lambda self, seconds: 0.1 * seconds, raising=False)
    op.microseconds[NATIVE] = native
    assert op.choice() == (expected, "search")


def test_the_first_usable_row_is_the_incumbent_and_keeps_a_tie(op, ship_table):
    ship_table(NATIVE, Config("retired"), C, A)
    op.microseconds = {A: 100, B: 99.5, C: 100, NATIVE: 100}
    assert op.choice() == (C, "search")


@pytest.mark.parametrize("step", ["trial", "check", "time"])
def test_without_memory_the_table_serves_and_the_search_is_not_retried(op, ship_table, cache_dir, no_collector, step):
    ship_table(C)
    op.hooks[step, None if step == "trial" else B] = torch.OutOfMemoryError
    with pytest.warns(RuntimeWarning, match="OutOfMemoryError") as warned:
        assert op.choice() == op.choice() == op.choice(7) == (C, "table")
    assert len(warned) == 1
    assert op.searches == 1
    assert not list(cache_dir.rglob("*.json"))
    assert all(tensor() is None for tensor in op.tensors)


@pytest.mark.parametrize("failure", [None, ("compile", B), ("check", B), ("time", B), ("time", NATIVE)])
def test_no_tensor_is_kept(op, no_collector, caplog, failure):
    caplog.set_level("DEBUG", "torch_tunedops")
    op.hooks[failure] = RuntimeError
    assert op().source == "search"
    assert [tensor() for tensor in op.tensors] == [None]


def test_a_dismissed_error_keeps_no_frames():
    with pytest.raises(ValueError, match="no") as caught:
        raise ValueError("no")
    contest.dismiss(caught.value)
    assert caught.value.__traceback__ is None


def test_the_global_generators_are_left_alone(op):
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    assert op().source == "search"
    assert random.getstate() == python_state
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_an_interrupted_search_starts_again(op):
    op.hooks["check"] = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        op()
    op.hooks.clear()
    assert op.choice() == (B, "search")


def test_a_trial_may_call_a_tuned_op(op):
    inner = []
    op.hooks["trial"] = lambda: inner.append(op.choice(100))
    assert op.choice() == (B, "search")
    assert inner == [(A, "default")]
    op.hooks.clear()
    assert op.choice(100) == (B, "search")


def test_candidates_compile_side_by_side(op, monkeypatch):
    monkeypatch.setattr(contest, "usable_cpus", lambda: 3)
    op.hooks["compile"] = threading.Barrier(3, timeout=30).wait
    assert op.choice() == (B, "search")


@pytest.mark.parametrize(
    ("failure", "compiled"), [(None, [A]), (("compile", A), [A, B]), (("check", A), [A, B])], ids=str
)
def test_past_its_budget_quick_compiles_only_until_something_works(op, monkeypatch, failure, compiled):
    monkeypatch.setattr(contest, "usable_cpus", lambda: 1)
    monkeypatch.setitem(search.EFFORTS, "quick", dataclasses.replace(search.EFFORTS["quick"], exploring=0))
    op.hooks[failure] = RuntimeError
    with settings(native="never"):
        assert op.choice() == (compiled[-1], "search")
    assert op.seen("compile") == compiled


def test_the_interpreter_times_two_candidates_once_and_never_picks_pytorch(op, monkeypatch):
    monkeypatch.setattr(detection, "_INTERPRETING", True)
    op.defaults = [NATIVE, A]
    with settings(tune="off"):
        assert op.choice() == (A, "default")
    assert op.choice() in [(A, "search"), (B, "search")]
    assert op.seen("check") == op.seen("time") == [A, B]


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


def test_what_overflows_shared_memory_is_never_run(op, monkeypatch):
    arch = dataclasses.replace(detection.detect(torch.device("cpu")), shared_memory=1000)
    monkeypatch.setattr(contest, "detect", lambda device: arch)
    op.resources = {A: Resources(1000, 0), B: Resources(1001, 0), C: Resources(10, 0)}
    assert op.choice() == (C, "search")
    assert B not in op.seen("check") + op.seen("time")


@pytest.mark.parametrize(
    ("spills", "timed"),
    [((0, 4000, 200), {A, C}), ((4000, 0, 0), {A, B, C}), ((900, 1000, 5000), {A, B})],
    ids=["one spills", "the incumbent spills", "all spill"],
)
def test_heavy_spills_are_pruned_before_timing(op, spills, timed):
    op.resources = {config: Resources(0, spilled) for config, spilled in zip((A, B, C), spills, strict=True)}
    op()
    assert set(op.seen("time")) - {NATIVE} == timed


def test_a_pruned_config_gets_its_turn_when_the_others_are_wrong(op):
    op.resources, op.half_written = {B: Resources(0, 4000)}, {A, C}
    assert op.choice() == (B, "search")


@pytest.fixture
def bowl(op):
    """A space of 216 configs whose best is three moves from the only one that is swept."""
    points = itertools.product(range(6), repeat=3)
    op.microseconds = {
        Config.of("kernel", x=x, y=y, z=z): 50 + 5 * ((x - 4) ** 2 + (y - 3) ** 2 + (z - 5) ** 2) for x, y, z in points
    }
    first, *op.refinements = op.microseconds
    op.defaults, op.microseconds[NATIVE] = [first], 1000
    return Config.of("kernel", x=4, y=3, z=5)


def test_quick_refines_around_the_leaders_and_leaves_most_of_the_space_alone(op, bowl):
    assert op.choice() == (bowl, "search")
    assert len(op.seen("compile")) == len(set(op.seen("compile"))) < 216 / 2


def test_max_times_the_whole_space(op, bowl):
    with settings(tune="max"):
        assert op.choice() == (bowl, "search")
    assert set(op.seen("time")) == set(op.microseconds)


def test_refinements_are_tried_when_the_sweep_finds_nothing(op):
    op.refinements, op.half_written = [C], {A, B}
    assert op.choice() == (C, "search")


@pytest.mark.parametrize("slow_step", ["compile", "time"])
def test_quick_keeps_to_its_budget(op, bowl, monkeypatch, slow_step):
    clock = SimpleNamespace(now=0.0)
    for module in (search, contest):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(contest, "usable_cpus", lambda: 1)
    op.hooks[slow_step] = lambda: setattr(clock, "now", clock.now + (3 if slow_step == "compile" else 0.2))
    assert op().source == "search"
    assert search.EFFORTS["quick"].exploring <= clock.now <= 20  # What a cold search may take.


def test_another_kernel_that_has_compiled_is_heard_however_late(op, monkeypatch):
    clock, other = SimpleNamespace(now=0.0), Config.of("other")
    for module in (search, contest):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    op.microseconds[other] = 10
    op.hooks["check"] = op.hooks["time"] = lambda: setattr(clock, "now", clock.now + 10)
    assert op.choice() == (other, "search")
    assert op.seen("check") == [A, other]


def test_an_entry_keeps_the_time_of_the_untuned_config(op, cache_dir):
    op()
    (entry,) = (json.loads(path.read_text()) for path in cache_dir.rglob("*.json"))
    assert (entry["microseconds"], entry["untuned_microseconds"], entry["native_microseconds"]) == (50, 100, 80)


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


def test_a_task_is_told_whether_its_key_has_a_winner(op, monkeypatch):
    monkeypatch.setattr(FakeTask, "remark", lambda self, config, searched: str(searched), raising=False)
    with settings(tune="off"):
        assert op().reason == "False"
    assert op().reason == "True"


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


def test_a_slow_check_after_slow_compiles_still_leaves_time_for_the_sweep(op, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (search, contest):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(contest, "usable_cpus", lambda: 1)
    op.hooks["compile"] = lambda: setattr(clock, "now", clock.now + 3)
    op.hooks["check"] = lambda: setattr(clock, "now", clock.now + 0.6)
    assert op.choice() == (B, "search")


def test_a_compile_that_meets_a_passing_fault_of_cpythons_is_tried_again(op):
    def fail_once():
        if op.seen("compile").count(B) == 1:
            raise SystemError("AST constructor recursion depth mismatch")

    op.hooks["compile", B] = fail_once
    assert op.choice() == (B, "search")


def test_a_trial_that_waits_for_another_threads_cold_call_does_not_deadlock(op, monkeypatch):
    monkeypatch.setitem(choices.LOCK_TIMEOUTS, "quick", 0.05)
    inner = []

    def call_from_a_thread():
        thread = threading.Thread(target=lambda: inner.append(op.choice(100)))
        thread.start()
        thread.join(30)

    op.hooks["trial"] = call_from_a_thread
    with pytest.warns(RuntimeWarning, match="another thread"):
        assert op.choice() == (B, "search")
    assert inner == [(A, "default")]
