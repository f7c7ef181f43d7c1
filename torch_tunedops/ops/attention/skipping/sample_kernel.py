"""Draws the rows on which a matrix's error is estimated.

A head's error can lie in a few dozen rows, which an even sample would miss. They are queries that are far from the mean
of their block. So half of the samples go to all rows alike, and half by the eighth power of that distance. A
sample's share of the estimate is in inverse proportion to its chance.
"""

import triton
import triton.language as tl

from torch_tunedops.ops.attention.skipping.choice_kernel import BLOCK, read, save_mean
from torch_tunedops.ops.attention.skipping.order_kernel import DENSE
from torch_tunedops.primitives.pdl import follow_predecessor

_ROWS = tl.constexpr(4096)
_CERTAIN = tl.constexpr(2**20)
"""Chances are integers, so that their running sum is exact."""


@triton.jit
def tuned_attention_mean_queries(
    tokens: tl.tensor,
    modes: tl.tensor,
    means: tl.tensor,
    distances: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`means` is laid out as `tokens` is, with a row for each block. `distances` are squared, and finite."""
    matrix, block = tl.program_id(0) // tl.cdiv(length, BLOCK), tl.program_id(0) % tl.cdiv(length, BLOCK)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    follow_predecessor(EARLY)
    if tl.load(modes + matrix) != DENSE:
        q = read(tokens, matrix, rows, length, WIDTH, DIM)
        offset = q.to(tl.float32) - save_mean(means, q, matrix, block, length)[None, :]
        distance = tl.sum(offset * offset, 1)
        tl.store(
            distances + matrix.to(tl.int64) * length + rows, tl.where(distance < 2.0**100, distance, 0.0), rows < length
        )


@triton.jit
def _claims(distances: tl.tensor, rows: tl.tensor, length: tl.tensor, farthest: tl.tensor) -> tl.tensor:
    x = tl.load(distances + rows, rows < length, 0.0) / farthest
    return (x * x) * (x * x)


@triton.jit
def tuned_attention_draw_samples(
    modes: tl.tensor,
    distances: tl.tensor,
    samples: tl.tensor,
    shares: tl.tensor,
    length: tl.tensor,
    SAMPLES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row is drawn where the sum of the chances passes a whole number. Samples that are left over have no share."""
    matrix, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, _ROWS)
    distances, samples, shares = distances + matrix * length, samples + matrix * SAMPLES, shares + matrix * SAMPLES
    follow_predecessor(EARLY)
    if tl.load(modes + matrix) == DENSE:
        return
    tops, sums = tl.full([_ROWS], 2.0**-100, tl.float32), tl.zeros([_ROWS], tl.float32)
    for first in range(0, length, _ROWS):
        tops = tl.maximum(tops, tl.load(distances + first + offsets, first + offsets < length, 0.0))
    farthest = tl.max(tops)
    for first in range(0, length, _ROWS):
        sums += _claims(distances, first + offsets, length, farthest)
    total, passed = tl.maximum(tl.sum(sums), 1.0), _CERTAIN // 2
    for first in range(0, length, _ROWS):
        rows = first + offsets
        expected = SAMPLES / 2 * (1.0 / length + _claims(distances, rows, length, farthest) / total)
        chance = tl.where(rows < length, (tl.minimum(expected, 1.0) * _CERTAIN).to(tl.int32), 0)
        after = passed + tl.cumsum(chance, 0)
        slot = (after - chance) // _CERTAIN
        drawn = after // _CERTAIN > slot
        tl.store(samples + slot, rows, drawn)
        tl.store(shares + slot, 1 / (tl.maximum(chance, 1).to(tl.float32) / _CERTAIN * length), drawn)
        passed += tl.sum(chance)
    slots = tl.arange(0, SAMPLES)
    tl.store(samples + slots, 0, slots >= passed // _CERTAIN)
    tl.store(shares + slots, 0.0, slots >= passed // _CERTAIN)
