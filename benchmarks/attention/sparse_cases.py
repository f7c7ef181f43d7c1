"""The calls with a window or packed sequences, which SDPA can only express as a dense mask."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from benchmarks.attention.cases import BF16, WAN_SELF, Case, shrink


@dataclass(frozen=True)
class SparseCase(Case):
    window: tuple[int, int] = (-1, -1)
    lengths: tuple[int, ...] = ()
    """Of the sequences that are packed into a batch of one."""
    trained: bool = False

    @property
    def flops(self) -> int:
        """Count the forward pass, over only the keys that each query sees."""
        batch, heads, tokens, _, head_dim = self.shape
        left, right = (tokens if side < 0 else side for side in self.window)
        right = 0 if self.causal else right
        lengths = self.lengths or (tokens,)
        pairs = sum(min(row, left) + 1 + min(length - 1 - row, right) for length in lengths for row in range(length))
        return 4 * batch * heads * pairs * head_dim

    def miniature(self) -> SparseCase:
        left, right = (side if side <= 0 else shrink(side) for side in self.window)
        lengths = tuple(map(shrink, self.lengths[:3]))
        batch, heads, tokens, _, head_dim = super().miniature().shape
        tokens = sum(lengths) or tokens
        return replace(self, shape=(batch, heads, tokens, tokens, head_dim), window=(left, right), lengths=lengths)


def _uneven_lengths(total: int, shortest: int, longest: int, seed: int) -> tuple[int, ...]:
    generator, lengths = random.Random(seed), []
    while total > longest:
        lengths.append(generator.randint(shortest, min(longest, total - shortest)))
        total -= lengths[-1]
    return (*lengths, total)


# A whole number of FlexAttention's blocks, which spares it its bounds checks.
_TOKENS = 16384
_LENGTHS = _uneven_lengths(_TOKENS, 300, 4600, seed=15)  # Eight sequences, of 395 to 4570 tokens.

_CALLS = (
    SparseCase("Causal window", (2, 16, 8192, 8192, 128), BF16, causal=True, window=(1024, 0)),
    SparseCase("Two-sided window", (1, 24, 16384, 16384, 64), BF16, window=(512, 512)),
    SparseCase("Packed sequences", (1, 24, _TOKENS, _TOKENS, 128), BF16, lengths=_LENGTHS),
    SparseCase("Packed causal sequences", (1, 16, _TOKENS, _TOKENS, 64), BF16, causal=True, lengths=_LENGTHS),
)
FORWARD = tuple(replace(case, name=f"{case.name}, forward") for case in _CALLS)
TRAINED = tuple(replace(case, name=f"{case.name}, trained", trained=True) for case in _CALLS)

ROUNDED = (
    SparseCase("Wan 1.3B self, packed", WAN_SELF.shape, BF16, lengths=WAN_SELF.shape[2:3]),
    SparseCase("Three videos, packed", (1, 12, 35880, 35880, 128), BF16, lengths=(7800, 20280, 7800)),
    replace(_CALLS[2], name="Eight sequences, packed"),
)
