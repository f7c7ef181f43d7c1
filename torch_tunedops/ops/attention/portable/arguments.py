"""The arguments that the forward and the backward kernels share."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.problem import PLAIN, Problem, Strides, dropout_threshold
from torch_tunedops.runtime.launch import Pointer, Scalar
from torch_tunedops.tuning.contract import bucket


@dataclass(frozen=True, repr=False)
class Features:
    """What a kernel is compiled for.

    Attributes:
        scaled: the scores are scaled before the softmax, and not in its exponent.
        has_low, has_high: a row's keys are bounded on the left, and on the right.
        causal: the right bound is the diagonal itself.
        tf32x3: a product in float32 is three of its operands' halves in TF32, which NVIDIA's matrix units take.
            They truncate their sums, which the backward pass cannot afford over more than 64 columns.
        value_shift: where the second of two forward programs starts in the value's columns, or 0.
        block_size: of a block mask, or 0. Such a mask does not count as `mask`.
    """

    mask: bool
    dense_mask: bool
    scaled: bool
    has_low: bool
    has_high: bool
    causal: bool
    bottom_right: bool
    softcap: bool
    alibi: bool
    dropout: bool
    packed: bool
    tf32x3: bool
    value_shift: int
    block_size: int

    @property
    def listed(self) -> bool:
        """Whether the Hopper kernels walk lists of blocks."""
        return self.dense_mask or self.block_size > 0

    def __repr__(self) -> str:
        """Triton puts this into its cache keys and the names of functions."""
        return "F" + "".join(str(int(flag)) for flag in astuple(self))


def features(p: Problem, arch: Arch, backward: bool = False) -> Features:
    v = p.variant or PLAIN
    adds = p.mask_dtype not in (None, torch.bool) or v.slope_stride is not None or v.sink
    return Features(
        mask=p.mask_kind in ("key", "dense"),
        dense_mask=p.mask_kind == "dense",
        scaled=backward or adds or v.softcap > 0,
        has_low=v.left >= 0,
        has_high=p.causal or v.right >= 0,
        causal=p.causal,
        bottom_right=v.bottom_right,
        softcap=v.softcap > 0,
        alibi=v.slope_stride is not None,
        dropout=v.dropout > 0,
        packed=v.sequences > 0,
        tf32x3=p.dtype == torch.float32 and arch.vendor == "nvidia" and not (backward and max(p.qk_dim, p.v_dim) > 64),
        value_shift=p.v_dim - p.value_part,
        block_size=p.block_size,
    )


def narrowest_block(p: Problem, arch: Arch) -> int:
    """Return the fewest columns that a block of a head dim may have.

    From Hopper on, a block's width selects its swizzle in shared memory, up to 64 columns. When blocks with different
    swizzles take turns at one address, ptxas 12.8 computes a wrong descriptor for the second. So all get the same.
    """
    return min(max(bucket(max(p.qk_dim, p.v_dim)), 16), 64) if arch.has_tma else 16


def operand(name: str, tensor: str, dtype: torch.dtype, strides: Strides, aligned: bool) -> dict[str, Any]:
    return {
        name: Pointer(tensor, dtype, aligned),
        f"{name}_strides": Scalar(strides[:4], "i64", 16 // dtype.itemsize if aligned else 1),
        f"{name}_step": 1 if aligned else Scalar(strides.column, "i64"),
    }


def shared(p: Problem, scale: float, f: Features) -> dict[str, Any]:
    v, longest = p.variant or PLAIN, max(p.q_len, p.kv_len)
    boost = 1 / (1 - v.dropout) if v.dropout < 1 else 0.0
    threshold = dropout_threshold(v.dropout)
    return {
        **operand("q", "query", p.dtype, p.query, p.aligned),
        **operand("k", "key", p.dtype, p.key, p.aligned),
        **operand("v", "value", p.dtype, p.value, p.aligned),
        **operand("out", "out", p.dtype, p.out, p.aligned),
        **operand("mask", "mask", p.mask_dtype or torch.bool, p.mask, p.mask_aligned),
        **({} if f.mask else {"mask": None}),
        "lse": None if p.variant is None else Pointer("lse", torch.float32),
        "lse_strides": Scalar((0, p.heads * p.q_len * (p.batch > 1), p.q_len, 1), "i64"),
        "slopes": Pointer("slopes", torch.float32) if f.alibi else None,
        "sink": Pointer("sink", torch.float32) if v.sink else None,
        "seed": Pointer("seed", torch.int64) if f.dropout else None,
        "q_starts": Pointer("query_starts", torch.int32) if f.packed else None,
        "k_starts": Pointer("key_starts", torch.int32) if f.packed else None,
        **dict.fromkeys(("subset", "lists", "list_strides", "queue")),
        "sizes": Scalar((v.sequences or p.batch, p.heads, p.q_len, p.kv_len)),
        "head_groups": Scalar((p.key_group, p.value_group)),
        "numbers": Scalar((min(v.left, longest), min(v.right, longest), v.slope_stride or 0, threshold)),
        "factors": Scalar((scale, v.softcap, boost), "fp32"),
        "QK_DIM": p.qk_dim,
        "V_DIM": p.v_dim,
        "F": f,
    }


def programs(p: Problem, heads: int, length: int, owned: int) -> int:
    """Count the programs that `blocks.locate` expects."""
    sequences = (p.variant or PLAIN).sequences
    return heads * (length // owned + sequences) if sequences else p.outer * p.batch * heads * -(-length // owned)
