"""A small call of each public op, and the same call in PyTorch's ops. Uses none of our code but the op."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_tunedops  # noqa: F401
from tests.ops.attention import oracle

ACTIVATIONS = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "swiglu": lambda x: x.chunk(2, -1)[0] * F.silu(x.chunk(2, -1)[1]),
}


def attention(query, key, value, attn_mask=None, is_causal=False, enable_gqa=False):
    return oracle.formula(oracle.Call(query, key, value, attn_mask, is_causal, None, enable_gqa)).to(query.dtype)


def linear(input, weight, bias=None, activation=None, gate=1, residual=0):
    return residual + gate * ACTIVATIONS[activation](F.linear(input, weight, bias))


def rms_norm(input, weight=1):
    return input * (input.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def layer_norm(input, weight=1, bias=0, scale=0, shift=0):
    return (F.layer_norm(input, input.shape[-1:]) * weight + bias) * (1 + scale) + shift


def rope(input, cos, sin, norm_weight=None):
    x = input if norm_weight is None else rms_norm(input, norm_weight)
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def group_norm(input, num_groups, weight, bias, activation=None):
    return ACTIVATIONS[activation](F.group_norm(input, num_groups) * weight[:, None] + bias[:, None])


EXPRESSIONS = {
    "flash_attn": attention,
    "matmul": lambda a, b: a @ b,
    "linear": linear,
    "add": lambda input, other, alpha=1: input + alpha * other,
    "gated_residual": lambda residual, input, gate: residual + gate * input,
    "gated_activation": lambda value, gate, activation: value * ACTIVATIONS[activation](gate),
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "rope": rope,
    "group_norm": group_norm,
}


class Sample(NamedTuple):
    """A call. The three ways to make it each take the tensors, in the order of `shapes`."""

    op: str
    shapes: dict
    options: dict

    @classmethod
    def of(cls, op, **arguments):
        """A tuple stands for a tensor of that shape."""
        shapes = {name: x for name, x in arguments.items() if isinstance(x, tuple)}
        return cls(op, shapes, {name: x for name, x in arguments.items() if name not in shapes})

    @property
    def dtype(self):
        return torch.float16 if self.op == "flash_attn" else torch.float32

    def tensors(self, seed=0):
        return [oracle.noise(*x, dtype=self.dtype, seed=10 * seed + i) for i, x in enumerate(self.shapes.values())]

    def named(self, tensors):
        return {**dict(zip(self.shapes, tensors, strict=True)), **self.options}

    def ours(self, *tensors):
        return getattr(torch.ops.tuned, self.op)(**self.named(tensors))

    def private(self, *tensors):
        """As a compiled or exported graph makes it."""
        public, private = (getattr(torch.ops.tuned, name).default for name in (self.op, f"_{self.op}_infer"))
        arguments = {x.name: x.default_value for x in public._schema.arguments} | self.named(tensors)
        return private(*(arguments[x.name] for x in private._schema.arguments))

    def theirs(self, *tensors):
        return EXPRESSIONS[self.op](**self.named(tensors))

    def exact(self, *tensors):
        return self.theirs(*(x.double() for x in tensors))


SAMPLES = {
    sample.op: sample
    for sample in [
        Sample.of(
            "flash_attn", query=(2, 2, 5, 16), key=(2, 1, 6, 16), value=(2, 1, 6, 16), attn_mask=(5, 6), enable_gqa=True
        ),
        Sample.of("matmul", a=(2, 5, 8), b=(8, 6)),
        Sample.of(
            "linear", input=(2, 5, 8), weight=(12, 8), bias=(12,), activation="swiglu", gate=(2, 1, 6), residual=(5, 6)
        ),
        Sample.of("add", input=(2, 5, 8), other=(8,), alpha=2),
        Sample.of("gated_residual", residual=(2, 5, 8), input=(2, 5, 8), gate=(8,)),
        Sample.of("gated_activation", value=(2, 5, 8), gate=(5, 8), activation="gelu"),
        Sample.of("rms_norm", input=(2, 5, 8), weight=(8,)),
        Sample.of("layer_norm", input=(2, 5, 8), weight=(8,), bias=(8,), scale=(2, 1, 8), shift=(8,)),
        Sample.of("rope", input=(2, 5, 8), cos=(5, 8), sin=(5, 8), norm_weight=(8,)),
        Sample.of("group_norm", input=(2, 4, 6), num_groups=2, weight=(4,), bias=(4,), activation="silu"),
    ]
}


def assert_near(found, exact, dtype):
    """Allow a few roundings to `dtype`. A wrong rule errs by about the size of the result."""
    assert (found.shape, found.dtype) == (exact.shape, dtype)
    error = float((found.detach().double() - exact.detach()).norm())
    assert error <= (2 if dtype.itemsize == 2 else 8) * torch.finfo(dtype).eps * float(exact.detach().norm())


def kernels(calls):
    """List the ops that a trace saw, and insist that our kernels served them."""
    assert [call for call in calls if call.implementation == "native"] == []
    return [call.op for call in calls]
