"""The rewrites of `scaled_linear`: its epilogues, and where its input is rounded."""

import collections

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.compiler.harness import applied, declined, rewritten, tensors
from tests.ops.scaled_linear.oracle import error
from torch_tunedops.ops.vector.quantize.op import quantized
from torch_tunedops.runtime.layout import PRECISIONS

K = 64
PLAIN, MODULATED = "quantize + linear", "layer_norm + scale + shift + quantize"


class Linear:
    """An 8-bit layer. On float64 it does not round its input, and so gives the exact answer."""

    def __init__(self, device, k, n, precision="fp8", dtype=torch.bfloat16, seed=0):
        generator = torch.Generator().manual_seed(seed)
        weight, bias = torch.randn(n, k, generator=generator) / k**0.5, torch.randn(n, generator=generator) / 4
        self.weight, self.scale = quantized(weight.to(device), PRECISIONS[precision])
        self.bias = bias.to(device, dtype)

    def __call__(self, x):
        return torch.ops.tuned.scaled_linear(x, self.weight, self.scale, self.bias.to(x.dtype))


@pytest.fixture
def layers(device):
    return [Linear(device, K, K, seed=seed) for seed in range(3)]


@pytest.fixture
def args(device):
    return tensors(device, (2, 9, K), (2, 1, K), dtype=torch.bfloat16)


def run(function, args, **choices):
    """Require an error no greater than in eager mode. Returns the decisions, and how often each op ran our kernel."""
    compiled, decisions = rewritten(function, **choices)
    with torch.no_grad(), tt.settings(tune="off"):
        with tt.settings(native="never"), tt.trace() as calls:
            got = compiled(*(x.clone() for x in args))
        plain, exact = function(*(x.clone() for x in args)), function(*(x.double() for x in args))
    assert (got.dtype, got.stride()) == (plain.dtype, plain.stride())
    assert error(got, exact) <= 1.15 * error(plain, exact)
    return decisions, collections.Counter(call.op for call in calls)


def modulated(x, g):
    return F.layer_norm(x, (K,)) * (1 + g) + g


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
@pytest.mark.parametrize(
    ("steps", "covers", "products"),
    [
        (lambda y, x, g: x.repeat(1, 1, 2) + g.repeat(1, 1, 2) * F.silu(y), " + silu + gate + residual", 1),
        (lambda y, x, g: (lambda a, b: a * F.gelu(b))(*y.chunk(2, -1)), " + gated gelu", 1),
        (lambda y, x, g: (lambda a, b: F.silu(a) * b)(*y.chunk(2, -1)), " + gated silu", 2),
    ],
    ids=["residual", "geglu", "first half activated"],
)
def test_an_epilogue_is_fused(device, args, precision, steps, covers, products):
    layer = Linear(device, K, 2 * K, precision)
    decisions, ran = run(lambda x, g: steps(layer(x), x, g), args)
    assert applied(decisions) == [PLAIN + covers]
    assert ran == {"quantize": 1, "scaled_linear": products}


def test_a_call_keeps_its_own_epilogue(layers, args):
    w, scale = layers[0].weight, layers[0].scale[0, 0].cpu().double()
    decisions, _ = run(lambda x, g: torch.ops.tuned.scaled_linear(x, w, scale, activation="relu", gate=g) + x, args)
    assert applied(decisions) == [PLAIN]


@pytest.mark.parametrize(
    ("prepare", "covers"),
    [
        (modulated, MODULATED),
        (lambda x, g: F.layer_norm(x, (K,), g[0, 0], g[1, 0]), "layer_norm + quantize"),
        (lambda x, g: (g + (g.float() + 1) * F.layer_norm(x.float(), (K,))).type_as(x), MODULATED),
        (lambda x, g: rms(x) * g[0, 0] * (1.0 + g[:, 0])[:, None], "rms_norm + scale + quantize"),
        (lambda x, g: x * (1 + g) + g, "scale + shift + quantize"),
        (lambda x, g: x.transpose(1, 2).contiguous().transpose(1, 2), None),
    ],
    ids=["modulated", "affine", "in float32", "rms", "no norm", "transposed"],
)
def test_three_projections_share_one_rounding_by_the_norm(layers, args, prepare, covers):
    def project(x, g):
        h = prepare(x, g)
        return torch.stack([layer(h) for layer in layers])

    decisions, ran = run(project, args)
    assert [x.reason for x in decisions if x.rewrite == "quantize_in_norm"] == [covers] * 3 * bool(covers)
    assert ran == {"quantize": 1, "scaled_linear": 3}


