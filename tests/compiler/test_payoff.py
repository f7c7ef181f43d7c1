"""Which rewrites are kept when nothing forces them. Full-size graphs are traced on the meta device."""

import types

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.harness import applied, declined
from torch_tunedops.arch import detect
from torch_tunedops.compiler import driver, payoff, rewrite
from torch_tunedops.library import op

HOPPER = types.SimpleNamespace(obstacle=None, is_interpreter=False, has_wgmma=True)
WIDTH = 3072


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    for module in (driver, payoff, op):
        monkeypatch.setattr(module, "detect", lambda device: HOPPER)


def decide(function, rows=4096, dtype=torch.bfloat16, training=False):
    decisions = []

    def backend(module, inputs):
        decisions.extend(rewrite(module))
        return module.forward

    torch.compiler.reset()
    shapes = (1, rows, WIDTH), (WIDTH, WIDTH), (1, 1, WIDTH)
    args = [torch.empty(shape, device="meta", dtype=dtype, requires_grad=training) for shape in shapes]
    torch.compile(function, backend=backend, fullgraph=True)(*args)
    return decisions


def block(x, w, g):
    hidden = F.gelu(F.linear(F.layer_norm(x, (WIDTH,)) * (1 + g) + g, w))
    return x + g * F.linear(hidden, w)


def attention(x, w, g, **kwargs):
    heads = x.unflatten(-1, (-1, 128)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, **kwargs)


def test_a_large_block_is_rewritten_whole():
    assert applied(decide(block)) == ["layer_norm + scale + shift", "linear + gelu", "linear + gate + residual"]


def test_a_small_block_is_left_to_inductor_but_attention_is_not():
    decisions = decide(block, rows=77)
    assert not applied(decisions) and declined(decisions).count("too few") == 3
    assert applied(decide(attention, rows=77)) == ["attention"]


def test_modulation_pays_from_a_larger_size_than_other_steps():
    def plain(x, w, g):
        return x + F.linear(F.layer_norm(x, (WIDTH,)), w)

    rows = 2**22 // WIDTH
    assert applied(decide(block, rows)) == ["linear + gelu"]
    assert applied(decide(plain, rows)) == ["layer_norm", "linear + residual"]


def test_a_wide_concatenation_is_split_and_the_activation_before_it_is_fused():
    def single_stream(x, w, g):
        joined = torch.cat([x, F.gelu(F.linear(x, w))], -1)
        return x + g * F.linear(joined, w.repeat(1, 2))

    assert applied(decide(single_stream)) == ["linear + gelu", "cat + linear + gate + residual"]
    assert applied(decide(single_stream, rows=1536)) == []


def test_float32_products_stay_with_cublas():
    decisions = decide(block, dtype=torch.float32)
    assert applied(decisions) == ["layer_norm + scale + shift"] and "float32" in declined(decisions)


def test_products_stay_with_cublas_on_other_gpus(monkeypatch):
    monkeypatch.setattr(HOPPER, "has_wgmma", False)
    assert applied(decide(block)) == ["layer_norm + scale + shift"]


def test_nothing_is_rewritten_where_the_kernels_cannot_run(monkeypatch):
    monkeypatch.setattr(driver, "detect", detect)
    decisions = decide(block)
    assert not applied(decisions) and decisions[0].reason == detect(torch.device("meta")).obstacle


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, g: F.gelu(F.linear(x, w)) * 2, "pointwise ops that follow"),
        (lambda x, w, g: torch.cat([F.rms_norm(x, (WIDTH,)), x], 1), "pointwise ops that follow"),
        (lambda x, w, g: F.linear(x, w) + 2 * F.linear(F.linear(x, w[:16]), w[:, :16]), "on the fly"),
        (lambda x, w, g: F.layer_norm(x.float() * 2, (WIDTH,)).bfloat16(), "copied"),
        (lambda x, w, g: attention(x.double(), w, g), "pass the call to PyTorch"),
    ],
    ids=["scaled", "concatenated", "LoRA", "float32 stream", "float64 attention"],
)
def test_a_rewrite_that_would_add_work_is_declined(function, reason):
    decisions = decide(function)
    assert not applied(decisions) and reason in declined(decisions)


def rotated(x, matrices):
    rows = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    out = matrices[..., 0] * rows[..., 0]
    out.addcmul_(matrices[..., 1], rows[..., 1])
    return out.reshape(x.shape).type_as(x)


def matrices_for(x):
    return x.new_empty(1, 1, x.shape[1], 64, 2, 2, dtype=torch.float32)


def heads_of(x):
    return x.unflatten(-1, (-1, 128)).transpose(1, 2)


def test_a_single_stream_block_as_comfyui_writes_it_is_rewritten_whole():
    def single_stream(x, w, g):
        y = F.linear(torch.addcmul(g, F.layer_norm(x, (WIDTH,)), 1 + g), w.repeat(7, 1))
        qkv, hidden = torch.split(y, [3 * WIDTH, 4 * WIDTH], dim=-1)
        q, k, v = qkv.view(*x.shape[:2], 3, -1, 128).permute(2, 0, 3, 1, 4)
        q, k = (rotated(F.rms_norm(t, (128,), w[0, :128], 1e-6), matrices_for(x)) for t in (q, k))
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return torch.addcmul(x, F.linear(torch.cat([attended, F.gelu(hidden)], 2), w.repeat(1, 5)), g)

    assert applied(decide(single_stream)) == [
        "layer_norm + scale + shift",
        "linear + 2 parts",
        "linear + gelu",
        *["rms_norm + rope"] * 2,
        "attention",
        "cat + linear + gate + residual",
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, g: rotated(heads_of(x), matrices_for(x)) * 2, "pointwise ops that follow"),
        (lambda x, w, g: rotated(heads_of(x) * 2, matrices_for(x)), "on the fly"),
        (lambda x, w, g: (lambda y: torch.cat([y[..., :1024], F.gelu(y[..., 1024:])], -1))(F.linear(x, w)), "follow"),
        (lambda x, w, g: (lambda y: (y[..., :64].sin(), F.gelu(y[..., 64:])))(F.linear(x, w)), "narrow"),
        (lambda x, w, g: (lambda y: (y[..., :2048].sin(), F.gelu(y[..., 1024:])))(F.linear(x, w)), "overlap"),
        (lambda x, w, g: (lambda y: (y[..., :2048].sin(), F.gelu(y[..., 2048:])))(F.linear(x, w)), "for each part"),
    ],
    ids=["scaled after", "scaled before", "concatenated", "narrow", "overlapping", "small beside the input"],
)
def test_matrices_and_divisions_that_would_add_a_pass_are_declined(function, reason):
    decisions = decide(function)
    assert not applied(decisions) and reason in declined(decisions)


@pytest.mark.parametrize(
    ("k", "fast", "pays"), [(WIDTH, False, True), (4 * WIDTH, True, True), (4 * WIDTH, False, False)]
)
def test_a_long_product_without_fast_accumulation_stays_with_cublas(k, fast, pays):
    def product(x, w, g):
        a, b = (x.new_empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (4096, WIDTH))
        one = x.new_ones((), dtype=torch.float32)
        return x[0] + torch._scaled_mm(a, b.t(), one, one, out_dtype=x.dtype, use_fast_accum=fast)

    decisions = decide(product)
    assert applied(decisions) == ["8-bit linear + residual"] * pays
    assert pays or "fast accumulation" in declined(decisions)
