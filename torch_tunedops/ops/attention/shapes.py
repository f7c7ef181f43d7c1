"""SDPA's rules for shapes and dtypes, and the layout of its result. Works on real and on symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def output_shape(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor | None, enable_gqa: bool
) -> tuple[int, ...]:
    """Check a call's tensors and return the shape of its result. Raises what PyTorch would, naming the argument."""
    for name, tensor in [("query", query), ("key", key), ("value", value)]:
        if tensor.dim() < 2:
            raise RuntimeError(f"{name} must have at least 2 dims, but has shape {tuple(tensor.shape)}")
        if enable_gqa and tensor.dim() < 3:
            raise IndexError(f"enable_gqa needs a dim for heads, but {name} has shape {tuple(tensor.shape)}")
        if tensor.dtype != query.dtype:
            raise RuntimeError(f"{name} must have the dtype of query, {query.dtype}, but has {tensor.dtype}")
        if tensor.device != query.device:
            raise RuntimeError(f"{name} must be on the device of query, {query.device}, but is on {tensor.device}")
    if query.dtype not in _DTYPES:
        raise RuntimeError(f"query must be float16, bfloat16, float32 or float64, but is {query.dtype}")
    if key.shape[-1] != query.shape[-1]:
        raise RuntimeError(f"key must have the head dim of query, {query.shape[-1]}, but has {key.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise RuntimeError(f"value must have the length of key, {key.shape[-2]}, but has {value.shape[-2]}")

    scores = _broadcast(query.shape[:-2], _leading("key", key, query, enable_gqa), "key")
    leading = _broadcast(scores, _leading("value", value, query, enable_gqa), "value")
    if attn_mask is not None:
        _check_mask(attn_mask, query, (*scores, query.shape[-2], key.shape[-2]))
    return (*leading, query.shape[-2], value.shape[-1])


def output_strides(query: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Lay the result out densely, with its dims in the query's order, as PyTorch's fused kernels do."""
    order = list(range(len(shape)))
    added = len(shape) - query.dim()
    # A dim that is broadcast or has one entry has no place in memory, and keeps its place in the shape.
    placed = [dim for dim in range(query.dim() - 1) if query.shape[dim] != 1 and query.stride(dim) != 0]
    for place, dim in zip(placed, sorted(placed, key=lambda dim: -query.stride(dim)), strict=True):
        order[added + place] = added + dim
    return dense_strides(shape, order)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides that store dims in `order`, outermost first, with no gaps."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= torch.sym_max(shape[dim], 1)
    return tuple(strides)


def _leading(name: str, tensor: torch.Tensor, query: torch.Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """Return the dims before the last two, with grouped heads counted as the query's."""
    if not enable_gqa or tensor.shape[-3] == query.shape[-3]:
        return tuple(tensor.shape[:-2])
    heads = query.shape[-3]
    if tensor.shape[-3] == 0 or heads % tensor.shape[-3] != 0:
        raise RuntimeError(f"the number of heads in {name}, {tensor.shape[-3]}, must divide that in query, {heads}")
    return (*tensor.shape[:-3], heads)


def _broadcast(ours: Sequence[int], theirs: Sequence[int], name: str) -> tuple[int, ...]:
    rank = max(len(ours), len(theirs))
    padded = [(1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (ours, theirs)]
    result = []
    for dim, (a, b) in enumerate(zip(*padded, strict=True)):
        if a != 1 and b != 1 and a != b:
            hint = "; to share heads, pass enable_gqa=True" if dim == rank - 1 and 0 < b < a and a % b == 0 else ""
            raise RuntimeError(
                f"the leading dims of {name}, {tuple(theirs)}, do not broadcast with {tuple(ours)}{hint}"
            )
        result.append(b if a == 1 else a)
    return tuple(result)


def _check_mask(mask: torch.Tensor, query: torch.Tensor, scores: tuple[int, ...]) -> None:
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(f"attn_mask must be bool, float32 or the dtype of query, {query.dtype}, but is {mask.dtype}")
    if mask.device != query.device:
        raise RuntimeError(f"attn_mask must be on the device of query, {query.device}, but is on {mask.device}")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise RuntimeError(f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the scores, {scores}")
