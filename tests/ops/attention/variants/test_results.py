"""Outputs and gradients against float64, on our kernels and on the reference that other devices run."""

import math
from functools import partial
from random import Random

import numpy as np
import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.variants.oracle import (
    check,
    formula,
    noise,
    ours,
    packed,
    qkv,
    stored_at_random,
    with_gradients,
)
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE
from torch_tunedops.tuning.contract import Config

FEATURES = {
    "plain": lambda make: {},
    "causal": lambda make: dict(causal=True),
    "window": lambda make: dict(window_size=(70, 9)),
    "left only": lambda make: dict(window_size=(0, -1), softmax_scale=-0.3),
    "softcap": lambda make: dict(softcap=1.5),
    "alibi": lambda make: dict(alibi_slopes=make(2, 2).float().abs() / 8),
    "sink": lambda make: dict(sink=make(2).float() + 3, causal=True),
    "dropout": lambda make: dict(dropout_p=0.3),
}
BIASES = {"dense": (2, 2, 70, 150), "shared": (70, 150), "key": (2, 1, 1, 150), "row": (70, 1)}


@pytest.fixture
def make(device):
    return lambda *shape, dtype=torch.float16: noise(*shape, dtype=dtype, device=device, seed=5)


@pytest.mark.parametrize("native", ["never", "always"])
@pytest.mark.parametrize("name", FEATURES)
def test_feature(name, native, device, make):
    check(qkv(device, 70, 150) | FEATURES[name](make), native=native)


@pytest.mark.parametrize("native", ["never", "always"])
@pytest.mark.parametrize("name", BIASES)
def test_bias(name, native, device, make):
    check(qkv(device, 70, 150) | dict(bias=make(*BIASES[name])), native=native)


@pytest.mark.parametrize("native", ["never", "always"])
def test_packed_sequences_with_everything(native, device, make):
    call = packed(device, [70, 0, 1, 130, 5], [33, 4, 140, 130, 0], heads=(4, 2), dtype=torch.bfloat16)
    extras = dict(softcap=4.0, dropout_p=0.2, alibi_slopes=make(5, 4).float().abs() / 8, sink=make(4).float())
    check(call | extras | dict(causal=True, window_size=(90, 0)), native=native)


@pytest.mark.parametrize("native", ["never", "always"])
@pytest.mark.parametrize("hidden", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_rows_that_see_only_padding_have_their_true_log_sum_exp_and_no_gradient(hidden, native, device):
    bias = torch.zeros(100, device=device).masked_fill(torch.arange(100, device=device) < 70, hidden)
    with tt.settings(native=native):
        found = with_gradients(partial(ours, bias=bias), qkv(device, 100, 100, dims=(64, 64)) | dict(causal=True))
    assert all(x.isfinite().all() for x in found.values()) and not found["q"][:, :70].any()
    torch.testing.assert_close(found["lse"][..., :70], bias[:70].expand(2, 2, 70), rtol=1e-4, atol=0)


def test_huge_scores_have_their_true_log_sum_exp(device):
    call = qkv(device, 70, 200, torch.bfloat16, dims=(128, 128))
    call["q"] *= 2.0**26
    with tt.settings(native="never"):
        lse = ours(**call)[1]
    exact = formula(**{name: x.double() for name, x in call.items()})[1]
    torch.testing.assert_close(lse.double(), exact, rtol=1e-5, atol=0)


def test_a_huge_cap_changes_nothing(device):
    call = qkv(device, 70, 150)
    with tt.settings(native="never"):
        capped, plain = with_gradients(ours, call | dict(softcap=1e6)), with_gradients(ours, call)
    assert all((capped[name] - plain[name]).norm() <= 1e-3 * plain[name].norm() for name in plain)


def test_rows_with_no_key_give_zeros_and_no_gradient(device, make):
    bias = make(150, 70)
    bias[100] = -math.inf
    found = check(qkv(device, 150, 70) | dict(causal=True, bias=bias))
    for rows in (slice(0, 80), 100):
        assert not found["out"][:, rows].any() and not found["q"][:, rows].any() and not found["bias"][rows].any()
        assert found["lse"][:, :, rows].isneginf().all()


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        *(((dim, dim), torch.float16) for dim in (40, 256, 512)),
        *((dims, torch.bfloat16) for dims in [(7, 5), (192, 128), (384, 384), (64, 300)]),
        *(((dim, dim), torch.float32) for dim in (40, 128)),
    ],
)
def test_head_dims(dims, dtype, device):
    check(qkv(device, 33, 70, dtype, batch=(1,), heads=(3, 1), dims=dims))


def test_the_gradients_of_float32_scores_cancel_over_one_key(device, monkeypatch):
    """Their exact value is zero. Row sums that round otherwise than the products leave about 1e-5."""
    # A GPU sums every entry of a product in the same order. The interpreter's BLAS, on x86, does not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b.astype(float)).astype(dtype))
    call = {name: x.requires_grad_() for name, x in qkv(device, 63, 1, torch.float32, (1,), heads=(4, 2)).items()}
    with tt.settings(native="never"):
        out, _ = ours(**call)
        found = torch.autograd.grad(out, [call["q"], call["k"]], noise(*out.shape, dtype=out.dtype, device=device))
    assert max(x.norm() for x in found) < 1e-6


