"""Each program streams a few whole rows of the weight, so a small product still fills the GPU without splitting K."""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.matmul.addressing import addresses
from torch_tunedops.ops.matmul.epilogue import finish
from torch_tunedops.ops.matmul.tiles import locate
from torch_tunedops.primitives.pdl import follow_predecessor


@triton.jit
def tuned_matmul_thin(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    out_scale: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    bias_strides: tl.tuple,
    gate_strides: tl.tuple,
    residual_strides: tl.tuple,
    scale_steps: tl.tuple,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    walk: tl.tuple,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    FAST_MATH: tl.constexpr,
    FLOAT16: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    matrix, row, column = locate(tl.program_id(0), walk)
    at = (matrix, row * ROWS, column * COLUMNS)
    rows, columns = at[1] + tl.arange(0, ROWS)[:, None, None], at[2] + tl.arange(0, COLUMNS)[None, :, None]
    depths = tl.arange(0, BLOCK)[None, None, :]
    lefts = addresses((a, a_strides), matrix, batch, rows, depths)
    follow_predecessor(EARLY)
    acc: tl.tuple = ()
    for half in tl.static_range(HALVES):
        rights = addresses((b, b_strides), matrix, batch, half * n + columns, depths)
        total = tl.zeros([ROWS, COLUMNS, BLOCK], tl.float32)
        for start in range(0, k, DEPTH):
            # All of a step's loads from the weight start before any is used.
            blocks: tl.tuple = ()
            for depth in tl.static_range(0, DEPTH, BLOCK):
                blocks = blocks + (tl.load(rights + start + depth, (columns < n) & (depths < k - start - depth), 0.0),)
            for i in tl.static_range(DEPTH // BLOCK):
                left = tl.load(lefts + start + i * BLOCK, (rows < m) & (depths < k - start - i * BLOCK), 0.0)
                total += left.to(tl.float32) * blocks[i].to(tl.float32)
        acc = acc + (tl.sum(total, 2),)
    terms = (bias, bias_strides), (gate, gate_strides), (residual, residual_strides)
    scales = a_scale, b_scale, out_scale, scale_steps
    finish(acc, at, (batch, m, n), out, saved, *terms, scales, ACTIVATION, FAST_MATH, FLOAT16)
