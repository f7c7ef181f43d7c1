"""Attention's rules for `torch.vmap`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tunedops.library.batching import Batch, padded
from torch_tunedops.ops.attention import arguments
from torch_tunedops.ops.attention.arguments import AttentionArgs

Tensor = torch.Tensor

_HEAD_DIMS = {"query": -3, "key": -3, "value": -3, "attn_mask": -3, "slopes": -1, "sink": -1}


def sdpa(batch: Batch) -> Tensor:
    """Keep to four dims in all, since PyTorch's fused kernels take no more."""
    shape = batch.sample.shape
    leading = (batch.size, *shape[:-3])
    folded = {}
    for name, x in batch.arguments.items():
        if isinstance(x, Tensor) and (name != "attn_mask" or batch.has(name) or x.dim() > 3):
            x = padded(batch.full(name), max(len(shape), 3))
            folded[name] = x.expand(*leading, *x.shape[-3:]).reshape(math.prod(leading), *x.shape[-3:])
    return batch.call(**folded).view(batch.size, *shape)


def with_lse(
    forward: Callable[..., tuple[Tensor, Tensor]], info: Any, in_dims: Sequence[int | None], *args: Any
) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    """The batch joins the heads, a dim that packed sequences, slopes and sinks all have."""
    call, size = AttentionArgs(*args), info.batch_size
    batched = {
        name: x.movedim(d, 0) for name, x, d in zip(AttentionArgs._fields, args, in_dims, strict=True) if d is not None
    }
    blanks = {name: x.new_empty(()).expand(x.shape[1:]) if size == 0 else x[0] for name, x in batched.items()}
    shape = arguments.output_shape(_with(call, blanks))
    if size == 0:
        link = sum(x[None][:0].sum() for x in call if isinstance(x, Tensor) and x.requires_grad)  # For backward.
        out = call.query.new_empty(0, *shape) + link
        return (out, out.sum(-1, dtype=call.precision)), (0, 0)
    if call.dropout_p or batched.keys() - _HEAD_DIMS.keys():  # Each head has a mask of its own, and all share offsets.
        results = [forward(*_with(call, {name: x[i] for name, x in batched.items()})) for i in range(size)]
        return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)

    folded = {}
    for name, dim in _HEAD_DIMS.items():
        if (x := getattr(call, name)) is None:
            continue
        if name == "attn_mask" and name not in batched and (x.dim() < 3 or x.shape[dim] == 1):
            continue
        x = batched.get(name, x[None])
        if name == "attn_mask":
            x = x[(slice(None), *[None] * (5 - x.dim()))].expand(-1, -1, shape[1], -1, -1)
        folded[name] = x.expand(size, *x.shape[1:]).movedim(0, dim - 1).flatten(dim - 1, dim)
    return tuple(x.unflatten(1, (size, shape[1])) for x in forward(*_with(call, folded))), (1, 1)


def _with(call: AttentionArgs, tensors: dict[str, Tensor]) -> AttentionArgs:
    """The op takes the small tensors only if they are contiguous."""
    large = ("query", "key", "value", "attn_mask")
    changes: dict[str, Any] = {name: x if name in large else x.contiguous() for name, x in tensors.items()}
    return call._replace(**changes)
