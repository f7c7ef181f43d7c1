"""The same results from PyTorch's ops."""

from __future__ import annotations

import contextlib

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops.ops.matmul.native import finish
from torch_tunedops.ops.vector.quantize.op import quantized

Tensor = torch.Tensor


def dequantized(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Every 8-bit number is exact in `dtype`, so only the scaled one is rounded."""
    return weight.to(dtype).mul_(scale.reshape(-1, 1) if scale.dim() else scale)


def product(
    input: Tensor,
    input_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    dtype: str,
    fast_accum: bool,
) -> list[Tensor]:
    """`_scaled_product`. Its sums have the range of float32, whatever the result's dtype."""
    result = getattr(torch, dtype)
    rows = input.unsqueeze(0).flatten(0, -2)
    wide = torch.float32 if result == torch.float32 else torch.bfloat16
    x = _affine(rows, input_scale.reshape(-1, 1), weight, weight_scale.reshape(1, -1), bias, wide, fast_accum)
    x = x.view(*input.shape[:-1], len(weight))
    if activation is not None or gate is not None or residual is not None:
        x = finish(x.float() if result == torch.float16 else x, activation, gate, residual)
    if result.itemsize == 1:
        return list(quantized(x, result))
    return [(x.to(result) if residual is None else x).contiguous()]


def _affine(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    """`b` is (n, k), with a row of scales."""
    (m, k), n, sums = a.shape, len(b), None
    if a.is_cuda and a.numel() and n and not (k % 16 or n % 16 or (a.data_ptr() | b.data_ptr()) % 16):
        with contextlib.suppress(RuntimeError, ValueError):  # What the two kernels take depends on the GPU.
            if a.dtype == torch.int8:
                sums = pytorch.int_mm(a.contiguous(), b.contiguous().t())
            elif dtype == torch.bfloat16:
                if a_scale.numel() > 1 or b_scale.numel() > 1:
                    a_scale, b_scale = a_scale.expand(m, 1).contiguous(), b_scale.expand(1, n).contiguous()
                fused = bias.contiguous() if bias is not None and bias.dtype == dtype else None
                factors = a.contiguous(), b.contiguous().t(), a_scale, b_scale
                x = pytorch.scaled_mm(*factors, fused, out_dtype=dtype, use_fast_accum=fast_accum)
                return x if bias is None or fused is not None else x + bias
    x = (a.float() @ b.float().t() if sums is None else sums) * b_scale
    return (x.mul_(a_scale) if bias is None else torch.addcmul(bias, x, a_scale)).to(dtype)
