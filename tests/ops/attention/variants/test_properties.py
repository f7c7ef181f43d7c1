"""Random SDPA calls with gradients, on random layouts. Each result has at most twice the error of SDPA's."""

import math
from random import Random

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.oracle import DEVICE
from tests.ops.attention.variants.oracle import noise
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE
from torch_tunedops.tuning.contract import Config

SEEDS = range(40 if DEVICE == "cuda" else 8)
HALVES = [torch.float16, torch.bfloat16]


def draw_call(random, dtype, dims, masks, device):
    """Return the query, key, value and the output's gradient, and the other arguments."""
    longest = 700 if device == "cuda" else 150
    q_len, k_len = (random.choice([7, 63, 64, 65, 127, 129, random.randint(7, longest)]) for _ in "qk")
    batch, (heads, key_heads) = random.randint(1, 2), random.choice([(1, 1), (2, 2), (3, 1), (4, 2)])
    shapes = [
        (heads, q_len, dims[0]),
        (key_heads, k_len, dims[0]),
        (key_heads, k_len, dims[1]),
        (heads, q_len, dims[1]),
    ]
    tensors = [noise(batch, *shape, dtype=dtype, device=device, seed=random.randrange(1000)) for shape in shapes]
    arguments = dict(enable_gqa=heads != key_heads, scale=random.choice([None, 0.2]))
    kind = random.choice([None, "causal", *masks])
    if kind in (None, "causal"):
        return tensors, arguments | dict(is_causal=kind == "causal")
    shape = {"key": (batch, 1, 1, k_len), "shared": (q_len, k_len), "dense": (batch, heads, q_len, k_len)}[kind]
    bias = noise(*shape, dtype=dtype, device=device, seed=random.randrange(1000))
    keep = (bias > -0.5) | (torch.arange(k_len, device=device) < 3)
    return tensors, arguments | dict(attn_mask=random.choice([keep, bias.masked_fill(~keep, -math.inf)]))


def both_passes(function, tensors, arguments):
    *leaves, grad = (x.detach() for x in tensors)
    if (mask := arguments.get("attn_mask")) is not None and mask.is_floating_point():
        arguments = arguments | dict(attn_mask=mask.to(grad.dtype))
    out = function(*(x.requires_grad_() for x in leaves), **arguments)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def check(tensors, arguments, stores, kernel):
    """PyTorch gets contiguous tensors, because its GPU kernels are wrong for some of the others."""
    with tt.settings(native="never"), tt.trace() as calls:
        stored = [store(x) for store, x in zip(stores, tensors, strict=True)]
        found = both_passes(tt.scaled_dot_product_attention, stored, arguments)
    assert [(x.op, x.implementation) for x in calls] == [("flash_attn", kernel), ("flash_attn_backward", kernel)]
    plain = both_passes(F.scaled_dot_product_attention, tensors, arguments)
    exact = both_passes(F.scaled_dot_product_attention, [x.double() for x in tensors], arguments)
    eps = torch.finfo(tensors[0].dtype).eps
    for name, ours, theirs, wanted in zip(("out", "q", "k", "v"), found, plain, exact, strict=True):
        assert (theirs - wanted).norm() <= max(2 * eps, 1e-5) * wanted.norm(), f"PyTorch's {name} is no yardstick"
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm() + eps, name


@pytest.mark.parametrize("seed", SEEDS)
def test_the_portable_kernels(seed, device):
    random = Random(seed)
    dims = random.choice([(32, 32), (40, 40), (21, 21), (72, 24)])
    dtype = [*HALVES, torch.float32][seed % 3]
    call = draw_call(random, dtype, dims, ["key", "shared", "dense"], device)
    forward = Config.of("portable", rows=64, keys=64, num_warps=4, num_stages=2)
    owned = 64 if dtype in HALVES else 32  # A GPU takes no larger tile where it multiplies without its matrix units.
    backward = Config.of("portable", owned=owned, step=32, num_warps=4, num_stages=2)
    with WITH_LSE.dispatcher.force(forward), BACKWARD.dispatcher.force(backward):
        check(*call, random.choices(list(layouts.ALL.values()), k=4), "portable")


@pytest.mark.hopper
@pytest.mark.parametrize("seed", SEEDS)
def test_the_hopper_kernels(seed, hopper, device):
    """The gradient may have any layout, since the caller does not choose it."""
    random = Random(seed)
    call = draw_call(random, HALVES[seed % 2], 2 * [random.choice([40, 64, 128])], ["key"], device)
    stores = [*random.choices(list(layouts.ALIGNED.values()), k=3), random.choice(list(layouts.ALL.values()))]
    forward = Config.of("hopper", warpgroups=2, keys=128, stages=2, q_in_registers=False)
    with (
        WITH_LSE.dispatcher.force(forward),
        BACKWARD.dispatcher.force(Config.of("hopper", query_last=random.random() < 0.5)),
    ):
        check(*call, stores, "hopper")
