import dataclasses
import gc
import itertools
import json
import random
import threading
from types import SimpleNamespace

import pytest
import torch

from tests.tuning.fake_op import A, B, C, FakeTask
from torch_tunedops._settings import settings
from torch_tunedops.arch import detection
from torch_tunedops.tuning import benchmarker, search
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
def test_a_leader_that_fails_late_only_loses(op, failing, expected):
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


def test_the_first_usable_row_is_the_untuned_config_and_keeps_a_tie(op, ship_table):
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
    benchmarker.dismiss(caught.value)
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
    monkeypatch.setattr(benchmarker, "usable_cpus", lambda: 3)
    op.hooks["compile"] = threading.Barrier(3, timeout=30).wait
    assert op.choice() == (B, "search")


@pytest.mark.parametrize(
    ("failure", "compiled"), [(None, [A]), (("compile", A), [A, B]), (("check", A), [A, B])], ids=str
)
def test_past_its_budget_quick_compiles_only_until_something_works(op, monkeypatch, failure, compiled):
    monkeypatch.setattr(benchmarker, "usable_cpus", lambda: 1)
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


def test_what_overflows_shared_memory_is_never_run(op, monkeypatch):
    arch = dataclasses.replace(detection.detect(torch.device("cpu")), shared_memory=1000)
    monkeypatch.setattr(benchmarker, "detect", lambda device: arch)
    op.resources = {A: Resources(1000, 0), B: Resources(1001, 0), C: Resources(10, 0)}
    assert op.choice() == (C, "search")
    assert B not in op.seen("check") + op.seen("time")


@pytest.mark.parametrize(
    ("spills", "timed"),
    [((0, 4000, 200), {A, C}), ((4000, 0, 0), {A, B, C}), ((900, 1000, 5000), {A, B})],
    ids=["one spills", "the untuned config spills", "all spill"],
)
def test_heavy_spills_are_pruned_before_timing(op, spills, timed):
    op.resources = {config: Resources(0, spilled) for config, spilled in zip((A, B, C), spills, strict=True)}
    op()
    assert set(op.seen("time")) - {NATIVE} == timed


def test_a_kernel_whose_every_config_spills_can_still_win(op):
    """An 8-bit kernel's first pass may spill more than the exact kernel does."""
    other = Config.of("other")
    op.microseconds, op.resources = {A: 100, other: 75, NATIVE: 150}, {other: Resources(0, 296)}
    assert op.choice() == (other, "search")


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
    for module in (search, benchmarker):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(benchmarker, "usable_cpus", lambda: 1)
    op.hooks[slow_step] = lambda: setattr(clock, "now", clock.now + (3 if slow_step == "compile" else 0.2))
    assert op().source == "search"
    assert search.EFFORTS["quick"].exploring <= clock.now <= 20  # What a cold search may take.


def test_another_kernel_that_has_compiled_is_timed_however_late(op, monkeypatch):
    clock, other = SimpleNamespace(now=0.0), Config.of("other")
    for module in (search, benchmarker):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    op.microseconds[other] = 10
    op.hooks["check"] = op.hooks["time"] = lambda: setattr(clock, "now", clock.now + 10)
    assert op.choice() == (other, "search")
    assert op.seen("check") == [A, other]


def test_an_entry_keeps_the_time_of_the_untuned_config(op, cache_dir):
    op()
    (entry,) = (json.loads(path.read_text()) for path in cache_dir.rglob("*.json"))
    assert (entry["microseconds"], entry["untuned_microseconds"], entry["native_microseconds"]) == (50, 100, 80)


def test_a_task_is_told_whether_its_key_has_a_winner(op, monkeypatch):
    monkeypatch.setattr(FakeTask, "remark", lambda self, config, searched: str(searched), raising=False)
    with settings(tune="off"):
        assert op().reason == "False"
    assert op().reason == "True"


def test_a_slow_check_after_slow_compiles_still_leaves_time_for_the_sweep(op, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (search, benchmarker):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(benchmarker, "usable_cpus", lambda: 1)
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
    monkeypatch.setitem(search.EFFORTS, "quick", dataclasses.replace(search.EFFORTS["quick"], waiting=0.05))
    inner = []

    def call_from_a_thread():
        thread = threading.Thread(target=lambda: inner.append(op.choice(100)))
        thread.start()
        thread.join(30)

    op.hooks["trial"] = call_from_a_thread
    with pytest.warns(RuntimeWarning, match="another thread"):
        assert op.choice() == (B, "search")
    assert inner == [(A, "default")]
