"""Seeded random programs give eager mode's values, aliasing and gradients, and allow the same writes afterwards.

`RANDOM_PROGRAMS=2000 pytest tests/compiler/test_random_programs.py` tries more of them.
"""

import os
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.compiler.harness import rewritten
from torch_tunedops.ops.vector.quantize.op import quantized

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", "40"))
SHAPE = (2, 4, 16)
STREAMS = 3
SIZES = [2.0**-6, 1.0, 1.0, 2.0**5, 2.0**8, 2.0**13]
"""Of the inputs' elements. The product of the largest two is far beyond float16."""


def gated(activation, y):
    value, gate = y.chunk(2, -1)
    return value * activation(gate)


def rms(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin


def by_matrices(x, cos, sin):
    matrices, rows = torch.stack([cos, sin], -1).view(4, 8, 2, 2), x.reshape(2, 4, 8, 1, 2)
    out = matrices[..., 0] * rows[..., 0]
    out.addcmul_(matrices[..., 1], rows[..., 1])
    return out.reshape(SHAPE)


def divided(y, other):
    rest, hidden = y.split([16, 16], -1)
    return F.silu(hidden) * other + rest.flip(1)


def attended(x):
    return F.scaled_dot_product_attention(*[F.normalize(x.float(), dim=-1).to(x.dtype)[:, None]] * 2, x[:, None])[:, 0]


def fp8(x, weight, bias=None):
    """In float64 it does not round `x`."""
    return torch.ops.tuned.scaled_linear(x, *quantized(weight.detach().float(), torch.float8_e4m3fn), bias)


def projections(x, p):
    return fp8(x, p.weight) + fp8(x.mul_(-1) if p.gate.dim() == 1 else x, p.tall[:16])


# Each takes two values, the parameters, and a cast to float32 or one that does nothing.
CHAINS = [
    lambda a, b, p, up: F.gelu(up(F.linear(a, p.weight, p.bias))) * up(p.gate),
    lambda a, b, p, up: up(b) + up(p.gate) * up(F.linear(a, p.weight)),
    lambda a, b, p, up: torch.addcmul(up(b), F.relu(up(F.linear(a, p.weight))), up(p.gate)),
    lambda a, b, p, up: F.silu(up(F.linear(a, p.weight))) * up(b),
    lambda a, b, p, up: gated(F.silu, up(F.linear(a, p.tall))) * up(p.gate),
    lambda a, b, p, up: gated(F.gelu, up(F.linear(a, p.tall))) * up(p.gate) + up(b),
    lambda a, b, p, up: gated(F.relu, up(F.linear(a, p.tall))),
    lambda a, b, p, up: up(F.linear(torch.cat([a, b], -1), p.tall.t(), p.bias)) * up(p.gate),
    lambda a, b, p, up: F.layer_norm(up(a), (16,), up(p.norm), up(p.bias)) * (1 + up(p.gate)) + up(b),
    lambda a, b, p, up: F.layer_norm(up(a), (16,)) * (1 + up(b)),
    lambda a, b, p, up: F.layer_norm(up(a), (16,)) + up(b),
    lambda a, b, p, up: rms(a.to(torch.promote_types(a.dtype, torch.float32)), p.norm),
    lambda a, b, p, up: rotated(up(a), up(p.cos), up(p.sin)),
    lambda a, b, p, up: rotated(F.rms_norm(up(a), (16,), up(p.norm), 1e-6), up(p.cos), up(p.sin)),
    lambda a, b, p, up: F.silu(F.group_norm(up(a), 2, up(p.norm[:4]), up(p.bias[:4]))),
    lambda a, b, p, up: torch.cat([a[:, :1], a[:, 1:]], 1),
    lambda a, b, p, up: attended(a),
    lambda a, b, p, up: by_matrices(F.rms_norm(up(a), (16,), up(p.norm), 1e-6), up(p.cos), up(p.sin)),
    lambda a, b, p, up: by_matrices(up(a), up(p.cos), up(p.sin)),
    lambda a, b, p, up: torch.addcmul(up(b), F.layer_norm(up(a), (16,)), 1 + up(p.gate)),
    lambda a, b, p, up: (y := F.layer_norm(up(a), (16,))).addcmul(y, up(p.gate)).add_(up(b)),
    lambda a, b, p, up: divided(F.linear(a, p.tall), up(b)),
]
EIGHT_BIT_CHAINS = [
    lambda a, b, p, up: up(b) + up(p.gate) * up(fp8(a, p.weight, p.bias)),
    lambda a, b, p, up: gated(F.gelu, up(fp8(a, p.tall))) * up(p.gate),
    lambda a, b, p, up: gated(F.relu, up(fp8(a, p.tall))),
    lambda a, b, p, up: up(fp8(torch.cat([a, b], -1), p.tall.t(), p.bias)) * up(p.gate) + up(b),
    lambda a, b, p, up: fp8(F.gelu(fp8(a, p.tall)), p.tall.t()),
    lambda a, b, p, up: fp8((F.layer_norm(up(a), (16,)) * (1 + up(p.gate)) + up(b)).to(a.dtype), p.weight),
    lambda a, b, p, up: fp8(F.rms_norm(a, (16,), p.norm, 1e-6), p.weight),
    lambda a, b, p, up: projections(F.layer_norm(a, (16,)), p),
    lambda a, b, p, up: fp8(a, p.weight),
    lambda a, b, p, up: fp8(torch.addcmul(up(b), F.layer_norm(up(a), (16,)), 1 + up(p.gate)).to(a.dtype), p.weight),
    lambda a, b, p, up: divided(fp8(a, p.tall), up(b)),
]
OTHERS = [
    lambda a, b, p, up: a + b,
    lambda a, b, p, up: a * p.gate,
    lambda a, b, p, up: a.reshape(8, 16).view(SHAPE),
    lambda a, b, p, up: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda a, b, p, up: F.dropout(a, 0.5, False),
    lambda a, b, p, up: a.detach(),
    lambda a, b, p, up: a.mul_(0.5),
    lambda a, b, p, up: a.add_(b.clone()),
    lambda a, b, p, up: F.relu(a, inplace=True),
]


class Parameters(NamedTuple):
    weight: torch.Tensor
    tall: torch.Tensor
    bias: torch.Tensor
    norm: torch.Tensor
    gate: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor


class Outcome(NamedTuple):
    """`gradients` is None if autograd refuses the program or the write."""

    tensors: list
    aliases: list
    gradients: tuple | None


class Program:
    def __init__(self, seed, device, chains):
        draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype = draw.choice([torch.float16] * 4 + [torch.bfloat16, torch.float32])
        self.native = draw.choice(["always", "never"])

        def noise(shape, size):
            return (size * torch.randn(shape, generator=generator)).to(device, self.dtype)

        def step(index):
            function = chains[(seed + index) % len(chains)] if draw.random() < 0.7 else draw.choice(OTHERS)
            return function, -draw.choice([1, 1, 2, 3]), -draw.randint(1, STREAMS), draw.random() < 0.7

        self.steps = [step(draw.randrange(99) if index else 0) for index in range(draw.randint(1, 4))]
        self.returned = [-1, *(-draw.randint(1, len(self.steps)) for _ in range(draw.randint(0, 2)))]
        gate = draw.choice([(16,), (2, 1, 16), SHAPE, ()]), draw.choice([1.0, 2.0**-6, 2.0**-13])
        norm, table = (16, draw.choice([1.0, 1.0, 2.0**14])), ((4, 16), draw.choice([1.0, 2.0**-4]))
        shapes = [((16, 16), 0.25), ((32, 16), 0.25), (16, 1.0), norm, gate, table, table]
        self.inputs = [noise(*x) for x in [*shapes, *((SHAPE, draw.choice(SIZES)) for _ in range(STREAMS))]]
        share = draw.choice([0, 0.3, 0.7, 1])
        self.trained = [draw.random() < share for _ in self.inputs]
        self.upstream = [noise(SHAPE, draw.choice(SIZES)) for _ in self.returned]
        self.written = [draw.randrange(len(self.inputs) + len(self.returned)) for _ in range(2)]

    def __call__(self, *inputs):
        parameters, values = Parameters(*inputs[:-STREAMS]), list(inputs[-STREAMS:])
        dtype = values[0].dtype
        wide = torch.promote_types(dtype, torch.float32)
        for function, a, b, guarded in self.steps:
            cast = wide if guarded else dtype
            values.append(function(values[a], values[b], parameters, lambda x, cast=cast: x.to(cast)).to(dtype))
        return [values[index] for index in self.returned]

    def outcome(self, function, dtype):
        leaves = [
            x.to(dtype, copy=True).requires_grad_(need) for x, need in zip(self.inputs, self.trained, strict=True)
        ]
        inputs = [x.clone() for x in leaves]
        outputs = function(*inputs)
        tensors = [*inputs, *outputs]
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        for index in self.written:
            tensors[index].mul_(0.5)
        loss = sum((x * grad).sum() for x, grad in zip(outputs, self.upstream, strict=True))
        gradients = ()
        if loss.requires_grad:
            try:
                gradients = torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], materialize_grads=True)
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error) or "modified inplace" in str(error)
                gradients = None
        return Outcome([x.detach() for x in tensors], list(map(storages.index, storages)), gradients)


