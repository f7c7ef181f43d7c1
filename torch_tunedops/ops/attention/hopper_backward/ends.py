"""The passes before and after the main kernel, in plain Triton. Each matrix's rows are padded to whole blocks."""

import triton
import triton.language as tl

from torch_tunedops.ops.attention.portable import blocks


@triton.jit
def _rows(sizes: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Return the program's (outer, batch, head), its rows, and where in the sums they are."""
    place, first, _, _ = blocks.locate(None, None, sizes, ROWS, False)
    offsets = tl.arange(0, ROWS)
    in_sums = tl.program_id(0).to(tl.int64) * (ROWS * WIDTH) + offsets[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return place, first + offsets, in_sums


@triton.jit
def tuned_attention_backward_prepare(
    out: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    stats: tl.tensor,
    sums: tl.tensor,
    out_strides: tl.tuple,
    grad_strides: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Zero the sums. Give each matrix two rows of `stats`: the log-sum-exp in base 2, and the sums of grad * out."""
    place, rows, in_sums = _rows(sizes, ROWS, WIDTH)
    q_len, index = sizes[2], (place[1] * sizes[1] + place[2]).to(tl.int64)
    inside, padded = rows < q_len, tl.cdiv(q_len, ROWS) * ROWS
    a = blocks.load(blocks.matrix(out, out_strides, place, 1, 0) + rows * out_strides[3], inside, 1, 0, WIDTH, DIM)
    b = blocks.load(blocks.matrix(grad, grad_strides, place, 1, 0) + rows * grad_strides[3], inside, 1, 0, WIDTH, DIM)
    # With an infinite log-sum-exp, the padding has no weights.
    base_2 = tl.load(lse + index * q_len + rows, inside, float("inf")) * 1.4426950408889634
    tl.store(stats + 2 * index * padded + rows, base_2)
    tl.store(stats + (2 * index + 1) * padded + rows, tl.sum(a.to(tl.float32) * b.to(tl.float32), 1))
    tl.store(sums + in_sums, 0.0)


@triton.jit
def tuned_attention_backward_finish(
    sums: tl.tensor,
    to_q: tl.tensor,
    to_q_strides: tl.tuple,
    sizes: tl.tuple,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    place, rows, in_sums = _rows(sizes, ROWS, WIDTH)
    to_q_rows = blocks.matrix(to_q, to_q_strides, place, 1, 0) + rows * to_q_strides[3]
    blocks.store(to_q_rows, rows < sizes[2], tl.load(sums + in_sums) * scale, 0, DIM)
