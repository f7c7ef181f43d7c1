"""SDPA's calls with gradients, with each pass on each kernel, ours or PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import noise, qkv
from torch_tunedops.arch import detect
from torch_tunedops.ops.attention import training
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.variants.op import backward_dispatcher
from torch_tunedops.tuning.contract import NATIVE, Config

FORWARD = {
    "portable": Config.of("portable", rows=64, keys=64, num_warps=4, num_stages=2),
    "hopper": Config.of("hopper", warpgroups=2, keys=128, stages=2, q_in_registers=False, take_turns=True),
    "native": NATIVE,
}
BACKWARD = {
    "portable": Config.of("portable", owned=64, step=32, num_warps=4, num_stages=2),
    "hopper": Config.of("hopper", query_last=True),
    "hopper, query first": Config.of("hopper", query_last=False),
    "native": NATIVE,
}
ON_HOPPER = [("hopper", "hopper"), ("native", "hopper, query first"), ("hopper", "native"), ("native", "portable")]


@pytest.fixture(autouse=True)
def any_size(monkeypatch, device):
    arch = detect(torch.device(device))
    if not (arch.has_wgmma or arch.is_interpreter):
        pytest.skip(f"on {arch.name} these calls stay with PyTorch")
    monkeypatch.setattr(training, "LEAST_FLOPS", 0)


def results(function, tensors, dtype=None, **arguments):
    leaves = [x.detach().to(dtype or x.dtype).transpose(1, 2).requires_grad_() for x in tensors.values()]
    out = function(*leaves, **arguments)
    grad = noise(*out.shape, dtype=tensors["q"].dtype, device=out.device, seed=9).to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def assert_accurate(function, tensors, **arguments):
    """PyTorch goes first, so that cuDNN has a plan for a gradient whose strides are not the output's."""
    plain = results(F.scaled_dot_product_attention, tensors, **arguments)
    found = results(function, tensors, **arguments)
    exact = results(F.scaled_dot_product_attention, tensors, torch.float64, **arguments)
    eps = torch.finfo(found[0].dtype).eps
    for name, ours, theirs, wanted in zip(("out", "q", "k", "v"), found, plain, exact, strict=True):
        assert (theirs - wanted).norm() <= 2 * eps * wanted.norm(), f"PyTorch's {name} is no yardstick"
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm() + eps, name


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 40), (torch.bfloat16, 128)])
@pytest.mark.parametrize(
    ("forward", "backward"), [("portable", "portable"), *(pytest.param(*x, marks=pytest.mark.gpu) for x in ON_HOPPER)]
)
def test_either_pass_may_be_any_kernel(forward, backward, dtype, dim, causal, device):
    lengths = [(70, 33)] if device == "cpu" else [(5, 3), (129, 640), (1100, 200), (777, 777)]
    with dispatcher.force(FORWARD[forward]), backward_dispatcher.force(BACKWARD[backward]), tt.trace() as calls:
        for q_len, k_len in lengths:
            tensors = qkv(device, q_len, k_len, dtype, heads=(4, 2), dims=(dim, dim))
            assert_accurate(tt.scaled_dot_product_attention, tensors, is_causal=causal, enable_gqa=True, scale=0.11)
    assert [x.implementation for x in calls] == [forward, BACKWARD[backward].implementation] * len(lengths)


def test_a_search_of_both_passes_rejects_nothing(device, tmp_path, caplog):
    with tt.settings(tune="quick", cache_dir=tmp_path), tt.trace() as calls, caplog.at_level("DEBUG", "torch_tunedops"):
        assert_accurate(tt.scaled_dot_product_attention, qkv(device, 70, 70, dims=(64, 64)))
    assert [(x.op, x.source) for x in calls] == [("flash_attn", "search"), ("flash_attn_backward", "search")]
    assert "WrongAnswer" not in caplog.text


def test_compiled(device):
    torch.compiler.reset()
    backend = "tuned" if device == "cuda" else "aot_eager"
    compiled = torch.compile(tt.scaled_dot_product_attention, backend=backend, fullgraph=True, dynamic=True)
    with tt.settings(native="never"), tt.trace() as calls:
        for lengths in [(70, 33), (20, 90)]:
            assert_accurate(compiled, qkv(device, *lengths, dims=(64, 64)))
    assert [x.op for x in calls] == 2 * ["flash_attn", "flash_attn_backward"]


def test_pytorchs_switch_makes_the_gradients_deterministic(device):
    tensors = qkv(device, *((70, 70) if device == "cpu" else (2000, 2000)), dims=(64, 64))
    torch.use_deterministic_algorithms(True)
    try:
        with tt.trace() as calls:
            first, second = (results(tt.scaled_dot_product_attention, tensors) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert (calls[1].op, calls[1].implementation) == ("flash_attn_backward", "portable")


def test_a_small_eager_call_stays_with_pytorch(device, monkeypatch):
    monkeypatch.undo()
    with tt.trace() as calls:
        results(tt.scaled_dot_product_attention, qkv(device, 9, 9))
    assert [x.source for x in calls] == ["fallback"]


def test_a_mode_around_one_pass_does_not_change_a_checkpoints_route(device, monkeypatch):
    monkeypatch.undo()
    q = qkv(device, 9, 9)["q"].requires_grad_()
    out = checkpoint(tt.scaled_dot_product_attention, q, q, q, use_reentrant=False)
    with FlopCounterMode(display=False), tt.trace() as calls:
        out.sum().backward()
    assert [x.source for x in calls] == ["fallback"]


def test_broadcast_keys_stay_with_pytorch(device):
    q = qkv(device, 9, 9)["q"].requires_grad_()
    with tt.trace() as calls:
        tt.scaled_dot_product_attention(q, q[:1].expand(q.shape), q)
    assert [x.source for x in calls] == ["fallback"]


class Denoiser(torch.nn.Module):
    """One transformer block. With `lora`, only a low-rank update of the projections trains."""

    def __init__(self, lora):
        super().__init__()
        self.project, self.mix = torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)
        self.requires_grad_(not lora)
        self.down, self.up = torch.nn.Parameter(torch.randn(32, 8) / 6), torch.nn.Parameter(torch.zeros(8, 96))

    def forward(self, x, attention):
        q, k, v = (self.project(x) + x @ self.down @ self.up)[:, None].bfloat16().chunk(3, -1)
        return self.mix(attention(q, k, v)[:, 0].float())


@pytest.mark.parametrize("lora", [False, True])
def test_a_hundred_steps_follow_sdpas_loss_curve(lora, device):
    def losses(attention):
        torch.manual_seed(0)
        model = Denoiser(lora).to(device)
        optimiser = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 2e-2 if lora else 3e-3)
        patterns = torch.randn(4, 32, device=device)
        for _ in range(100):
            clean = patterns[torch.randint(4, (1, 48), device=device)]
            loss = F.mse_loss(model(clean + 0.5 * torch.randn_like(clean), attention), clean)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    with tt.settings(native="never"):
        ours = torch.tensor(list(losses(tt.scaled_dot_product_attention)))
    theirs = torch.tensor(list(losses(F.scaled_dot_product_attention)))
    assert theirs[-10:].mean() < theirs[0] / 4
    assert (ours - theirs).abs().max() < 0.02 * theirs[0]
