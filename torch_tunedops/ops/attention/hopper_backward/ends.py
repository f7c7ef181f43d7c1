"""The passes before and after the main kernel, in plain Triton.

`stats` and `sums` have `ROWS` rows for each program, so that every sequence is padded to whole blocks.
"""

import triton
import triton.language as tl

from torch_tunedops.ops.attention.portable import blocks, scores


@triton.jit
def _rows(q_starts: tl.tensor, sizes: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Return the program's (outer, batch, head), its rows, which of them exist, and where their sums are."""
    place, first, queries, _ = blocks.locate(tl.program_id(0), q_starts, q_starts, sizes, ROWS, False)
    offsets = tl.arange(0, ROWS)
    in_sums = tl.program_id(0).to(tl.int64) * (ROWS * WIDTH) + offsets[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return place, queries[0] + first + offsets, first + offsets < queries[1], in_sums


@triton.jit
def tuned_attention_backward_prepare(
    out: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    q_starts: tl.tensor,
    stats: tl.tensor,
    sums: tl.tensor,
    out_strides: tl.tuple,
    grad_strides: tl.tuple,
    lse_strides: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Zero the sums, and write the two rows of `stats`: the log-sum-exp in base 2, and `delta`."""
    place, rows, inside, in_sums = _rows(q_starts, sizes, ROWS, WIDTH)
    a = blocks.load(blocks.matrix(out, out_strides, place, 1, 0) + rows * out_strides[3], inside, 1, 0, WIDTH, DIM)
    b = blocks.load(blocks.matrix(grad, grad_strides, place, 1, 0) + rows * grad_strides[3], inside, 1, 0, WIDTH, DIM)
    at, delta = blocks.matrix(0, lse_strides, place, 1, 0) + rows, tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + at, inside, 0.0)
    # With an infinite log-sum-exp, the padding has no weights.
    natural = scores.usable_lse(tl.load(lse + at, inside, float("inf")))
    stats += tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(stats, natural * 1.4426950408889634)
    tl.store(stats + tl.num_programs(0) * ROWS, delta)
    tl.store(sums + in_sums, 0.0)


@triton.jit
def tuned_attention_backward_finish(
    q_starts: tl.tensor,
    sums: tl.tensor,
    to_q: tl.tensor,
    to_q_strides: tl.tuple,
    sizes: tl.tuple,
    factors: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    place, rows, inside, in_sums = _rows(q_starts, sizes, ROWS, WIDTH)
    to_q_rows = blocks.matrix(to_q, to_q_strides, place, 1, 0) + rows * to_q_strides[3]
    blocks.store(to_q_rows, inside, tl.load(sums + in_sums) * factors[0], 0, DIM)
