"""An attention call as the kernels see it: sizes and strides, with no tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torch_tunedops._compat.pytorch import FUSED_SDPA_RANKS
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.tuning.contract import Unsupported, bucket

MAX_HEAD_DIM = 512
WIDEST_PART = 256
LOWEST_LSE = -(2.0**24)
"""Below this, a log-sum-exp in float32 no longer tells a row's weights."""
LOG2_E = 1.4426950408889634


class Strides(NamedTuple):
    """In elements. Zero along a dim that is broadcast or has one entry."""

    outer: int
    batch: int
    head: int
    row: int
    column: int

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int]) -> Strides:
        """Of a tensor with four dims."""
        return cls(0, *(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)))


@dataclass(frozen=True)
class Variant:
    """What a call has beyond SDPA's contract. See `AttentionArgs`.

    Attributes:
        slope_stride: from one sequence's ALiBi slopes to the next's, if there are any.
        sequences: how many are packed into the batch of one, or 0.
    """

    bottom_right: bool = False
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    slope_stride: int | None = None
    sink: bool = False
    dropout: float = 0.0
    sequences: int = 0
    longest_query: int = 0
    longest_key: int = 0


PLAIN = Variant()


@dataclass(frozen=True)
class Problem:
    """Scores have the shape (outer, batch, heads, q_len, kv_len).

    `outer` is 1 unless the call has five or more dims and its leading ones cannot be merged.
    """

    dtype: torch.dtype
    outer: int
    batch: int
    heads: int
    q_len: int
    kv_len: int
    qk_dim: int
    v_dim: int
    key_group: int
    """Query heads for each key head."""
    value_group: int
    query: Strides
    key: Strides
    value: Strides
    out: Strides
    result: Layout
    """The output in the call's own dims."""
    aligned: bool
    """Every row of the query, key, value and output is contiguous, and starts and ends on a multiple of 16 bytes."""
    fusable: bool
    """PyTorch's fused kernels take calls of this form and get them right. Its other keeps the whole score matrix."""
    scale: float
    causal: bool
    mask_dtype: torch.dtype | None
    mask: Strides
    mask_aligned: bool
    """The mask varies by row, and its rows are contiguous and start on a multiple of 16 bytes."""

    variant: Variant | None = None
    """With one, the call has four dims and also returns its log-sum-exp."""
    precision: str = "exact"
    """The lowest that `attention_precision` allows, if the 8-bit kernels take the call."""
    block_size: int = 0
    """If it is not 0, the mask has one entry for each square block of scores."""

    def unpacked(self) -> Problem:
        """Return about as much work in a batch of equal lengths. Its strides are no longer valid."""
        v = self.variant or PLAIN
        if not v.sequences:
            return self
        q_len, kv_len = min(max(v.longest_query, 1), self.q_len), min(max(v.longest_key, 1), self.kv_len)
        return replace(self, batch=min(-(-self.q_len // q_len), v.sequences), q_len=q_len, kv_len=kv_len)

    @property
    def has_window(self) -> bool:
        """Whether a row's keys are bounded on both sides, so that all rows have about equally many."""
        v = self.variant or PLAIN
        return v.left >= 0 and v.right >= 0

    @property
    def value_part(self) -> int:
        """How many of the value's columns a forward program takes. Two that share a wider value may overlap."""
        return self.v_dim if self.v_dim <= WIDEST_PART else -(-self.v_dim // 16) * 8

    @property
    def value_parts(self) -> int:
        return 1 if self.v_dim <= WIDEST_PART else 2

    @property
    def mask_kind(self) -> str:
        """A "key" mask is the same for every query row."""
        if self.mask_dtype is None:
            return "none"
        return "block" if self.block_size else "dense" if self.mask.row else "key"

    @property
    def mask_matrices(self) -> tuple[int, int]:
        """How many samples and how many heads have a mask of their own."""
        return self.batch if self.mask.batch else 1, self.heads if self.mask.head else 1

    def within_blocks(self, *sides: int) -> bool:
        """Say whether a kernel's blocks with these sides lie within those of the block mask, if there is one."""
        return not self.block_size or max(sides) <= self.block_size

    @property
    def slices(self) -> int:
        """How many independent score matrices there are."""
        return self.outer * self.batch * self.heads

    @property
    def flops(self) -> int:
        return 2 * self.slices * self.q_len * self.kv_len * (self.qk_dim + self.v_dim)


@dataclass(frozen=True)
class Backward:
    """`results` begins with the gradients of the query, key and value. `to_scores` asks for that of every score."""

    forward: Problem
    grad: Strides
    results: tuple[Layout, ...]
    to_scores: bool
    has_lse_gradient: bool
    deterministic: bool

    @property
    def fusable(self) -> bool:
        return self.forward.fusable

    @property
    def gradient_strides(self) -> list[Strides]:
        return [Strides.of(x.shape, x.strides) for x in self.results[:3]]


def dropout_threshold(probability: float) -> int:
    """A weight is dropped if its random word, as an int32, is less than this."""
    return min(round(probability * 2**32) - 2**31, 2**31 - 1)


def split_dim(dim: int, narrowest: int = 16) -> tuple[int, int]:
    """Cover a head dim with a main and a tail block, each a power of two from `narrowest` up or, for the tail, 0.

    72 becomes 64 + 16, where padding to 128 would waste 44% of the products.
    """
    padded = max(narrowest, bucket(dim))
    main = padded // 2
    tail = max(narrowest, bucket(dim - main))
    return (main, tail) if tail < main else (padded, 0)


def reduce_call(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    result: Layout,
) -> Problem:
    """Describe a valid call. Raises `Unsupported`."""
    shape = result.shape
    rank = max(len(shape), 3)
    *leading, heads, q_len, v_dim = (1,) * (rank - len(shape)) + shape
    layouts = [(t.shape, t.stride()) for t in (query, key, value)] + [(shape, result.strides)]
    layouts.append(((), ()) if mask is None else (mask.shape, mask.stride()))
    steps = [
        [0] * (rank - len(sizes)) + [stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]
        for sizes, strides in layouts
    ]
    dims = _merge([(size, [step[dim] for step in steps]) for dim, size in enumerate(leading) if size > 1])
    if len(dims) > 2:
        raise Unsupported("the dims before the heads cannot be viewed as two")
    (outer, outer_steps), (batch, batch_steps) = [(1, [0] * len(steps))] * (2 - len(dims)) + dims
    strides = [Strides(a, b, *step[-3:]) for a, b, step in zip(outer_steps, batch_steps, steps, strict=True)]
    of_query, of_key, of_value, of_out, of_mask = strides

    qk_dim = query.shape[-1]
    aligned = qk_dim % 8 == 0 and v_dim % 8 == 0
    aligned &= all(_aligned(t, s) for t, s in zip((query, key, value), strides, strict=False))
    fusable = query.dim() == key.dim() == value.dim() in FUSED_SDPA_RANKS and query.shape[:-3] == key.shape[:-3]
    fusable &= key.shape[:-1] == value.shape[:-1] and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    fusable &= aligned or qk_dim % 8 != 0  # PyTorch copies to pad a head dim, but not to align a tensor.
    return Problem(
        query.dtype,
        outer,
        batch,
        heads,
        q_len,
        key.shape[-2],
        qk_dim,
        v_dim,
        key_group=heads // (key.shape[-3] if key.dim() > 2 else 1),
        value_group=heads // (value.shape[-3] if value.dim() > 2 else 1),
        query=of_query,
        key=of_key,
        value=of_value,
        out=of_out,
        result=result,
        aligned=aligned,
        fusable=fusable,
        scale=qk_dim**-0.5 if scale is None else scale,
        causal=causal,
        mask_dtype=None if mask is None else mask.dtype,
        mask=of_mask,
        mask_aligned=mask is not None and of_mask.row != 0 and _aligned(mask, of_mask),
    )


def _merge(dims: list[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Join neighbouring dims, each a size and every tensor's stride, wherever all the tensors allow it."""
    merged: list[tuple[int, list[int]]] = []
    for size, strides in dims:
        if merged and all(outer == inner * size for outer, inner in zip(merged[-1][1], strides, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged


def _aligned(tensor: torch.Tensor, strides: Strides) -> bool:
    offsets = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides[:-1])]
    return strides.column == 1 and all(offset % 16 == 0 for offset in offsets)