def assert_as_accurate(ours, eager, exact):
    """Stop at the first overflow in eager mode, which may spoil what follows without making it infinite."""
    for got, theirs in zip(ours, eager, strict=True):
        assert (got.dtype, got.shape) == (theirs.dtype, theirs.shape)
    if not all(x.isfinite().all() for x in eager):
        return
    for got, theirs, wanted in zip(ours, eager, exact, strict=True):
        limits = torch.finfo(got.dtype)
        floor = max(4 * limits.eps, 1e-5) * (wanted.norm() + limits.smallest_normal * wanted.numel() ** 0.5)
        assert (got - wanted).norm() <= 3 * (theirs - wanted).norm() + floor


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's overflows.
@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.parametrize("chains", [CHAINS, EIGHT_BIT_CHAINS], ids=["exact", "8-bit"])
def test_a_random_program_behaves_as_in_eager_mode(seed, device, chains):
    program = Program(seed, device, chains)
    eager, exact = (program.outcome(program, dtype) for dtype in (program.dtype, torch.float64))
    with tt.settings(tune="off", native=program.native):
        ours = program.outcome(rewritten(program)[0], program.dtype)
    assert ours.aliases == eager.aliases
    assert_as_accurate(ours.tensors, eager.tensors, exact.tensors)
    if eager.gradients is not None:
        assert ours.gradients is not None
        if exact.gradients is not None and all(x.isfinite().all() for x in eager.tensors):
            assert_as_accurate(ours.gradients, eager.gradients, exact.gradients)
