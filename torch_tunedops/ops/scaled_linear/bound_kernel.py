"""Find the scales of an 8-bit result before it is computed, since a tile of the product sees only part of a row.

No sum exceeds the norm of its row of `a` times the largest norm of a column of `b`, and no activation exceeds its
argument. That bound is some tens of times the row's true maximum, for which e4m3 has range to spare.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.quantize.kernel import SMALLEST_SCALE
from torch_tunedops.primitives.pdl import follow_predecessor

ROWS, _BLOCK = tl.constexpr(16), tl.constexpr(512)
MARGIN = tl.constexpr(1.01)
"""For the roundings of a sum."""


@triton.jit
def _norms(x: tl.tensor, scales: tl.tensor, layout: tl.tuple, k: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """Return this program's rows, and their norms. `layout` is the number of rows and the step of their scales."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    exist, squares = rows < layout[0], tl.zeros([ROWS, _BLOCK], tl.float32)
    for start in tl.range(0, k, _BLOCK, loop_unroll_factor=2):
        columns = start + tl.arange(0, _BLOCK)[None, :]
        block = tl.load(x + rows[:, None] * pitch + columns, exist[:, None] & (columns < k), 0.0).to(tl.float32)
        squares += block * block
    return rows, tl.sqrt(tl.sum(squares, 1)) * tl.abs(tl.load(scales + rows * layout[1], exist, 0.0))


@triton.jit
def tuned_largest_norms(
    b: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    largest: tl.tensor,
    layout: tl.tuple,
    k: tl.tensor,
    pitch: tl.tensor,
    bias_step: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    """Each program writes a pair: the largest norm among its rows of the weight, and the largest bias."""
    follow_predecessor(EARLY)
    rows, norms = _norms(b, b_scale, layout, k, pitch)
    biases = tl.zeros_like(norms) if bias is None else tl.load(bias + rows * bias_step, rows < layout[0], 0.0)
    tl.store(largest + 2 * tl.program_id(0), tl.max(norms, 0))
    tl.store(largest + 2 * tl.program_id(0) + 1, tl.max(tl.abs(biases.to(tl.float32)), 0))


@triton.jit
def tuned_result_scales(
    a: tl.tensor,
    a_scale: tl.tensor,
    largest: tl.tensor,
    out_scale: tl.tensor,
    layout: tl.tuple,
    k: tl.tensor,
    pitch: tl.tensor,
    pairs: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    follow_predecessor(EARLY)
    found = tl.zeros([_BLOCK, 2], tl.float32)
    for start in range(0, pairs, _BLOCK):
        index = start + tl.arange(0, _BLOCK)[:, None]
        found = tl.maximum(found, tl.load(largest + 2 * index + tl.arange(0, 2)[None, :], index < pairs, 0.0))
    norm, bias = tl.max(found, 0).split()
    rows, norms = _norms(a, a_scale, layout, k, pitch)
    bound = tl.minimum(norms * norm + bias, 2.0**127)
    tl.store(out_scale + rows, tl.maximum(bound * (MARGIN / 448), SMALLEST_SCALE), rows < layout[0])
