"""The arguments of `block_sparse_attn`, their checks, and the same call with a mask for each score."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_tunedops.library.checks import known
from torch_tunedops.ops.attention import arguments
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.runtime.layout import Layout

Tensor = torch.Tensor

PARAMETERS = "Tensor query, Tensor key, Tensor value, Tensor block_mask, int block_size, float? scale"
BLOCK_SIZES = (64, 128)


class BlockArgs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    block_mask: Tensor
    block_size: int
    scale: float | None = None

    @classmethod
    def of(cls, call: AttentionArgs, block_size: int) -> BlockArgs:
        """Take a call's mask for one of blocks."""
        assert call.attn_mask is not None
        return cls(*call[:3], call.attn_mask, block_size, call.scale)

    def unmasked(self) -> AttentionArgs:
        return AttentionArgs(*self[:3], scale=self.scale)

    def expanded(self, rows: slice | list[int] = slice(None)) -> AttentionArgs:
        """Return the call of these rows alone, with a dense mask."""
        size, device = self.block_size, self.query.device
        own, keys = (torch.arange(x.shape[2], device=device) // size for x in self[:2])
        mask = self.block_mask[:, :, own[rows]][..., keys]
        return self.unmasked()._replace(query=self.query[:, :, rows], attn_mask=mask)

    def layouts(self) -> list[Layout]:
        """Check the call, whose sizes may be symbolic, and lay out its output and its log-sum-exp."""
        found, mask, size = arguments.forward_layouts(self.unmasked()), self.block_mask, self.block_size
        if size not in BLOCK_SIZES:
            raise RuntimeError(f"block_size must be 64 or 128, but is {size}")
        if mask.dtype != torch.bool:
            raise RuntimeError(f"block_mask must be bool, but is {mask.dtype}")
        if mask.device != self.query.device:
            raise RuntimeError(
                f"block_mask must be on the device of query, {self.query.device}, but is on {mask.device}"
            )
        batch, heads, rows, columns = *self.query.shape[:2], *((x.shape[2] + size - 1) // size for x in self[:2])
        if (
            mask.dim() != 4
            or any(known(a != b) and known(a != 1) for a, b in zip(mask.shape, (batch, heads), strict=False))
            or any(known(a != b) for a, b in zip(mask.shape[2:], (rows, columns), strict=True))
        ):
            wanted = f"({batch} or 1, {heads} or 1, {rows}, {columns})"
            raise RuntimeError(f"block_mask must have shape {wanted}, but has shape {tuple(mask.shape)}")
        return found