@pytest.mark.parametrize("written", ["input", "norm", "result", "between"])
def test_a_write_in_place_is_seen(layers, args, written):
    def project(x, g):
        normed = F.layer_norm(x, (K,))
        if written == "input":
            x.neg_()
        if written == "norm":
            normed.neg_()
        h = normed * (1 + g) + g
        if written == "result":
            h.neg_()
        first = layers[0](h)
        if written == "between":
            h[:, :4].neg_()
        return torch.stack([first, layers[1](h)])

    assert run(project, args)[1]["scaled_linear"] == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_activation_writes_8_bits_for_the_next_linear(device, args, dynamic):
    up, down = Linear(device, K, 1536), Linear(device, 1536, K, seed=1)  # A row's largest entry is a small part of it.

    def feed_forward(x, g):
        return x + g * down(F.dropout(F.gelu(up(modulated(x, g)), approximate="tanh"), 0.0))

    decisions, ran = run(feed_forward, args, dynamic=dynamic)
    assert applied(decisions)[-1] == "linear + gelu_tanh + quantize", declined(decisions)
    assert ran == {"quantize": 1, "scaled_linear": 2}


@pytest.mark.parametrize(
    ("precision", "steps", "why"),
    [
        ("int8", lambda y, g, down: down(y), "int8 needs"),
        ("fp8", lambda y, g, down: down(y) + y, "used elsewhere"),
        ("fp8", lambda y, g, down: down(y * g), "without a bound"),
    ],
)
def test_a_result_that_has_no_bound_or_is_needed_takes_a_pass(device, args, precision, steps, why):
    up, down = (Linear(device, K, K, precision, seed=seed) for seed in range(2))
    decisions, ran = run(lambda x, g: steps(F.relu(up(x)), g, down), args)
    assert why in declined(decisions) and ran["quantize"] == 2


def test_a_linear_is_not_repeated_for_the_two_products_after_it(device, layers, args):
    tall = Linear(device, K, 2 * K)

    def unit(x, g):
        gate, value = tall(F.relu(layers[0](x))).chunk(2, -1)
        return F.silu(gate) * value

    assert run(unit, args)[1]["scaled_linear"] == 3


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_concatenation_is_not_written_unless_a_part_could_overflow(device, args, dtype, dynamic):
    up, down = Linear(device, K, 2 * K), Linear(device, 3 * K, K, seed=1)
    decisions, ran = run(
        lambda x, g: x + g * down(torch.cat([x.flip(1), F.gelu(up(x))], 2)),
        [x.to(dtype) for x in args],
        dynamic=dynamic,
    )
    if dtype == torch.float16:
        assert "could overflow" in declined(decisions)
    else:
        assert "cat + linear + gate + residual" in applied(decisions)
        assert ran == {"quantize": 2, "scaled_linear": 3}


def test_autocast_decides_the_dtype(device, layers, args):
    def mixed(x, g):
        with torch.autocast(device, torch.bfloat16):
            return F.relu(layers[0](modulated(x, g)))

    assert applied(run(mixed, [x.float() for x in args])[0])[0] == f"{PLAIN} + relu"


def test_emulate_precision_casts_keeps_each_rounding(layers, args):
    decisions, ran = run(lambda x, g: layers[1](layers[0](F.layer_norm(x, (K,)))) + x, args, keep_rounding=True)
    assert applied(decisions) == ["layer_norm", PLAIN, PLAIN] and ran["quantize"] == 2


def test_gradients_flow_as_in_eager_mode(layers, args):
    def step(x, g):
        return (F.gelu(layers[0](x)) + layers[1](g) * x).float().square().sum()

    compiled, decisions = rewritten(step)
    x = args[0].requires_grad_()
    with tt.settings(tune="off"):
        got, wanted = (torch.autograd.grad(f(*args), x)[0] for f in (compiled, step))
    assert "gradients are recorded" in declined(decisions)
    torch.testing.assert_close(got, wanted)