def test_tensors_and_gradients_with_any_strides(device, make):
    fused = make(2, 40, 3, 2, 32)
    check(dict(zip("qkv", fused.unbind(2), strict=True)))
    check(
        dict(
            q=make(2, 2, 32, 40).permute(0, 3, 1, 2),
            k=make(2, 9, 2, 65)[..., 1::2],
            v=make(1, 9, 2, 32).expand(2, -1, -1, -1),
        )
    )
    leaves = {name: x.requires_grad_() for name, x in qkv(device, 40, 9).items()}
    out, _ = ours(**leaves)
    for grad in (make(1).expand(out.shape), make(2, 2, 32, 40).permute(0, 3, 1, 2), make(2, 40, 2, 33)[..., 1:]):
        strided, dense = (
            torch.autograd.grad(out, [*leaves.values()], x, retain_graph=True) for x in (grad, grad.contiguous())
        )
        torch.testing.assert_close(strided, dense)


@pytest.mark.parametrize(("rows", "keys", "owned", "step"), [(16, 64, 64, 16), (64, 16, 16, 64)])
def test_any_two_configs_agree_on_the_band_and_the_dropout_mask(rows, keys, owned, step, device):
    forward = Config.of("portable", rows=rows, keys=keys, num_warps=4, num_stages=2)
    backward = Config.of("portable", owned=owned, step=step, num_warps=4, num_stages=2)
    with WITH_LSE.dispatcher.force(forward), BACKWARD.dispatcher.force(backward):
        check(qkv(device, 130, 150, batch=(1,), heads=(1, 1)) | dict(dropout_p=0.3, window_size=(70, 33)))


@pytest.mark.parametrize("seed", range(16))
def test_random_combinations(seed, device):
    random = Random(seed)

    def length():
        return random.choice([1, 2, 63, 64, 65, 129, random.randint(1, 200)])

    def maybe(value):
        return value if random.random() < 0.3 else None

    count, dtype = random.randint(1, 3), random.choice([torch.float16, torch.bfloat16, torch.float32])
    shape = dict(heads=random.choice([(1, 1), (2, 1), (4, 2)]), dims=random.choice([(32, 32), (72, 24)]), dtype=dtype)
    if random.random() < 0.4:
        call = packed(device, [length() for _ in range(count)], [length() for _ in range(count)], **shape)
    else:
        call = qkv(device, length(), length(), batch=(count,), **shape)
        call["bias"] = maybe(noise(call["q"].shape[1], call["k"].shape[1], dtype=torch.float32, device=device))
    heads = noise(shape["heads"][0], dtype=torch.float32, device=device)
    extras = dict(softcap=maybe(3.0), dropout_p=maybe(0.1), alibi_slopes=maybe(heads.abs() / 16), sink=maybe(heads))
    window = tuple(random.choice([-1, -1, 0, length()]) for _ in range(2))
    check(
        stored_at_random(call, random, layouts.ALL)
        | {name: x for name, x in extras.items() if x is not None}
        | dict(window_size=window, causal=random.random() < 0.3)
    )


def test_a_window_skips_the_blocks_outside_it(device):
    call = qkv(device, 1000, 1000, batch=(1,), heads=(1, 1)) | dict(window_size=(20, 20))
    clean = with_gradients(ours, call)
    call["k"][:, 800:], call["v"][:, 800:], call["q"][:, 800:] = math.nan, math.nan, math.nan
    with tt.settings(native="never"):
        poisoned = with_gradients(ours, call)
    for name in ("out", "q", "k", "v"):
        torch.testing.assert_close(poisoned[name][:, :100], clean[name][:, :100])


@pytest.mark.parametrize(
    "starts", [[0, 90, 30, 100], [-5, 10, 2**31 - 1, 100], [100, 100, 0, 0], [0, 500, 1000, 2000], [-(2**31), -1, 7, 3]]
)
def test_inconsistent_offsets_stay_inside_the_tensors(starts, device):
    """Each input lies between NaNs, which any read outside it would carry into the results."""
    call = packed(device, [30, 30, 40], [30, 30, 40])
    for name in "qkv":
        moat = call[name].new_full((300, 2, 32), math.nan)
        call[name] = moat[100:200].copy_(call[name])
    bad = torch.tensor(starts, dtype=torch.int32, device=device)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        for native in ("never", "always"):
            with tt.settings(native=native):
                found = with_gradients(ours, call | {name: bad})
            assert not found.pop("lse").isnan().any() and found["out"].isfinite().all()
            assert not any(x.isnan().any() for x in found.values())


@pytest.mark.parametrize("native", ["never", "always"])
def test_tokens_outside_every_sequence_give_zeros_and_wrong_maxima_change_nothing(native, device, make):
    call = packed(device, [140, 9, 20], [9, 140, 20]) | dict(sink=make(2).float())
    with tt.settings(native=native):
        whole = with_gradients(ours, call)
        for name in "qkv":
            call[name][149:] = math.nan
        cut = {name: call[name][:-1].long() for name in ("cu_seqlens_q", "cu_seqlens_k")}
        found = with_gradients(ours, call | cut | dict(max_seqlen_q=64, max_seqlen_k=1))
    for name in ("out", "q", "k", "v"):
        torch.testing.assert_close(found[name][:149], whole[name][:149])
        assert not found[name][149:].any()
    assert found["lse"][:, 149:].isneginf().all()


def test_halves_of_the_keys_merge_by_their_log_sum_exp_as_in_ring_attention(device):
    call = qkv(device, 20, 60)
    halves = [ours(q=call["q"], k=call["k"][:, part], v=call["v"][:, part]) for part in (slice(25), slice(25, None))]
    shares = torch.stack([lse for _, lse in halves]).softmax(0).mT[..., None]
    merged = shares[0] * halves[0][0] + shares[1] * halves[1][0]
    torch.testing.assert_close(merged.half(), ours(**call)[0], atol=2e-3, rtol=0)
