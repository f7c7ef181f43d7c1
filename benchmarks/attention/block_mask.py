"""A window or packed sequences in FlexAttention's terms."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask

from benchmarks.attention.sparse_cases import SparseCase

Tensor = torch.Tensor
MaskMod = Callable[..., Tensor]

BLOCK = 128
"""FlexAttention's default."""


def mask_mod(case: SparseCase, device: str) -> MaskMod:
    """Return the cheapest rule that says whether a row sees a key. Its indices broadcast."""
    left, right = case.window
    if not case.lengths:
        return lambda batch, head, row, key: (row - key <= left) & (key - row <= right)
    document = torch.repeat_interleave(torch.tensor(case.lengths)).to(device, torch.int32)
    if case.causal:
        return lambda batch, head, row, key: (document[row] == document[key]) & (key <= row)
    return lambda batch, head, row, key: document[row] == document[key]


def build(rule: MaskMod, tokens: int, device: str) -> BlockMask:
    """Equals `create_block_mask`, which holds every pair of tokens at once unless it is compiled."""
    positions = torch.arange(tokens, device=device)
    counts = []
    for rows in positions.split(BLOCK):
        viewers = rule(None, None, rows[:, None], positions).sum(0)
        counts.append(F.pad(viewers, (0, -tokens % BLOCK)).view(-1, BLOCK).sum(1))
    seen = torch.stack(counts)[None, None]
    full = seen == BLOCK * BLOCK
    return BlockMask.from_kv_blocks(
        *listed((seen > 0) & ~full), *listed(full), BLOCK_SIZE=BLOCK, mask_mod=rule, seq_lengths=(tokens, tokens)
    )


def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row of blocks has chosen, and all its columns with those first."""
    return chosen.sum(-1).int(), (~chosen).int().argsort(dim=-1, stable=True).int()
