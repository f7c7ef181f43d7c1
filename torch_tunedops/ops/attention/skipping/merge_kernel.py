"""Adds the skipped blocks' stand-ins to the kept blocks' result, and puts the rows back in the call's order.

A stand-in is the block as it would be if all its keys and values were their means.
"""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import dot, narrow
from torch_tunedops.ops.attention.portable import blocks
from torch_tunedops.ops.attention.skipping.choice_kernel import BLOCK, STEP, read, tokens_in
from torch_tunedops.ops.attention.skipping.order_kernel import product
from torch_tunedops.primitives.pdl import follow_predecessor


@triton.jit
def tuned_attention_add_stand_ins(
    tokens: tl.tensor,
    origins: tl.tensor,
    means: tl.tensor,
    kept: tl.tensor,
    findings: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    matrices: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    exponent: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """It carries on the online softmax from `partial` and `lse`. A program takes `STEP` rows."""
    count, tiles = tl.cdiv(length, BLOCK), tl.cdiv(length, STEP)
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    rows = tile * STEP + tl.arange(0, STEP)
    follow_predecessor(EARLY)
    targets = tl.load(origins + matrix * length + rows, rows < length, 0)
    out_rows = blocks.matrix(out, out_strides, (0, matrix // heads, matrix % heads), 1, 0) + targets * out_strides[3]
    o = read(partial, matrix, rows, length, WIDTH, DIM).to(tl.float32)
    if tl.load(findings + 2 * matrix) == 1:
        blocks.store(out_rows, rows < length, o, 0, DIM)
        return
    q, total = read(tokens, matrix, rows, length, WIDTH, DIM), tl.full([STEP], 1.0, tl.float32)
    top = tl.load(lse + matrix * length + rows, rows < length, 0.0) * 1.4426950408889634
    kept += (matrix * count + tile * STEP // BLOCK) * count
    for first in range(0, count, STEP):
        columns = first + tl.arange(0, STEP)
        s = product(q, read(means, matrices + matrix, columns, count, WIDTH, WIDTH).T) * exponent
        skipped = tl.load(kept + columns, columns < count, 1) == 0
        s = tl.where(skipped[None, :], s + tl.log2(tokens_in(columns, length))[None, :], -float("inf"))
        raised = tl.maximum(top, tl.max(s, 1))
        reference = tl.where(raised == -float("inf"), 0.0, raised)
        e, shrink = tl.exp2(s - reference[:, None]), tl.exp2(top - reference)
        top, total = raised, total * shrink + tl.sum(e, 1)
        v = read(means, 2 * matrices + matrix, columns, count, WIDTH, WIDTH)
        o = dot(narrow(e, v.dtype), v, o * shrink[:, None])
    blocks.store(out_rows, rows < length, o / total[:, None], 0, DIM)
