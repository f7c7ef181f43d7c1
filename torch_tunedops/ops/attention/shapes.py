"""SDPA's rules for shapes and dtypes, and the layout of its result. Works on real and on symbolic sizes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from torch_tunedops._compat.pytorch import FUSED_SDPA_RANKS
from torch_tunedops.library.checks import known
from torch_tunedops.runtime.layout import Layout, dense_strides, with_strides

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
    if known(key.shape[-1] != query.shape[-1]):
        raise RuntimeError(f"key must have the head dim of query, {query.shape[-1]}, but has {key.shape[-1]}")
    if known(value.shape[-2] != key.shape[-2]):
        raise RuntimeError(f"value must have the length of key, {key.shape[-2]}, but has {value.shape[-2]}")

    scores = _broadcast(query.shape[:-2], _leading("key", key, query, enable_gqa), "key")
    leading = _broadcast(scores, _leading("value", value, query, enable_gqa), "value")
    if attn_mask is not None:
        _check_mask(attn_mask, query, (*scores, query.shape[-2], key.shape[-2]))
    return (*leading, query.shape[-2], value.shape[-1])


def output_layout(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor | None, enable_gqa: bool
) -> Layout:
    shape = output_shape(query, key, value, attn_mask, enable_gqa)
    return Layout(shape, output_strides(query, shape), query.dtype)


def check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout_p must be between 0 and 1, but is {dropout_p}")


def is_commonplace(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """A quick test for the usual valid, non-empty call, on real sizes."""
    q, k = query.shape, key.shape
    return (
        len(q) == len(k) == 4
        and k == value.shape
        and (q[0], q[1], q[3]) == (k[0], k[1], k[3])
        and q[0] * q[1] * q[2] * q[3] * k[2] > 0
        and query.dtype == key.dtype == value.dtype in _DTYPES
        and query.device == key.device == value.device
    )


def output_strides(query: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Lay the result out as PyTorch does: densely, and in the query's order wherever it has a fused kernel."""
    order = list(range(len(shape)))
    if query.dim() == len(shape) in FUSED_SDPA_RANKS:
        # A dim that is broadcast or has one entry has no place in memory, and keeps its place in the shape.
        placed = [d for d in order[:-1] if not (known(query.shape[d] == 1) or known(query.stride(d) == 0))]
        for i, j in itertools.combinations(placed, 2):
            if known(query.stride(order[i]) < query.stride(order[j])):
                order[i], order[j] = order[j], order[i]
    return dense_strides(shape, order)


def in_output_layout(result: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Give PyTorch's result the layout that a compiled graph was built for."""
    found = result.stride()
    if len(found) == 4 and found == query.stride() and found[3] == 1 and result.shape == query.shape:
        return result
    return with_strides(result, output_strides(query, result.shape))


def is_empty(shape: Sequence[int], key: torch.Tensor) -> bool:
    return any(known(size == 0) for size in (*shape, key.shape[-2]))


def _leading(name: str, tensor: torch.Tensor, query: torch.Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """Return the dims before the last two, with grouped heads counted as the query's."""
    if not enable_gqa or known(tensor.shape[-3] == query.shape[-3]):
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
        if known(a != b) and known(a != 1) and known(b != 1):
            hint = "; to share heads, pass enable_gqa=True" if dim == rank - 1 and 0 < b < a and a % b == 0 else ""
            raise RuntimeError(
                f"the leading dims of {name}, {tuple(theirs)}, do not broadcast with {tuple(ours)}{hint}"
            )
        result.append(b if known(a == 1) else a)
    return tuple(result)


def _check_mask(mask: torch.Tensor, query: torch.Tensor, scores: tuple[int, ...]) -> None:
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(f"attn_mask must be bool, float32 or the dtype of query, {query.dtype}, but is {mask.dtype}")
    if mask.device != query.device:
        raise RuntimeError(f"attn_mask must be on the device of query, {query.device}, but is on {mask.device}")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(known(size != wanted) and known(size != 1) for size, wanted in pairs):
        raise RuntimeError(f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the scores, {scores}")
