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


def _matmul(a: Shape, b: Shape, *, out_shape: Shape) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _linear(input: Shape, weight: Shape, *others: Any, out_shape: Any) -> int:
    return 2 * math.prod(input[:-1]) * math.prod(weight)


def register() -> None:
    when_imported("torch.utils.flop_counter", _register)


def _register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    tuned = torch.ops.tuned
    register_flop_formula(tuned._flash_attn_infer)(_attention)
    register_flop_formula(tuned._matmul_infer)(_matmul)
    register_flop_formula([tuned._linear_infer, tuned._linear_train])(_linear)
