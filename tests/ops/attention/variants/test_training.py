"""SDPA's calls with gradients, with each pass on each kernel, ours or PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import noise, qkv
from torch_tunedops.arch import detect
from torch_tunedops.ops.attention import training
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE
from torch_tunedops.tuning.contract import NATIVE, Config

FORWARD_CONFIGS = {
    "portable": Config.of("portable", rows=64, keys=64, num_warps=4, num_stages=2),
    "hopper": Config.of("hopper", warpgroups=2, keys=128, stages=2, q_in_registers=False),
    "native": NATIVE,
}
BACKWARD_CONFIGS = {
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
    if (mask := arguments.get("attn_mask")) is not None and mask.is_floating_point():
        arguments["attn_mask"] = mask.to(dtype or mask.dtype)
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
        assert (theirs - wanted).norm() <= max(2 * eps, 1e-5) * wanted.norm(), f"PyTorch's {name} is no yardstick"
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm() + eps, name


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 40), (torch.bfloat16, 128)])
@pytest.mark.parametrize(
    ("forward", "backward"), [("portable", "portable"), *(pytest.param(*x, marks=pytest.mark.gpu) for x in ON_HOPPER)]
)
def test_either_pass_may_be_any_kernel(forward, backward, dtype, dim, causal, device):
    lengths = [(70, 33)] if device == "cpu" else [(5, 3), (129, 640), (1100, 200), (777, 777)]
    with (
        WITH_LSE.dispatcher.force(FORWARD_CONFIGS[forward]),
        BACKWARD.dispatcher.force(BACKWARD_CONFIGS[backward]),
        tt.trace() as calls,
    ):
        for q_len, k_len in lengths:
            tensors = qkv(device, q_len, k_len, dtype, heads=(4, 2), dims=(dim, dim))
            assert_accurate(tt.scaled_dot_product_attention, tensors, is_causal=causal, enable_gqa=True, scale=0.11)
    assert [x.implementation for x in calls] == [forward, BACKWARD_CONFIGS[backward].implementation] * len(lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_2_may_serve_either_pass(causal, device):
    tensors = qkv(device, 333, 333, dims=(64, 64))
    for forward, backward in [("native", "portable"), ("portable", "native")]:
        first, second = (
            WITH_LSE.dispatcher.force(FORWARD_CONFIGS[forward]),
            BACKWARD.dispatcher.force(BACKWARD_CONFIGS[backward]),
        )

        def attend(*args, **kwargs):
            with tt.settings(native="never"):
                return tt.scaled_dot_product_attention(*args, **kwargs)

        with first, second, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]), tt.trace() as calls:
            assert_accurate(attend, tensors, is_causal=causal)
        assert [x.implementation for x in calls] == [forward, backward]


@pytest.mark.parametrize("dim", [40, 128])
def test_float32(dim, device):
    with tt.settings(native="never"):
        assert_accurate(tt.scaled_dot_product_attention, qkv(device, 70, 150, torch.float32, dims=(dim, dim)))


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


MASKS = {
    "key": lambda keep, dtype: keep[:, :1, :1],
    "key, for each head, additive": lambda keep, dtype: torch.where(keep[:, :, :1], 0.5, -torch.inf).to(dtype),
    "dense": lambda keep, dtype: keep[:, :1],
}


def padding(name, q_len, k_len, device, dtype=torch.float16):
    """The first sequence has no key at all."""
    keep = noise(3, 2, q_len, k_len, dtype=torch.float32, device=device, seed=3) > -1
    keep[0], keep[1, ..., k_len // 3 :] = False, False
    keep[1:, ..., 0] = True
    return MASKS[name](keep, dtype)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        *((name, "portable", "portable") for name in MASKS),
        *(pytest.param(name, *x, marks=pytest.mark.gpu) for name in list(MASKS)[:2] for x in ON_HOPPER),
    ],
)
def test_masks_and_sequences_with_no_key(name, forward, backward, device):
    for q_len, k_len in [(20, 70)] if device == "cpu" else [(129, 77), (700, 901)]:
        tensors, mask = qkv(device, q_len, k_len, batch=(3,), dims=(64, 64)), padding(name, q_len, k_len, device)
        first, second = (
            WITH_LSE.dispatcher.force(FORWARD_CONFIGS[forward]),
            BACKWARD.dispatcher.force(BACKWARD_CONFIGS[backward]),
        )
        with first, second, tt.settings(native="never"), tt.trace() as calls:
            found = results(tt.scaled_dot_product_attention, tensors, attn_mask=mask)
            rest = {name: x[1:] for name, x in tensors.items()}
            assert_accurate(tt.scaled_dot_product_attention, rest, attn_mask=mask[1:])
        assert [x.implementation for x in calls] == [forward, BACKWARD_CONFIGS[backward].implementation] * 2
        assert not any(x[0].any() for x in found) and all(x.isfinite().all() for x in found)


def test_a_mask_has_a_gradient(device):
    tensors = qkv(device, 20, 70) | dict(mask=noise(1, 20, 2, 70, dtype=torch.float16, device=device))
    with tt.settings(native="never"):
        found = results(tt.scaled_dot_product_attention, tensors)[-1]
    exact = results(F.scaled_dot_product_attention, tensors, torch.float64)[-1]
    assert (found - exact).norm() <= torch.finfo(torch.float16).eps * exact.norm()


@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 16), (20, 16), (20, 16), (20,)],
        [(3, 9, 16), (1, 20, 16), (3, 20, 8), (9, 20)],
        [(2, 1, 9, 16), (1, 3, 20, 16), (2, 1, 20, 16), (2, 1, 1, 20)],
        [(2, 2, 2, 9, 16), (2, 1, 2, 20, 16), (2, 2, 20, 16), (2, 1, 9, 20)],
    ],
)
def test_other_ranks_and_broadcast_dims(shapes, device):
    def run(function, dtype):
        *leaves, keep = (noise(*shape, dtype=torch.float16, device=device, seed=i) for i, shape in enumerate(shapes))
        out = function(*(leaves := [x.to(dtype).requires_grad_() for x in leaves]), keep > -1)
        return out, *torch.autograd.grad(out.mul_(2).square().sum(), leaves)

    with tt.settings(native="never"), tt.trace() as calls:
        found = run(tt.scaled_dot_product_attention, torch.float16)
    assert [x.op for x in calls] == ["flash_attn", "flash_attn_backward"]
    with sdpa_kernel(SDPBackend.MATH):
        wanted = run(F.scaled_dot_product_attention, torch.float64)
    for ours, exact in zip(found, wanted, strict=True):
        assert ours.shape == exact.shape and (ours - exact).norm() <= 2e-3 * exact.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_sdpas_dropout_draws_the_mask_that_flash_attn_func_does(compiled, device):
    def flash(*tensors):
        return tt.flash_attn_func(*(x.transpose(1, 2) for x in tensors), 0.4, return_lse=True)[0].transpose(1, 2)

    def sdpa(*tensors):
        return tt.scaled_dot_product_attention(*tensors, dropout_p=0.4)

    tensors, found = qkv(device, 20, 70), []
    with tt.settings(native="never"), tt.trace() as calls:
        for function in (flash, torch.compile(sdpa, backend="aot_eager", fullgraph=True) if compiled else sdpa):
            torch.manual_seed(0)
            found.append(results(function, tensors))
    assert [x.op for x in calls] == 2 * ["flash_attn", "flash_attn_backward"]
    torch.testing.assert_close(*found)
