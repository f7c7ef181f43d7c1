"""The second kernel of a product whose last wave was split along K."""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.matmul.epilogue import finish
from torch_tunedops.ops.matmul.tiles import locate
from torch_tunedops.primitives.pdl import follow_predecessor

MOST_PARTS = tl.constexpr(8)
STRIP = tl.constexpr(8)


@triton.jit
def tuned_matmul_last_wave(
    partial: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    out_scale: tl.tensor,
    bias_strides: tl.tuple,
    gate_strides: tl.tuple,
    residual_strides: tl.tuple,
    scale_steps: tl.tuple,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    walk: tl.tuple,
    work: tl.tuple,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    FAST_MATH: tl.constexpr,
    FLOAT16: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add up one strip of a tile's parts in a fixed order, and write it. `pipeline` describes `work`."""
    WIDTH: tl.constexpr = COLUMNS // HALVES
    tile, first_row = tl.program_id(0) // (ROWS // STRIP), tl.program_id(0) % (ROWS // STRIP) * STRIP
    matrix, row, column = locate(work[0] + tile, walk)
    rows = tile * work[3] * ROWS + first_row + tl.arange(0, STRIP)[:, None]
    pointers = partial + rows * COLUMNS + tl.arange(0, WIDTH)[None, :]
    follow_predecessor(EARLY)
    acc: tl.tuple = ()
    for half in tl.static_range(HALVES):
        total = tl.zeros([STRIP, WIDTH], tl.float32)
        for part in tl.static_range(MOST_PARTS):
            exists = tl.full([STRIP, WIDTH], part, tl.int32) < work[3]  # Triton 3.9 cannot interpret a scalar mask.
            total += tl.load(pointers + part * ROWS * COLUMNS + half * WIDTH, exists, 0.0)
        acc = acc + (total,)
    terms = (bias, bias_strides), (gate, gate_strides), (residual, residual_strides)
    scales = a_scale, b_scale, out_scale, scale_steps
    at = matrix, row * ROWS + first_row, column * WIDTH
    finish(acc, at, (batch, m, n), out, saved, *terms, scales, ACTIVATION, FAST_MATH, FLOAT16)
