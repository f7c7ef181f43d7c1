"""`flash_attn.ops.triton.layer_norm`, in PyTorch's ops.

Every argument is served: a program that can import these gives up its own fallback.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

__all__ = ["RMSNorm", "layer_norm_fn", "rms_norm_fn"]

Tensor = torch.Tensor
Result = Tensor | tuple[Tensor | None, ...]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    *,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Result:
    """Normalise the sum of `x` and `x1`, each after dropout, and `residual`.

    The result is followed by that for `weight1`, the sum (`prenorm`) and the two masks, where they are asked for.
    """
    total, mask = _dropout(x.float() if rowscale is None else x.float() * rowscale[..., None], dropout_p)
    mask1 = None
    if x1 is not None:
        x1, mask1 = _dropout(x1.float(), dropout_p)
        total = total + x1
    if residual is not None:
        total = total + residual
    unit = (F.rms_norm if is_rms_norm else F.layer_norm)(total, x.shape[-1:], eps=eps)

    def scaled(weight: Tensor, bias: Tensor | None) -> Tensor:
        y = unit * (weight.float() + 1 if zero_centered_weight else weight)
        return (y if bias is None else y + bias).to(out_dtype or x.dtype)

    first = scaled(weight, bias) if out is None else out.copy_(scaled(weight, bias))
    others: list[Tensor | None] = [] if weight1 is None else [scaled(weight1, bias1)]
    if residual_out is not None:
        residual_out.copy_(total)
    if prenorm:
        dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
        others.append(total.to(dtype) if residual_out is None else residual_out)
    if return_dropout_mask:
        others += [mask, mask1]
    return (first, *others) if others else first


def rms_norm_fn(*args: Any, **kwargs: Any) -> Result:
    return layer_norm_fn(*args, **kwargs, is_rms_norm=True)


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor | None]:
    return torch.native_dropout(x, p, True) if p else (x, None)


class RMSNorm(torch.nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight, self.bias = eps, zero_centered_weight, None
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Result:
        dropout_p = self.drop.p if self.training and self.drop is not None else 0.0
        options = (self.eps, dropout_p, None, prenorm, residual_in_fp32, self.zero_centered_weight)
        return rms_norm_fn(x, self.weight, self.bias, residual, None, None, None, *options)
