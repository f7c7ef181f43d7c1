"""Data on which a wrong config gives the right result must not make that config the winner."""

import pytest
import torch
import triton
import triton.language as tl

import torch_tunedops as tt
from tests.autotune.kernel import tuned
from tests.autotune.test_checks import search
from torch_tunedops.autotune import tuned as tuning

pytestmark = pytest.mark.filterwarnings("error:torch_tunedops:RuntimeWarning")

CONFIGS = [{"BLOCK": 32}, {"BLOCK": 64}, {"BLOCK": 128}]  # The first is wrong for 40 elements.


@triton.jit
def dot(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + at, at < n, 0) * tl.load(y + at, at < n, 0)))


@triton.jit
def sum_of_some(x, length, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + at, at < tl.load(length), 0.0)))


@triton.jit
def lookup(x, index, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(index + at, at < n, 0).to(tl.int32)), at < n)


@triton.jit
def scaled_sum(x, bias, out, alpha, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, alpha * tl.sum(tl.load(x + at, at < n, 0.0)) + tl.load(bias))


def product(arguments):
    return {"out": (arguments["x"] * arguments["y"]).sum()[None]}


@pytest.mark.parametrize("reference", [product, None])
@pytest.mark.parametrize("data", ["zeros", "one factor is zero", "padded", "NaN", "integers"])
def test_the_first_calls_data_do_not_matter(device, data, reference):
    x, y = torch.randn(2, 40, device=device)
    x, y = {
        "zeros": (0 * x, 0 * y),
        "one factor is zero": (x, 0 * y),
        "padded": (x, y * (torch.arange(40, device=device) < 20)),
        "NaN": (x * torch.nan, y),
        "integers": (0 * x.int(), 0 * y.int()),
    }[data]
    out, state = x.new_empty(1), torch.get_rng_state()
    assert search(tuned(dot, CONFIGS, reference=reference), (1,), x, y, out, 40)["BLOCK"] >= 64
    assert torch.equal(torch.get_rng_state(), state)
    with tt.trace() as calls:
        tuned(dot, CONFIGS, reference=reference)[(1,)](torch.ones_like(x), torch.ones_like(y), out, 40)
    assert (out.item(), calls[0].source) == (40, "cache")


@pytest.mark.parametrize("reference", [lambda a: {"out": a["alpha"] * a["x"].sum() + a["bias"]}, None])
def test_a_factor_of_zero_hides_no_term(device, reference):
    x, bias, out = (torch.randn(size, device=device) for size in (40, 1, 1))
    assert search(tuned(scaled_sum, CONFIGS, reference=reference), (1,), x, bias, out, 0.0, 40)["BLOCK"] >= 64


def test_a_search_waits_for_a_call_that_can_tell(device, cache):
    tuner, x, out = tuned(sum_of_some, CONFIGS), torch.ones(40, device=device), torch.empty(1, device=device)
    tuner[(1,)](x, torch.tensor([0], device=device), out, 40)
    assert out.item() == 0 and not list(cache.rglob("*.json"))
    search(tuner, (1,), x, torch.tensor([40], device=device), out, 40)
    assert out.item() == 40 and list(cache.rglob("*.json"))


def test_it_does_not_wait_for_ever_and_then_saves_nothing(device, cache, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_POSTPONEMENTS", 1)
    tuner, x = tuned(sum_of_some, CONFIGS), torch.ones(40, device=device)
    with pytest.warns(RuntimeWarning, match="cannot tell"), tt.trace() as calls:
        for _ in range(3):
            tuner[(1,)](x, torch.tensor([0], device=device), x.new_empty(1), 40)
    assert [call.source for call in calls] == ["default", "search", "cache"]
    assert not list(cache.rglob("*.json"))


def test_floats_that_serve_as_indices_are_not_replaced(device):
    x, out, seen = torch.randn(40, device=device), torch.empty(40, device=device), []
    index = torch.arange(40.0, device=device).flip(0)
    tuner = tuned(lookup, CONFIGS, pre_hook=lambda arguments, **_: seen.append(arguments["index"].tolist()))
    search(tuner, (1,), x, index, out, 40)
    assert torch.equal(out, x.flip(0)) and seen == [index.tolist()] * len(seen)


def test_a_reference_that_holds_only_for_the_calls_kind_of_data_still_decides(device, cache):
    x, out = torch.rand(40, device=device), torch.empty(1, device=device)
    y = 1 / x
    tuner = tuned(dot, CONFIGS, reference=lambda arguments: {"out": torch.full((1,), 40.0)})
    assert search(tuner, (1,), x, y, out, 40)["BLOCK"] >= 64 and list(cache.rglob("*.json"))


def test_a_split_vote_is_not_saved(device, cache):
    x = torch.zeros(40, device=device)
    with pytest.warns(RuntimeWarning, match="none has a majority"):
        tuned(dot, CONFIGS[:2])[(1,)](x, x.clone(), x.new_empty(1), 40)
    assert not list(cache.rglob("*.json"))
