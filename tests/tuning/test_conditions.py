"""A winner serves only under the switches and libraries with which it won."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.tuning.fake_op import B, C, FakeTask
from torch_tunedops._settings import settings
from torch_tunedops.library import registry
from torch_tunedops.tuning import calls, conditions, inventory
from torch_tunedops.tuning.dispatch import Dispatcher

BACKENDS = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
CPU = torch.device("cpu")


@contextlib.contextmanager
def flipped(name):
    matmul = torch.backends.cuda.matmul
    setattr(matmul, name, not getattr(matmul, name))
    try:
        yield
    finally:
        setattr(matmul, name, not getattr(matmul, name))


SWITCHES = {
    "priority": ("flash_attn", lambda: sdpa_kernel(BACKENDS, set_priority=True)),
    "backends": ("flash_attn", lambda: sdpa_kernel(BACKENDS[:2])),
    "backward": ("flash_attn_backward", lambda: sdpa_kernel(BACKENDS[:3])),
    "accumulation": ("linear", lambda: flipped("allow_fp16_accumulation")),
    "reduction": ("matmul", lambda: flipped("allow_fp16_reduced_precision_reduction")),
}


@pytest.fixture
def imitate(op, monkeypatch):
    """Give the fake op a real op's conditions."""

    def imitate(name, dtype="float16"):
        monkeypatch.setattr(FakeTask, "key", lambda task: {"dtype": dtype})
        real = registry.dispatcher_for(name)
        op.dispatcher = Dispatcher("fake", op.describe, op.native, None, real.conditions, real._switches)
        return op.dispatcher.conditions

    return imitate


@pytest.mark.parametrize(("name", "switch"), SWITCHES.values(), ids=SWITCHES)
def test_each_position_of_a_switch_has_its_own_winner(op, imitate, name, switch):
    imitate(name)
    assert op.choice() == (B, "search")
    op.microseconds[C] = 10
    with switch():
        assert op.choice() == (C, "search")
    for _ in ("in memory", "on disk"):
        assert op.choice() == (B, "cache")
        with switch():
            assert op.choice() == (C, "cache")
        op.dispatcher.forget()


def test_a_switch_for_another_dtype_is_no_miss(op, imitate):
    imitate("linear", "bfloat16")
    op()
    with flipped("allow_fp16_accumulation"):
        assert op.choice() == (B, "cache")


def test_another_cudnn_is_a_miss(op, imitate):
    imitate("flash_attn")
    op()
    op.dispatcher.forget()
    with mock.patch.object(torch.backends.cudnn, "version", lambda: 1):
        assert op.choice() == (B, "search")


def test_a_search_under_which_a_switch_flips_is_not_saved(op, imitate, cache_dir):
    imitate("linear")
    with contextlib.ExitStack() as stack:
        op.hooks["trial"] = lambda: stack.enter_context(flipped("allow_fp16_accumulation"))
        op()
    assert op.searches == 1 and not inventory.scan(cache_dir).entries


@pytest.mark.parametrize(("name", "switch"), SWITCHES.values(), ids=SWITCHES)
def test_a_miss_can_be_tuned_under_the_switches_with_which_it_was_met(op, imitate, tmp_path, name, switch):
    declared, op.dispatcher.tunable_offline = imitate(name), True
    with settings(tune="off", misses_file=tmp_path / "misses.json"), switch():
        op()
    (call,) = calls.load(tmp_path / "misses.json")
    before = conditions.read(declared, {"dtype": "float16"}, CPU)
    with conditions.imposed(declared, call.switches, CPU):
        op()
    assert conditions.read(declared, {"dtype": "float16"}, CPU) == before
    with settings(tune="off"), switch():
        assert op.choice() == (B, "cache")


@pytest.mark.parametrize("reading", [("sdpa", "warp_drive"), ("sdpa", 3), ("cudnn", 1), ("unknown", True)])
def test_a_switch_that_cannot_be_set_is_named(reading):
    declared = registry.dispatcher_for("flash_attn").conditions
    with pytest.raises(ValueError, match=reading[0]), conditions.imposed(declared, (reading,), CPU):
        pass


def test_threads_with_different_settings_keep_their_own_plans(op, cache_dir):
    def elsewhere():
        with settings(cache_dir=cache_dir, native="always"):
            return op().source

    with ThreadPoolExecutor(1) as pool:
        assert (op().source, pool.submit(elsewhere).result()) == ("search", "fallback")
        with mock.patch.object(op.dispatcher, "_activate", side_effect=AssertionError):
            assert (op().source, pool.submit(elsewhere).result()) == ("cache", "fallback")
    assert len(op.seen("describe")) == 2
