import builtins
import io
import os
import warnings

import pytest
import torch

from tests.tuning.fake_op import A, B, C
from torch_tunedops._settings import settings
from torch_tunedops._trace import TraceRecord, trace
from torch_tunedops.tuning import dispatch, timing
from torch_tunedops.tuning.contract import NATIVE, Config

UNKNOWN = Config.of("kernel", block=99)


def test_the_first_call_searches_and_runs_the_winner(op):
    assert op() == TraceRecord("fake", "kernel", {"block": 2}, "search", None)
    assert op.seen("run") == [B]
    assert op.choice() == op.choice(7) == (B, "cache")
    op.dispatcher.forget()
    assert op.choice() == (B, "cache")
    assert op.searches == 1


def test_a_warm_call_only_runs(op):
    op()
    op.steps.clear()
    op()
    assert op.steps == [("run", B)]


@pytest.mark.parametrize("tune", ["quick", "off"])
def test_a_known_bucket_reads_no_file(op, monkeypatch, ship_table, tune):
    ship_table(C)
    touched = []

    def spy(real):
        return lambda *args, **kwargs: touched.append(args) or real(*args, **kwargs)

    with settings(tune=tune), monkeypatch.context() as patch:
        op(8)
        for module, name in [(builtins, "open"), (io, "open"), (os, "open"), (os, "stat")]:
            patch.setattr(module, name, spy(getattr(module, name)))
        op(8)
        op(7)
        assert not touched
        op(100)
        assert touched


