"""Calls for tests, their float64 results, and the error that a kernel may make. Uses none of our code."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.ops.attention.oracle import noise

FUNCTIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "geglu": lambda x: x.chunk(2, -1)[0] * F.gelu(x.chunk(2, -1)[1]),
    "swiglu": lambda x: x.chunk(2, -1)[0] * F.silu(x.chunk(2, -1)[1]),
}


class Linear(NamedTuple):
    """The fields are in the order that the dispatcher takes them."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str | None = None
    gate: torch.Tensor | None = None
    residual: torch.Tensor | None = None

    op = "linear"

    def ours(self):
        return torch.ops.tuned.linear(*self[:3], activation=self.activation, gate=self.gate, residual=self.residual)

    def theirs(self):
        y = FUNCTIONS[self.activation](F.linear(*self[:3]))
        y = y if self.gate is None else self.gate * y
        return y.to(self.input.dtype) if self.residual is None else (self.residual + y).to(self.residual.dtype)


class Matmul(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor

    op = "matmul"

    def ours(self):
        return torch.ops.tuned.matmul(*self)

    def theirs(self):
        return torch.matmul(*self)


def mapped(call, change):
    return type(call)(*(change(x) if isinstance(x, torch.Tensor) else x for x in call))


def linear(lead, n, k, activation=None, *, dtype=torch.bfloat16, bias=True, gate=None, residual=None, seed=0):
    """`n` is the output's width. `gate` and `residual` are shapes without it, or a shape and a dtype."""
    lead, rows = (lead,) if isinstance(lead, int) else lead, 2 * n if activation in ("geglu", "swiglu") else n

    def term(spec, seed):
        if spec is None:
            return None
        own = spec[-1] if spec and isinstance(spec[-1], torch.dtype) else None
        return noise(*(spec[:-1] if own else spec), n, dtype=own or dtype, seed=seed)

    weight = (noise(rows, k, dtype=torch.float32, seed=seed + 1) / max(k, 1) ** 0.5).to(dtype)
    vector = noise(rows, dtype=dtype, seed=seed + 2) if bias else None
    input = noise(*lead, k, dtype=dtype, seed=seed)
    return Linear(input, weight, vector, activation, term(gate, seed + 3), term(residual, seed + 4))


def matmul(a, b, dtype=torch.bfloat16):
    return Matmul(noise(*a, dtype=dtype), noise(*b, dtype=dtype, seed=1))


def fresh(x):
    return x.detach().clone(memory_format=torch.contiguous_format)


def assert_close(out, exact, theirs, label="", eps=None):
    """Allow twice PyTorch's error against float64, plus what rounding a few numbers may cost."""
    assert (out.shape, out.dtype, out.device) == (theirs.shape, theirs.dtype, theirs.device), label
    if out.numel() == 0:
        return
    # In float32, another order of summing is worth a few units in the last place.
    eps = eps or max(torch.finfo(out.dtype).eps, 2**-20)
    unit = eps * float(exact.abs().max())
    ours, baseline = ((x.detach().double() - exact).abs() for x in (out, theirs))
    allowed = max(2 * float(baseline.norm()), eps / 2 * float(exact.norm())) + unit
    assert float(ours.norm()) <= allowed, f"{label} the L2 error is {ours.norm():.3g}, where {allowed:.3g} is allowed"
    allowed = 3 * float(baseline.max()) + 2 * unit
    assert float(ours.max()) <= allowed, f"{label} the worst error is {ours.max():.3g}, where {allowed:.3g} is allowed"


def assert_right(out, call, label="", eps=None):
    call = mapped(call, fresh)
    assert_close(out, mapped(call, torch.Tensor.double).theirs(), call.theirs(), label, eps)
