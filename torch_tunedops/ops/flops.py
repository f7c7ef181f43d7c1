"""Formulas for `FlopCounterMode`, which counts products and nothing else.

They belong to the private ops. A call that a public op hands to PyTorch is counted there, and so only once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops.ops.imports import when_imported

Shape = Sequence[int]


def _attention(query: Shape, key: Shape, value: Shape, *others: Any, out_shape: Shape) -> int:
    """As in PyTorch's formula, masks and causality take nothing off."""
    return 2 * math.prod(out_shape[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_with_lse(query: Shape, key: Shape, value: Shape, *others: Any, out_shape: Any) -> int:
    """Packed sequences count as if each had the longest key length."""
    packed, longest_key = others[4] is not None, others[-2]
    return 2 * math.prod(query[:-1]) * (longest_key if packed else key[-2]) * (query[-1] + value[-1])


def _attention_backward(*args: Any, out_shape: Any) -> int:
    """As in PyTorch's formula: three products as wide as the key, and two as wide as the value."""
    query, key, value = args[5:8]
    pairs = _attention_with_lse(*args[5:], out_shape=None) // max(query[-1] + value[-1], 1)
    return pairs * (3 * key[-1] + 2 * value[-1])


def _matmul(a: Shape, b: Shape, *, out_shape: Shape) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _linear(input: Shape, weight: Shape, *others: Any, out_shape: Any) -> int:
    return 2 * math.prod(input[:-1]) * math.prod(weight)


def _split_linear(input: Shape, rest: Shape, weight: Shape, *others: Any, out_shape: Any) -> int:
    return _linear(input, weight, out_shape=out_shape)


def register() -> None:
    when_imported("torch.utils.flop_counter", _register)


def _register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    tuned = torch.ops.tuned
    register_flop_formula(tuned._flash_attn_infer)(_attention)
    register_flop_formula(tuned._flash_attn_with_lse)(_attention_with_lse)
    register_flop_formula(tuned._flash_attn_backward)(_attention_backward)
    register_flop_formula(tuned._matmul_infer)(_matmul)
    register_flop_formula([tuned._linear_infer, tuned._linear_train])(_linear)
    register_flop_formula(tuned._split_linear)(_split_linear)
