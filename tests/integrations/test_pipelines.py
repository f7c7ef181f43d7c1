"""Tiny diffusers pipelines and denoisers, patched and compiled, against plain PyTorch."""

import functools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.integrations import tiny_models, tiny_pipelines
from tests.integrations.checks import assert_as_accurate, distance, only_our_kernels, served, through_our_ops
from tests.integrations.tiny_models import denoiser_calls

# The calls of decoding one result. SDXL and SD3 have FLUX's kind of VAE.
DECODER_CALLS = {"flux": dict(flash_attn=1, group_norm=10), "wan": dict(flash_attn=2)}
SINGLE_FORWARDS = [name for name in tiny_models.NAMES if name not in tiny_pipelines.NAMES]


@functools.cache
def unpatched(name, device, dtype):
    return run_plainly(name, device, dtype)


def run_plainly(name, device, dtype):
    if name in tiny_pipelines.NAMES:
        return tiny_pipelines.generate(name, tiny_pipelines.pipeline(name, device, dtype))
    model, inputs = tiny_models.denoiser(name, device, dtype)
    return model(**inputs)[0]


def assert_matches_pytorch(ours, name, device, dtype):
    assert_as_accurate(ours, unpatched(name, device, dtype), unpatched(name, device, torch.float32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", tiny_pipelines.NAMES)
def test_a_patched_pipeline(name, dtype, device):
    pipe = tiny_pipelines.pipeline(name, device, dtype)
    with through_our_ops("patched"), only_our_kernels() as calls:
        pixels = tiny_pipelines.generate(name, pipe)
    others = tiny_pipelines.attentions_outside_the_denoiser(pipe)
    assert served(calls) == denoiser_calls(name, "patched", tiny_pipelines.STEPS) + Counter(flash_attn=others)
    assert_matches_pytorch(pixels, name, device, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SINGLE_FORWARDS)
def test_a_patched_denoiser(name, dtype, device):
    model, inputs = tiny_models.denoiser(name, device, dtype)
    with through_our_ops("patched"), only_our_kernels() as calls:
        prediction = model(**inputs)[0]
    assert served(calls) == denoiser_calls(name, "patched")
    assert_matches_pytorch(prediction, name, device, dtype)


@pytest.mark.parametrize("name", tiny_pipelines.NAMES)
def test_a_compiled_pipeline(name, device):
    pipe = tiny_pipelines.pipeline(name, device, torch.float16)
    decoders = [pipe.vae.decoder] if name in DECODER_CALLS else []
    with (
        through_our_ops(
            "compiled", tiny_pipelines.denoiser_of(pipe), cpu_backend="inductor" if name == "wan" else "eager"
        ),
        through_our_ops("compiled", *decoders),
        only_our_kernels() as calls,
    ):
        pixels = tiny_pipelines.generate(name, pipe)
    assert served(calls) == denoiser_calls(name, "compiled", tiny_pipelines.STEPS) + Counter(DECODER_CALLS.get(name))
    assert_matches_pytorch(pixels, name, device, torch.float16)


@pytest.mark.parametrize("name", SINGLE_FORWARDS)
def test_a_compiled_denoiser(name, device):
    model, inputs = tiny_models.denoiser(name, device, torch.float16)
    # Nothing reads the text stream of Qwen's last block. AOTAutograd drops those calls, as it does on a GPU.
    cpu_backend = "aot_eager" if name == "qwen" else "eager"
    with through_our_ops("compiled", model, cpu_backend=cpu_backend), only_our_kernels() as calls:
        prediction = model(**inputs)[0]
    assert served(calls) == denoiser_calls(name, "compiled")
    assert_matches_pytorch(prediction, name, device, torch.float16)


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_wrong_attention_would_exceed_the_tolerance(name, device, monkeypatch):
    """Random weights, or the clamping of pixels, could drown it out."""
    exact, plain = unpatched(name, device, torch.float32), unpatched(name, device, torch.float16)
    sdpa = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, scale=None, **k: sdpa(*a, scale=0.1, **k))
    assert distance(run_plainly(name, device, torch.float16), exact) > 10 * distance(plain, exact)
