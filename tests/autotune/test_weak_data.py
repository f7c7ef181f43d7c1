"""Data on which a wrong config gives the right result must not make that config the winner."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl

import torch_tunedops as tt
from tests.autotune.kernel import tuned
from tests.autotune.test_checks import search
from torch_tunedops.autotune import tuned as tuning
from torch_tunedops.autotune.task import KernelTask
from torch_tunedops.tuning.contract import WrongAnswer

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


def passing(tuner, grid, **arguments):
    """List the blocks that pass the checks, whichever is fastest."""
    task = KernelTask(tuner._definition, arguments["x"].device, grid, arguments, {})
    trial, blocks = task.trial(), []
    for config in task.valid:
        trial.compile(config)
    for config, candidate in task.valid.items():
        with contextlib.suppress(WrongAnswer):
            trial.check(config)
            blocks.append(candidate.keywords["BLOCK"])
    return blocks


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
@pytest.mark.parametrize("zero", [0.0, 0])
def test_a_factor_of_zero_hides_no_term(device, reference, zero):
    x, bias, out = (torch.randn(size, device=device) for size in (40, 1, 1))
    assert search(tuned(scaled_sum, CONFIGS, reference=reference), (1,), x, bias, out, zero, 40)["BLOCK"] >= 64


@triton.jit
def largest(x, out, n, BLOCK: tl.constexpr):
    at, row = tl.arange(0, BLOCK), tl.program_id(0)
    tl.store(out + row, tl.max(tl.load(x + row * n + at, at < n, 0)))


@triton.jit
def outliers(x, out, n, BLOCK: tl.constexpr):
    at, row = tl.arange(0, BLOCK), tl.program_id(0)
    tl.store(out + row, 1 + tl.sum((tl.abs(tl.load(x + row * n + at, at < n, 0.0)) > 2).to(tl.int32)))


@pytest.mark.parametrize("voting", [False, True])
@pytest.mark.parametrize(
    ("jitted", "dtype", "right"),
    [(largest, torch.int32, lambda x: x.amax(1)), (outliers, torch.float16, lambda x: 1 + (x.abs() > 2).sum(1))],
)
def test_a_fault_that_only_large_values_show_is_found(device, jitted, dtype, right, voting):
    x, out = torch.zeros(8, 60, dtype=dtype, device=device), torch.empty(8, dtype=torch.int32, device=device)
    tuner = tuned(jitted, CONFIGS, reference=None if voting else lambda arguments: {"out": right(arguments["x"])})
    assert passing(tuner, (8,), x=x, out=out, n=60) == [64, 128]


@triton.jit
def sensitive(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, 64)
    cubes = tl.load(x + at) * tl.load(x + at) * tl.load(x + at)
    tl.store(out + at, tl.sin(cubes * (1 + BLOCK * 1e-8)))


def test_large_values_that_magnify_rounding_reject_nothing(device):
    x = torch.rand(64, device=device)
    assert len(passing(tuned(sensitive, CONFIGS), (1,), x=x, out=torch.empty_like(x), n=64)) == 3


@triton.jit
def any_argmax(x, out, n, BLOCK: tl.constexpr):
    at, row = tl.arange(0, 256), tl.program_id(0)
    tl.store(out + row, tl.argmax(tl.load(x + row * n + (at ^ BLOCK)), 0) ^ BLOCK)


def test_configs_may_break_ties_differently(device):
    x, out = torch.randn(8, 256, device=device), torch.empty(8, dtype=torch.int32, device=device)
    assert len(passing(tuned(any_argmax, CONFIGS), (8,), x=x, out=out, n=256)) == 3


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
