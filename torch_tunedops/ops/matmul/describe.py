"""Reduce a valid call of `matmul` or `linear` to its problem, or say why PyTorch must serve it."""

from __future__ import annotations

from dataclasses import replace

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops.arch import Arch
from torch_tunedops.library.checks import require_readable
from torch_tunedops.ops.matmul import shapes
from torch_tunedops.ops.matmul.problem import Problem, readable_apart, reduce_call
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.tuning.contract import Unsupported

Tensor = torch.Tensor


def matmul(arch: Arch, a: Tensor, b: Tensor) -> Problem:
    require_readable(a, b)
    shape = shapes.matmul_shape(a, b)
    left, right = _as_matrix(a), Layout.of(b) if b.dim() > 1 else _transposed(_as_matrix(b))
    leading = shape[: len(shape) - (a.dim() > 1) - (b.dim() > 1)]
    problem = reduce_call((*leading, left.shape[-2], right.shape[-1]), left, right, a.dtype)
    return replace(problem, shape=shape, tf32=_tf32(arch, a))


def linear(
    arch: Arch,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    saves: bool = False,
    rest: Tensor | None = None,
) -> Problem:
    """`rest` holds further features, which follow those of `input`."""
    require_readable(input, weight, bias, gate, residual)
    if rest is not None and not readable_apart(input, rest):
        raise Unsupported("the kernels cannot read the two parts of this input where they are")
    shape = shapes.linear_shape(input, weight, bias, activation, gate, residual, rest)
    out = dense(shape, shapes.linear_dtype(input, residual))
    problem = affine(input, weight, bias, activation, gate, residual, out)
    return replace(problem, saves=bool(saves), tf32=_tf32(arch, input), seam=0 if rest is None else input.shape[-1])


def affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Layout,
) -> Problem:
    """An input that is narrower than the weight stands for a dense one of the weight's width."""
    if weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        raise Unsupported("the kernels take a weight of two dims and a bias of one")
    biased, gated, added = (None if x is None else Layout.of(x) for x in (bias, gate, residual))
    left, right = _as_matrix(input), _transposed(Layout.of(weight))
    if left.shape[-1] != weight.shape[1]:
        left = dense((*left.shape[:-1], weight.shape[1]), input.dtype)
    problem = reduce_call((1, *out.shape), left, right, out.dtype, biased, gated, added, activation)
    return replace(problem, shape=out.shape)


def _tf32(arch: Arch, x: Tensor) -> bool:
    return x.dtype == torch.float32 and arch.vendor != "amd" and pytorch.allows_tf32()


def _as_matrix(x: Tensor) -> Layout:
    found = Layout.of(x)
    return found if x.dim() > 1 else Layout((1, *found.shape), (0, *found.strides), x.dtype, found.misalignment)


def _transposed(x: Layout) -> Layout:
    return Layout(x.shape[::-1], x.strides[::-1], x.dtype, x.misalignment)