def test_many_lengths_cost_few_searches_and_bounded_memory(op, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PLANS", 16)
    for length in range(10, 640, 3):
        op(length)
    assert op.searches == 7
    assert sum(map(len, op.dispatcher._plans.values())) <= 16


def test_tune_off_uses_the_cache_then_the_table_then_the_defaults(op, ship_table, cache_dir):
    ship_table(UNKNOWN, C)
    with settings(tune="off"):
        assert op.choice() == (C, "table")
    assert not cache_dir.exists()
    op()
    del op.microseconds[C]
    with settings(tune="off"):
        assert op.choice() == (B, "cache")
        assert op.choice(100) == (A, "default")


def test_a_native_row_is_skipped_under_never(op, ship_table):
    ship_table(NATIVE, C)
    with settings(tune="off"):
        assert op.choice() == (NATIVE, "table")
        with settings(native="never"):
            assert op.choice() == (C, "table")


def test_a_damaged_table_fails_no_call(op, tmp_path):
    (tmp_path / "cpu.json").write_text("{")
    with settings(tune="off"), pytest.warns(RuntimeWarning, match="shipped table"):
        assert op.choice() == (A, "default")


@pytest.mark.parametrize("first", ["race", "never"])
def test_one_entry_serves_race_and_never(op, first):
    op.microseconds[NATIVE] = 40
    expected = {"race": NATIVE, "never": B}
    with settings(native=first):
        assert op.choice() == (expected[first], "search")
    op.dispatcher.forget()
    for native, config in expected.items():
        with settings(native=native):
            assert op.choice() == (config, "cache")


def test_switching_settings_keeps_the_plans(op):
    for _ in range(3):
        for native in ("race", "never", "always"):
            with settings(native=native):
                op()
    assert (op.searches, len(op.seen("describe"))) == (1, 3)


def test_another_cache_dir_starts_afresh(op, tmp_path):
    op()
    op.microseconds[C] = 10
    with settings(cache_dir=tmp_path / "other"):
        assert op.choice() == (C, "search")
    assert op.choice() == (B, "cache")


def test_quick_does_not_satisfy_max_but_max_satisfies_quick(op):
    op()
    op.microseconds[C] = 10
    op.dispatcher.forget()
    assert op.choice() == (B, "cache")
    with settings(tune="max"):
        assert op.choice() == (C, "search")
    assert op.choice() == (C, "cache")
    op.dispatcher.forget()
    assert op.choice() == (C, "cache")
    assert op.seen("candidates") == [False, True]


def test_an_unsupported_call_goes_to_pytorch_with_its_reason(op):
    x = torch.zeros(2, dtype=torch.int32)
    with trace() as calls:
        assert [op.dispatcher("int", x).tolist() for _ in range(2)] == [[1, 1]] * 2
    assert calls == [TraceRecord("fake", "native", {}, "fallback", "no kernel for torch.int32")] * 2
    assert len(op.seen("describe")) == 1
    with settings(native="never"), pytest.raises(RuntimeError, match=r"no kernel for torch\.int32"):
        op.dispatcher("int", x)


@pytest.mark.parametrize("native", ["race", "never", "always"])
def test_bad_arguments_raise_every_time(op, native):
    for _ in range(2):
        with settings(native=native), pytest.raises(IndexError, match="one dimension"):
            op.dispatcher("matrix", torch.zeros(2, 2))


def test_always_is_the_off_switch(op, cache_dir):
    with settings(native="always"):
        assert op() == TraceRecord("fake", "native", {}, "fallback", 'native="always" is set')
    assert not op.searches
    assert not cache_dir.exists()


def test_an_op_reports_its_own_fallback(op):
    with trace() as calls:
        op.dispatcher.fallback("gradients")
    assert calls == [TraceRecord("fake", "native", {}, "fallback", "gradients")]
    with settings(native="never"), pytest.raises(RuntimeError, match="gradients"):
        op.dispatcher.fallback("gradients")


def test_force_overrides_a_warm_plan_for_its_block(op):
    op()
    with op.dispatcher.force(C):
        with op.dispatcher.force(NATIVE):
            assert op.choice() == (NATIVE, "explicit")
        assert op.choice() == op.choice(100) == (C, "explicit")
    assert op.choice() == (B, "cache")
    assert op.searches == 1


def test_force_hides_no_failure(op):
    op.hooks["build"] = OSError
    with op.dispatcher.force(UNKNOWN), pytest.raises(ValueError, match="block=99"):
        op()
    with op.dispatcher.force(A), pytest.raises(OSError, match="build went wrong"):
        op()


@pytest.mark.parametrize("step", ["build", "run"])
def test_a_failing_winner_gives_way_to_the_next_choice(op, ship_table, step):
    ship_table(C)
    op.hooks[step, B] = RuntimeError
    assert op.choice() == op.choice() == (C, "table")
    assert op.seen(step).count(B) == 1


def test_a_failed_build_is_not_repeated_for_each_length(op):
    op.hooks["build", B] = RuntimeError
    assert op.choice(8) == op.choice(7) == (A, "default")
    assert op.seen("build").count(B) == 1


@pytest.mark.parametrize("defaults", [[A], [A, NATIVE]])
@pytest.mark.parametrize("step", ["compile", "build"])
def test_when_every_candidate_fails_pytorch_answers_with_one_warning(op, step, defaults):
    op.defaults = defaults
    op.hooks[step] = RuntimeError
    with pytest.warns(RuntimeWarning, match="falls back to PyTorch") as caught:
        calls = [op(length) for length in (8, 8, 7, 100)]
    assert len(caught) == 1
    assert {(call.implementation, call.source) for call in calls} == {("native", "fallback")}
    assert all(f"{step} went wrong" in call.reason for call in calls)
    with settings(native="never"), pytest.raises(RuntimeError, match=f"{step} went wrong"):
        op()
    assert op.searches == 2


def test_warnings_as_errors_fail_no_call(op, caplog):
    op.hooks["compile"] = RuntimeError
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert op.choice() == (NATIVE, "fallback")
    assert "falls back to PyTorch" in caplog.text


def test_no_room_for_the_output_is_the_callers_error_and_is_forgotten(op):
    op.hooks["run", B] = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        op()
    op.hooks.clear()
    assert op.choice() == (B, "cache")


def test_a_capture_saves_nothing_and_a_later_call_tunes(op, monkeypatch, cache_dir):
    monkeypatch.setattr(timing, "capturing", lambda device: True)
    assert op.choice() == op.choice() == (A, "default")
    assert not op.searches
    assert not cache_dir.exists()
    monkeypatch.setattr(timing, "capturing", lambda device: False)
    assert op.choice() == (B, "search")
    op.dispatcher.forget()
    monkeypatch.setattr(timing, "capturing", lambda device: True)
    assert op.choice() == (B, "cache")


def test_what_fails_in_a_capture_is_tried_again_outside(op, monkeypatch):
    op()
    op.hooks["build", B] = RuntimeError
    monkeypatch.setattr(timing, "capturing", lambda device: True)
    assert op.choice(7) == (A, "default")
    op.hooks.clear()
    monkeypatch.setattr(timing, "capturing", lambda device: False)
    assert op.choice(7) == (B, "cache")


def test_no_plan_is_kept_if_the_settings_changed_while_it_was_made(op, monkeypatch):
    with settings(tune="off"):
        monkeypatch.setenv("TUNEDOPS_ATTENTION_PRECISION", "exact")
        op.hooks["describe"] = lambda: monkeypatch.setenv("TUNEDOPS_ATTENTION_PRECISION", "int8")
        op()
        op.hooks.clear()
        monkeypatch.setenv("TUNEDOPS_ATTENTION_PRECISION", "exact")
        op()
        op()
    assert len(op.seen("describe")) == 2
