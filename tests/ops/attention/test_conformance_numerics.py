"""Every implementation, on numbers that strain a softmax."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.attention import layouts
from tests.ops.attention.oracle import Call, as_mask, holes, noise, random_call


@pytest.mark.parametrize("factor", [8, 60])
@pytest.mark.parametrize("causal", [False, True])
def test_scaled_scores(kernel, make, factor, causal):
    call = make(140, 400, causal=causal)
    kernel.check_each_schedule(call._replace(q=call.q * factor))


@pytest.mark.parametrize(("first", "last"), [(2000, 2600), (2600, 2000), (-2600, -2000), (-3000, -3000)])
def test_huge_scores(kernel, make, device, first, last):
    call = make(40, 520, scale=0.125).map(lambda x: (x * 4).round() / 4)  # Every sum is then exact in fp32.
    call.q[..., 0], call.k[..., 0] = 8, torch.linspace(first, last, 520, device=device)
    kernel.check_each_schedule(call)


@pytest.mark.parametrize("size", [1e6, 1e7, 1e8, 1e10])
@pytest.mark.parametrize("negative", [False, True])
def test_scores_beyond_the_precision_of_fp32(kernel, make, size, negative):
    call = make(40, 300)
    q, k = (call.q.abs(), -call.k.abs()) if negative else (call.q, call.k)
    kernel.check_each_schedule(call._replace(q=q * 1024, k=k * 1024, scale=size / 2**23))


@pytest.mark.parametrize("power", [24, 40, 55])
def test_scores_near_the_range_of_fp32(kernel, power):
    call = random_call(40, 300, dtype=torch.bfloat16, dim=128)
    kernel.check_each_schedule(call._replace(q=call.q * 2.0**power, k=call.k * 2.0**power))


def test_equal_huge_scores_share_the_weight(kernel, make):
    call = make(40, 300)
    kernel.check(call._replace(q=torch.full_like(call.q, 2**15), k=torch.full_like(call.k, 2**15)))


def test_the_accumulator_is_wide(kernel):
    call = random_call(40, 4096).map(torch.zeros_like)
    assert (kernel.run(call._replace(v=call.v + 60000)) == 60000).all()


@pytest.mark.parametrize("power", [-118, -100, 50, 100, 120])
def test_tiny_and_huge_values_in_bf16(kernel, power):
    call = random_call(40, 400, dtype=torch.bfloat16, dim=128)
    kernel.check(call._replace(q=call.q * 8, v=call.v * 2.0**power))


@pytest.mark.parametrize("scale", [1e-6, 0.3, 1.0])
def test_positive_scales(kernel, make, scale):
    kernel.check(make(40, 150, scale=scale))


@pytest.mark.parametrize("scale", [0.0, -0.0, -0.2, 1e-45])
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "additive"])
def test_scales_of_zero_and_below(portable, kind, scale):
    mask = {"bool": holes(1, 150), "additive": as_mask(holes(1, 150), torch.float16) + noise(1, 150)}.get(kind)
    portable.check(random_call(40, 150, mask=mask, causal=kind == "causal", scale=scale))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(("name", "row"), [("q", 5), ("k", 5), ("k", 269), ("v", 5), ("v", 269)])
def test_nan_reaches_what_depends_on_it_and_nothing_else(kernel, make, name, row):
    call = make(40, 270, lead=(1, 2))
    getattr(call, name)[0, 0, row, 3] = math.nan
    out = kernel.check(call)
    assert out[0, 0].isnan().any()
    assert out[0, 1].isfinite().all()


@pytest.mark.parametrize("key", [5, 269])
def test_nan_in_a_mask_propagates(kernel, key):
    mask = torch.zeros_like(noise(2, 1, 1, 270))
    mask[0, ..., key] = math.nan
    assert kernel.check(random_call(40, 270, lead=(2, 1), mask=mask))[0].isnan().all()


@settings(max_examples=25)
@given(data=st.data())
def test_random_calls(kernel, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    q_len, kv_len, seed = (data.draw(st.integers(*limits)) for limits in [(33, 200), (1, 400), (0, 999)])
    batch, heads, key_heads = pick((1, 1, 1), (2, 1, 1), (1, 2, 2), (1, 2, 1))
    shapes = [(heads, q_len), (key_heads, kv_len), (key_heads, kv_len)]
    q, k, v = (noise(batch, *shape, 64, seed=seed + i) for i, shape in enumerate(shapes))
    call = Call(q * pick(1, 4, 16), k, v, causal=pick(False, True), scale=pick(None, 0.05), gqa=heads != key_heads)
    call = call.map(lambda x: layouts.ALIGNED[pick(*layouts.ALIGNED)](x))
    if mask_dtype := pick(None, torch.bool, torch.float16):
        keep = holes(pick(1, batch), pick(1, heads), 1, kv_len, seed=seed)
        keep[..., : data.draw(st.integers(0, kv_len))] = pick(True, False)
        call = call._replace(mask=as_mask(keep, mask_dtype))
    kernel.check(call)
