"""Tiny diffusers models give the same answer after `patch_sdpa()`, with every attention call on our kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from torch_tunedops.cli import models
from torch_tunedops.cli.accuracy import error_between

# SDXL has 7 blocks and Wan 2, each with self- and cross-attention. FLUX has 3 with one joint attention.
CALLS_PER_STEP = {"sdxl": 14, "flux": 3, "wan": 4}


def predict(denoiser):
    return denoiser.predict(denoiser.noise, torch.tensor(500.0))


def distance(actual, expected):
    return error_between(actual, expected).relative_l2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS_PER_STEP)
def test_patched_model_is_as_accurate_as_unpatched(name, dtype, device):
    exact = predict(models.build(name, device, tiny=True, dtype=torch.float32))
    denoiser = models.build(name, device, tiny=True, dtype=dtype)
    unpatched = predict(denoiser)

    with tt.settings(native="never", tune="off"), tt.patch_sdpa(), tt.trace() as calls:
        patched = predict(denoiser)

    assert len(calls) == CALLS_PER_STEP[name]
    assert {call.op for call in calls} == {"flash_attn"}
    assert {call.implementation for call in calls} <= {"hopper", "portable"}
    rounding = distance(unpatched, exact)
    assert rounding < 8 * torch.finfo(dtype).eps
    assert distance(patched, exact) <= 1.5 * rounding
    assert distance(patched, unpatched) <= 2 * rounding


@pytest.mark.parametrize("name", CALLS_PER_STEP)
def test_wrong_attention_would_exceed_the_tolerance(name, device, monkeypatch):
    """Random weights could drown attention out, and then the test above would pass whatever the kernel did."""
    exact = predict(models.build(name, device, tiny=True, dtype=torch.float32))
    denoiser = models.build(name, device, tiny=True, dtype=torch.float16)
    rounding = distance(predict(denoiser), exact)

    wrong_scale = functools.partial(F.scaled_dot_product_attention, scale=0.1)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, scale=None, **k: wrong_scale(*a, **k))

    assert distance(predict(denoiser), exact) > 3 * rounding


def test_denoising_repeats_bit_for_bit_after_the_search(device, tmp_path):
    denoiser = models.build("flux", device, tiny=True, dtype=torch.float16)
    unpatched = denoiser.denoise(2)

    with tt.settings(native="never", cache_dir=tmp_path), tt.patch_sdpa(), tt.trace() as calls:
        first, second = denoiser.denoise(2), denoiser.denoise(2)

    assert [call.source for call in calls] == ["search"] + ["cache"] * (4 * CALLS_PER_STEP["flux"] - 1)
    assert torch.equal(first, second)
    assert distance(first, unpatched) < 2e-3
