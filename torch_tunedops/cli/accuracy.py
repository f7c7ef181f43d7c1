"""Attention's error against float64, on a sample of rows so that it stays cheap at any length."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

SAMPLED_HEADS = 4
SAMPLED_ROWS = 256


class Error(NamedTuple):
    relative_l2: float
    max_abs: float


def error_between(actual: torch.Tensor, expected: torch.Tensor) -> Error:
    difference = actual.double() - expected.double()
    return Error((difference.norm() / expected.double().norm()).item(), difference.abs().max().item())


def evenly_spaced(size: int, count: int) -> list[int]:
    """Pick up to `count` indices. They include both ends, where ragged tiles go wrong."""
    return sorted({(size - 1) * index // (count - 1) for index in range(count)})


class SampledReference:
    """The textbook formula for one (B, H, S, D) call. Takes SDPA's arguments. A row with no key gives zeros."""

    def __init__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        if dropout_p:
            raise ValueError("dropout_p must be 0: a call with dropout has no single right answer")
        batch, heads, queries, head_dim = query.shape
        keys = key.shape[2]
        self._heads = [divmod(index, heads) for index in evenly_spaced(batch * heads, SAMPLED_HEADS)]
        self._rows = torch.tensor(evenly_spaced(queries, SAMPLED_ROWS), device=query.device)
        answers = []
        for b, h in self._heads:
            k, v = (x[b, h * x.shape[1] // heads].double() for x in (key, value))
            scores = query[b, h, self._rows].double() @ k.T * (head_dim**-0.5 if scale is None else scale)
            if attn_mask is not None:
                mask = attn_mask.expand(batch, heads, queries, keys)[b, h, self._rows]
                scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
            if is_causal:
                scores = scores.masked_fill(torch.arange(keys, device=query.device) > self._rows[:, None], -math.inf)
            answers.append(scores.softmax(-1).masked_fill(scores == -math.inf, 0) @ v)
        self._expected = torch.stack(answers)

    def error(self, output: torch.Tensor) -> Error:
        """Measure `output`. A NaN or an infinity anywhere, sampled or not, counts as an infinite error."""
        if not output.isfinite().all():
            return Error(math.inf, math.inf)
        return error_between(torch.stack([output[b, h, self._rows] for b, h in self._heads]), self._expected)
