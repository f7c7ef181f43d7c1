"""Calls of `scaled_linear`, and their results in float64."""

from typing import NamedTuple

import torch

from torch_tunedops.ops.matmul.native import finish
from torch_tunedops.ops.vector.quantize.op import quantized
from torch_tunedops.runtime.layout import PRECISIONS


class Call(NamedTuple):
    input: torch.Tensor
    weight: torch.Tensor
    weight_scale: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str | None = None
    gate: torch.Tensor | None = None
    residual: torch.Tensor | None = None

    def ours(self):
        epilogue = dict(activation=self.activation, gate=self.gate, residual=self.residual)
        return torch.ops.tuned.scaled_linear(*self[:4], **epilogue)

    def rounded(self):
        """Return the arguments of `_scaled_product`, but for the last two."""
        return *quantized(self.input, self.weight.dtype), *self[1:]

    def exact(self, input=None):
        x = self.input.double() if input is None else input
        x = x @ (self.weight.double() * self.weight_scale.double().reshape(-1, 1)).T
        return finish(x if self.bias is None else x + self.bias.double(), *self[4:])

    def exact_after_rounding(self):
        rows, scales = self.rounded()[:2]
        return self.exact(rows.double() * scales.double())


def make(device, precision, rows, n, k, activation=None, terms="b", dtype=torch.bfloat16):
    """`terms` has b for a bias, g for a gate, r for a residual, and s for one scale for the whole weight.

    G is a float32 gate for each token, and R a float32 residual.
    """
    generator = torch.Generator().manual_seed(0)
    rows = (rows,) if isinstance(rows, int) else rows
    channels = 2 * n if activation in ("geglu", "swiglu") else n

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    weight = draw(channels, k) * draw(channels, 1).exp() / k**0.5
    small, scale = quantized(weight.view(1, -1) if "s" in terms else weight, PRECISIONS[precision])
    return Call(
        (draw(*rows, k) * (draw(*rows, 1) / 2).exp()).to(dtype),
        small.view_as(weight),
        scale.squeeze(),
        draw(channels).to(dtype) if "b" in terms else None,
        activation,
        draw(*rows[:-1], 1, n).to(dtype) if "g" in terms else draw(*rows, n) if "G" in terms else None,
        draw(*rows, n).to(dtype) if "r" in terms else draw(*rows, n) if "R" in terms else None,
    )


def error(x, exact):
    return float((x.double() - exact).norm() / exact.norm())
