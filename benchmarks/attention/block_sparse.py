"""`block_sparse_attn` beside our dense kernel and compiled FlexAttention."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import torch_tunedops as tt
from benchmarks.attention import block_mask, passes
from benchmarks.attention.cases import WAN_SELF, Case
from benchmarks.attention.contenders import CONTENDERS
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable
from torch_tunedops.cli.accuracy import SAMPLED_ROWS, error_between, evenly_spaced

Tensor = torch.Tensor

METHOD = (
    "Each head has a random mask. Our time includes listing its blocks. FlexAttention is compiled for static shapes,"
    " and its lists are built beforehand. Rates count only the visible blocks"
)


@dataclass(frozen=True)
class BlockCase(Case):
    density: float = 0.5
    block_size: int = 128
    uneven: bool = False
    """Whether the rows' densities are spread from 0 to twice the mean."""

    def block_mask(self, device: str) -> Tensor:
        """Every row of blocks keeps its diagonal one."""
        batch, heads, tokens, _, _ = self.shape
        blocks, generator = -(-tokens // self.block_size), torch.Generator(device).manual_seed(2)
        draws = torch.rand(batch, heads, blocks, blocks + 1, generator=generator, device=device)
        limit = self.density * (2 * draws[..., :1] if self.uneven else 1)
        return (draws[..., 1:] < limit) | torch.eye(blocks, dtype=torch.bool, device=device)

    def miniature(self) -> BlockCase:
        return replace(self, shape=(1, 1, 72, 72, 64), block_size=64)


CASES = tuple(
    BlockCase(f"{WAN_SELF.name}, {name}", WAN_SELF.shape, WAN_SELF.dtype, **others)
    for name, others in [
        ("50%", dict[str, Any](density=0.5)),
        ("25%", dict(density=0.25)),
        ("25% in uneven rows", dict(density=0.25, uneven=True)),
        ("25% in blocks of 64", dict(density=0.25, block_size=64)),
    ]
)


def measure(case: BlockCase, device: str, *, effort: Effort) -> Json:
    arguments, mask = case.arguments(device), case.block_mask(device)
    tensors = [arguments[name] for name in ("query", "key", "value")]
    ours = functools.partial(torch.ops.tuned.block_sparse_attn, *tensors, mask, block_size=case.block_size)
    runnables = {
        "unmasked": CONTENDERS["ours"].bind(arguments),
        "flex": Runnable(_flex(case, [x.contiguous() for x in tensors], mask), contextlib.nullcontext),
        "ours": Runnable(ours, CONTENDERS["ours"].context),
    }
    for precision in ("int8", "fp8"):
        runnables[precision] = Runnable(ours, functools.partial(tt.settings, attention_precision=precision))
    entries, density = (
        passes.compare(runnables, _error(case, tensors, mask), effort, device),
        float(mask.float().mean()),
    )
    for name, entry in entries.items():
        passes.add_speedup(entry, entries["unmasked"])
        passes.add_rate(entry, case.flops * (1 if name == "unmasked" else density))
    return {"density": density, "block_size": case.block_size, "contenders": entries}


def _flex(case: BlockCase, tensors: list[Tensor], mask: Tensor) -> Callable[[], Tensor]:
    """Its blocks are all full ones, which skip the rule. Only the uncompiled function, on the CPU, applies that."""
    size, tokens = case.block_size, case.shape[2]
    lists = BlockMask.from_kv_blocks(
        *block_mask.listed(torch.zeros_like(mask)),
        *block_mask.listed(mask),
        BLOCK_SIZE=size,
        mask_mod=lambda batch, head, row, key: mask[batch, head, row // size, key // size],
        seq_lengths=(tokens, tokens),
    )
    function: Callable[..., Any] = flex_attention
    if mask.is_cuda:
        function = torch.compile(function, fullgraph=True, dynamic=False)
    options = {"BLOCK_M": size, "BLOCK_N": size} if size < block_mask.BLOCK else None  # Its own tiles would not fit.
    return functools.partial(function, *tensors, block_mask=lists, kernel_options=options)


def _error(case: BlockCase, tensors: list[Tensor], mask: Tensor) -> Callable[[str, Tensor], float]:
    """Measure sampled rows of the last head."""
    query, key, value = (x[-1, -1].double() for x in tensors)
    positions = torch.arange(len(key), device=key.device)
    rows = positions[evenly_spaced(len(query), SAMPLED_ROWS)]
    visible = mask[-1, -1, rows[:, None] // case.block_size, positions // case.block_size]

    def error(name: str, found: Tensor) -> float:
        exact = F.scaled_dot_product_attention(query[rows], key, value, None if name == "unmasked" else visible)
        return error_between(found[-1, -1, rows], exact).relative_l2

    return error
