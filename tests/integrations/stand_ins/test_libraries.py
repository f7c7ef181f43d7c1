"""diffusers' and transformers' own flash-attn and SageAttention backends, on our kernels."""

import pytest
import torch

import torch_tunedops as tt
from tests.integrations.checks import distance, require, served

diffusers = require("diffusers")


@pytest.fixture(scope="module", autouse=True)
def patched():
    require("diffusers.models.attention_dispatch")
    with tt.patch_flash_attn(), tt.patch_sageattention():
        yield


@pytest.fixture
def block(device):
    """A block of Wan, with self-attention and cross-attention, and a function that runs it on a backend."""
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    torch.manual_seed(0)
    module = WanTransformerBlock(64, 64, 1).to(device, torch.float16).requires_grad_(False)
    x, text, time = (torch.randn(1, length, 64, device=device, dtype=torch.float16) for length in (9, 7, 6))

    def run(backend, training=False, compiled=False):
        function = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
        with diffusers.attention_backend(backend), torch.set_grad_enabled(training):
            out = function(x.requires_grad_(training), text, time, None)
            return torch.autograd.grad(out, x, out)[0] - x if training else out - x

    return run


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_varlen_3", "sage", "sage_varlen"])
def test_diffusers(backend, training, block, calls):
    assert distance(block(backend, training), block("native", training)) < 0.02
    assert served(calls)["flash_attn_backward"] == 2 * training and len(calls) >= 2
    rounded = any("8" in call.implementation or call.reason for call in calls)  # On a GPU, they are too short.
    assert rounded == (backend.startswith("sage") and not training)


@pytest.mark.parametrize(("backend", "training"), [("flash", True), ("flash_varlen", False), ("sage", False)])
def test_diffusers_compiled(backend, training, block, calls):
    torch.compiler.reset()
    found = block(backend, training, compiled=True)
    kernels = [call.implementation for call in calls]
    calls.clear()
    assert distance(found, block(backend, training)) < 0.005
    assert kernels and kernels == [call.implementation for call in calls]


def test_transformers(calls, device, monkeypatch):
    utilities = require("transformers.modeling_flash_attention_utils")
    checks = require("transformers.utils.import_utils")
    monkeypatch.setattr(checks, "is_torch_cuda_available", lambda: True)
    checks.is_flash_attn_2_available.cache_clear()
    assert checks.is_flash_attn_2_available() and checks.is_flash_attn_greater_or_equal("2.8")
    q, mask = torch.randn(2, 6, 1, 32, device=device, dtype=torch.float16), torch.ones(2, 6, device=device)
    mask[0, :2] = 0
    found = utilities._flash_attention_forward(q, q, q, mask, 6, True, attn_implementation="flash_attention_2")
    assert served(calls) == dict(flash_attn=1)
    assert distance(found[:1, 2:], tt.flash_attn_func(*[q[:1, 2:]] * 3, causal=True)) < 0.002
