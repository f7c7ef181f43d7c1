"""Attention's formula in PyTorch's ops, with the kernels' dropout mask. It shares no code with them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_tunedops.ops.attention import arguments
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.problem import LOWEST_LSE, dropout_threshold
from torch_tunedops.runtime.layout import Layout

Tensor = torch.Tensor

_SCORES_AT_ONCE = 2**24
_WORD = 0xFFFFFFFF


class _Tokens(NamedTuple):
    """For each token: its sequence, or -1 if none has it, its place in that, and that sequence's length."""

    sequence: Tensor
    position: Tensor
    length: Tensor


def attend(call: AttentionArgs, rows: slice | list[int] = slice(None)) -> tuple[Tensor, Tensor]:
    """Return some rows' output and log-sum-exp, differentiably and in `call.precision`."""
    scores, _, boosts = _scores(call, rows)
    sink = scores.new_full((), -math.inf) if call.sink is None else call.sink[:, None, None]
    sink = sink.where(_tokens(call.query, call.query_starts).sequence[:, None, rows, None] >= 0, -math.inf)
    scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    top = scores.detach().amax(-1, keepdim=True)
    empty = top == -math.inf
    weights = (scores - top.masked_fill(empty, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
    out = (weights[..., :-1] * (boosts / total)) @ _for_each_head(call, call.value)
    return out, (top + total.log()).squeeze(-1)


def forward(*args: Any) -> tuple[Tensor, Tensor]:
    """The forward op. It takes a few rows at a time, so that memory stays linear in the length."""
    call = AttentionArgs(*args)
    out, lse = _allocated(call, arguments.forward_layouts(call))
    for rows in _chunks(call):
        out[:, :, rows], lse[:, :, rows] = attend(call, rows)
    return out, lse


def backward(*args: Any) -> list[Tensor]:
    """The backward op."""
    saved, call = arguments.split(args)
    results = _allocated(call, arguments.backward_layouts(saved, call))
    to_query, to_key, to_value, *extras = results
    query, grad, out = (_used(x, call.query_starts).to(call.precision) for x in (call.query, saved.grad, saved.out))
    key, value = _for_each_head(call, call.key), _for_each_head(call, call.value)
    lse = usable_lse(saved.lse)
    key_total, value_total = torch.zeros_like(key), torch.zeros_like(value)
    for rows in _chunks(call):
        scores, derivative, boosts = _scores(call, rows)
        weights = (scores - lse[:, :, rows, None]).exp()
        value_total += (weights * boosts).mT @ grad[:, :, rows]
        to_weights = grad[:, :, rows] @ value.mT * boosts
        delta = (weights * to_weights).sum(-1)  # This is the sum of grad * out, without the output's rounding.
        if call.sink is None:  # In ring attention the saved results are those of more keys than the call has.
            total = (grad[:, :, rows] * out[:, :, rows]).sum(-1)
            delta = delta.where(weights.sum(-1) > 1 - 2**-10, total)
        delta = delta - (0 if saved.grad_lse is None else saved.grad_lse[:, :, rows])
        if call.sink is not None:
            extras[0][:, :, rows] = delta
        change = weights * (to_weights - delta[..., None])
        if saved.to_mask:
            extras[-1][:, :, rows] = change
        change *= derivative * call.factor
        to_query[:, :, rows] = change @ key
        key_total += change.mT @ query[:, :, rows]
    for result, total in [(to_key, key_total), (to_value, value_total)]:
        result.copy_(total.unflatten(1, (result.shape[1], _group(call, result))).sum(2))
    return results


def usable_lse(lse: Tensor) -> Tensor:
    """Leave a row no weights if its log-sum-exp is too low to tell them."""
    return lse.masked_fill(lse < LOWEST_LSE * (2**29 if lse.dtype == torch.float64 else 1), math.inf)


def _allocated(call: AttentionArgs, layouts: list[Layout]) -> list[Tensor]:
    return [call.query.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in layouts]


def _chunks(call: AttentionArgs) -> Iterator[slice]:
    step = max(1, _SCORES_AT_ONCE // max(1, math.prod(call.query.shape[:2]) * call.key.shape[2]))
    return (slice(start, start + step) for start in range(0, call.query.shape[2], step))


def _group(call: AttentionArgs, x: Tensor) -> int:
    return call.query.shape[1] // max(x.shape[1], 1)


def _for_each_head(call: AttentionArgs, x: Tensor) -> Tensor:
    return _used(x, call.key_starts).to(call.precision).repeat_interleave(_group(call, x), 1)


def _used(x: Tensor, starts: Tensor | None) -> Tensor:
    """Tokens outside every sequence may hold anything, and zero times NaN would spread it."""
    return x if starts is None else x.where(_tokens(x, starts).sequence[:, None, :, None] >= 0, 0)


def _scores(call: AttentionArgs, rows: slice | list[int]) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """Return the scores, the derivative of the cap, and what dropout multiplies each weight by."""
    scores = (
        _used(call.query, call.query_starts)[:, :, rows].to(call.precision)
        @ _for_each_head(call, call.key).mT
        * call.factor
    )
    queries = _Tokens(*(x[:, None, rows, None] for x in _tokens(call.query, call.query_starts)))
    keys = _Tokens(*(x[:, None, None, :] for x in _tokens(call.key, call.key_starts)))
    offset = keys.position - queries.position - (keys.length - queries.length) * call.bottom_right

    derivative: Tensor | float = 1.0
    if call.softcap:
        squashed = (scores / call.softcap).tanh()
        scores, derivative = squashed * call.softcap, 1 - squashed.square()
    heads = torch.arange(scores.shape[1], device=scores.device)[:, None, None]
    if call.slopes is not None:
        if call.slopes.dim() == 1:
            slopes = call.slopes[heads]
        else:  # A last row is added for the tokens that no sequence has.
            slopes = torch.nn.functional.pad(call.slopes, (0, 0, 0, 1))[queries.sequence, heads]
        scores = scores - slopes * offset.abs()
    visible = (queries.sequence == keys.sequence) & (queries.sequence >= 0)
    if call.left >= 0:
        visible = visible & (offset >= -call.left)
    if call.right >= 0:
        visible = visible & (offset <= call.right)
    if call.attn_mask is not None:
        mask = call.attn_mask.expand(*call.query.shape[:3], call.key.shape[2])[:, :, rows]
        visible, scores = (visible & mask, scores) if mask.dtype == torch.bool else (visible, scores + mask)
    scores = scores.masked_fill(~visible, -math.inf)
    if call.seed is None or not call.dropout_p:
        return scores, derivative, 1.0
    words = _random_words(call.seed, queries.sequence, heads, queries.position, keys.position)
    boost = 1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0
    return scores, derivative, (words >= dropout_threshold(call.dropout_p)).to(scores.dtype) * boost


def _tokens(x: Tensor, starts: Tensor | None) -> _Tokens:
    """Each result is (batch, length)."""
    batch, length = x.shape[0], x.shape[2]
    index = torch.arange(length, device=x.device).expand(batch, length)
    if starts is None:
        sequence = torch.arange(batch, device=x.device)[:, None].expand(batch, length)
        return _Tokens(sequence, index, torch.full_like(index, length))
    starts = starts.long().clamp(0, length)
    after = torch.searchsorted(starts, index.contiguous(), right=True)
    sequence = (after - 1).masked_fill(after == starts.shape[0], -1)
    return _Tokens(sequence, index - starts[sequence], starts[sequence + 1] - starts[sequence])


def _random_words(seed: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """Return dropout's int32 for each weight. An int64 product wraps, which keeps the 32 bits wanted."""

    def scramble(index: Tensor, salt: Tensor) -> Tensor:
        x = (index * 0x9E3779B1 + salt) & _WORD
        x = ((x ^ (x >> 16)) * 0x7FEB352D) & _WORD
        return x ^ (x >> 15)

    row_salt, key_salt = scramble(head, scramble(batch, seed)), scramble(batch, scramble(head, seed >> 32))
    return (((scramble(row, row_salt) | 1) * (scramble(key, key_salt) | 1) + 2**31) & _WORD) - 2**31
