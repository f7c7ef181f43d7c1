"""The norms, as PyTorch's functions and as models write them out."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.normalization import RMSNorm
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tunedops as tt
from tests.compiler.harness import check, declined, tensors
from torch_tunedops.compiler import rewrite

MODULATIONS = {
    "plain": (lambda n, s, t: n, "layer_norm"),
    "adaLN": (lambda n, s, t: n * (1 + s[:, None]) + t[:, None], "layer_norm + scale + shift"),
    "sum, then view": (lambda n, s, t: t[:, None] + (s + 1.0).unsqueeze(1) * n, "layer_norm + scale + shift"),
    "scale alone": (lambda n, s, t: n * (1 + s)[:, None, :], "layer_norm + scale"),
    "shift alone": (lambda n, s, t: n + t[:, None], "layer_norm + shift"),
    "no one": (lambda n, s, t: n * s[:, None] + t[:, None], "layer_norm"),
    "two plus": (lambda n, s, t: n * (2 + s[:, None]) + t[:, None], "layer_norm"),
    "gathered factor changed": (lambda n, s, t: n * ((f := (1 + s)[[1, 0], None]), f[0].zero_())[0], "layer_norm"),
    "factor changed in place": (lambda n, s, t: n * ((f := 1 + s), f.mul_(3))[0][:, None], "layer_norm"),
}


@pytest.mark.parametrize("name", MODULATIONS)
def test_layer_norm(name, device):
    modulate, covers = MODULATIONS[name]
    args = tensors(device, (2, 5, 16), (16,), (16,), (2, 16), (2, 16))
    check(lambda x, w, b, s, t: modulate(F.layer_norm(x, (16,), w, b, 1e-2), s, t), args, [covers])


def test_casts_to_float32_around_a_layer_norm_are_absorbed(device):
    def block(x, s, t):
        return (F.layer_norm(x.float(), (16,)).to(torch.float32) * (1 + s) + t).type_as(x)

    args = *tensors(device, (2, 5, 16), dtype=torch.float16), *tensors(device, (2, 1, 16), (2, 1, 16))
    check(block, args, ["layer_norm + scale + shift"])


def test_a_transposed_input_reaches_the_op_in_rows(device):
    class Strides(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "tuned":
                seen.append(args[0].stride())
            return func(*args, **(kwargs or {}))

    def backend(module, inputs):
        rewrite(module, force=True)
        with tt.settings(tune="off"), Strides():
            module(*inputs)
        return module.forward

    seen = []
    torch.compile(lambda x: F.layer_norm(x.t(), (16,)), backend=backend)(*tensors(device, (16, 5)))
    assert seen == [(16, 1)]


def test_norms_over_two_dims_are_left(device):
    decisions = check(lambda x: (F.layer_norm(x, (5, 16)), F.rms_norm(x, (5, 16))), tensors(device, (2, 5, 16)), [])
    assert "more than the last dim" in declined(decisions)


RMS_NORMS = {
    "function": (lambda x, w: F.rms_norm(x, (16,), w, 1e-2), True),
    "default eps": (lambda x, w: F.rms_norm(x * 1e-3, (16,)), True),
    "T5": (lambda x, w: w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-2)).to(w.dtype), True),
    "square": (lambda x, w: (1e-2 + x.square().mean(dim=[2], keepdim=True)).rsqrt() * x * w, True),
    "product": (lambda x, w: x * torch.rsqrt((x * x).mean(-1, True) + 1e-2), True),
    "another dim": (lambda x, w: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-2), False),
    "another power": (lambda x, w: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-2), False),
    "another tensor": (lambda x, w: (x + 1) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2), False),
}


@pytest.mark.parametrize("name", RMS_NORMS)
def test_rms_norm(name, device):
    norm, matches = RMS_NORMS[name]
    check(norm, tensors(device, (2, 5, 16), (16,), dtype=torch.float16), ["rms_norm"] * matches)


def test_the_rms_norm_of_diffusers_keeps_transposed_heads_in_place(device):
    norm = RMSNorm(16, 1e-2).to(device, torch.float16).requires_grad_(False)
    norm.weight.uniform_(0.5, 2)
    check(lambda x: norm(x.transpose(1, 2)), tensors(device, (2, 5, 3, 16), dtype=torch.float16), ["rms_norm"])


GROUP_NORMS = {
    "plain": (lambda n, k: n, "group_norm"),
    "silu": (lambda n, k: F.silu(n), "group_norm + silu"),
    "convolved": (lambda n, k: F.conv2d(F.dropout(F.silu(n), 0.0), k).view(2, -1), "group_norm + silu"),
    "projected": (
        lambda n, k: (F.linear(n.permute(0, 2, 3, 1).reshape(2, 12, 8), k[..., 0, 0]), F.conv2d(k, k)),
        "group_norm",
    ),
    "viewed beside a convolution": (lambda n, k: (F.linear(n.view(-1, 8), k[..., 0, 0]), F.conv2d(k, k)), "group_norm"),
}


@pytest.mark.parametrize("name", GROUP_NORMS)
def test_group_norm(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rest, covers = GROUP_NORMS[name]
    args = tensors(device, (2, 8, 3, 4), (8,), (8,), (8, 8, 1, 1))
    check(lambda x, w, b, k: rest(F.group_norm(x, 2, w, b, 1e-2), k), args, [covers])
