"""The kernel: one program for each block of query rows, with the usual online softmax.

Strides are (outer, batch, head, row). A head dim is covered by a main block and, if it is not 0, a tail block.
"""

import triton
import triton.language as tl

from torch_tunedops._compat import dot, narrow


@triton.jit
def _matrix(base: tl.tensor, strides: tl.tuple, outer: tl.tensor, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return base + outer * strides[0] + batch * strides[1] + head * strides[2]


@triton.jit
def _load(
    rows: tl.tensor, valid: tl.tensor, step: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Read WIDTH columns from START of the rows at these addresses. What lies outside the tensor reads as zero."""
    columns = START + tl.arange(0, WIDTH)[None, :]
    if valid is None and START + WIDTH <= DIM:
        return tl.load(rows[:, None] + columns * step)
    elif valid is None:
        return tl.load(rows[:, None] + columns * step, columns < DIM, 0.0)
    else:
        return tl.load(rows[:, None] + columns * step, valid[:, None] & (columns < DIM), 0.0)


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tuple,
    operands: tl.tuple,
    mask: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    kv_len: tl.tensor,
    scales: tl.tuple,
    KEYS: tl.constexpr,
    QK_DIM: tl.constexpr,
    QK_TAIL: tl.constexpr,
    V_DIM: tl.constexpr,
    V_TAIL: tl.constexpr,
    CAUSAL: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """Fold the keys from `start` to `end` into the state. Only an EDGE block can cross the end or the diagonal."""
    top, total, o_main, o_tail = state
    q_main, q_tail = q
    k, k_row, k_step, v, v_row, v_step, mask_step = operands
    QK_MAIN: tl.constexpr = q_main.shape[1]
    V_MAIN: tl.constexpr = o_main.shape[1]
    offsets = tl.arange(0, KEYS)
    k_offsets, v_offsets = offsets * k_row, offsets * v_row
    for first in tl.range(start, end, KEYS, num_stages=1 if EDGE else None):
        keys = tl.multiple_of(first, KEYS) + offsets
        valid: tl.tensor = keys < kv_len if EDGE else None
        k_rows, v_rows = k + first * k_row + k_offsets, v + first * v_row + v_offsets

        s = tl.zeros([q_main.shape[0], KEYS], tl.float32)
        s = dot(q_main, _load(k_rows, valid, k_step, 0, QK_MAIN, QK_DIM).T, s)
        if QK_TAIL:
            s = dot(q_tail, _load(k_rows, valid, k_step, QK_MAIN, QK_TAIL, QK_DIM).T, s)
        if mask is not None:
            at = mask + keys[None, :] * mask_step
            block = tl.load(at, valid[None, :], 0) if EDGE else tl.load(at)
            if block.dtype.is_int():
                s = tl.where(block != 0, s, -float("inf"))
            else:
                s = s * scales[1] + block.to(tl.float32)
        if EDGE:
            s = tl.where(valid[None, :], s, -float("inf"))
            if CAUSAL:
                s = tl.where(keys[None, :] <= rows[:, None], s, -float("inf"))

        # Subtracting before scaling keeps `finfo.min` finite, and huge scores from overflowing by a rounding error.
        raised = tl.maximum(top, tl.max(s, 1))
        reference = tl.where(raised == -float("inf"), 0.0, raised)
        e = tl.exp2((s - reference[:, None]) * scales[2])
        shrink = tl.exp2((top - reference) * scales[2])
        top, total = raised, total * shrink + tl.sum(e, 1)
        p = narrow(e, q_main.dtype)
        o_main = dot(p, _load(v_rows, valid, v_step, 0, V_MAIN, V_DIM), o_main * shrink[:, None])
        if V_TAIL:
            o_tail = dot(p, _load(v_rows, valid, v_step, V_MAIN, V_TAIL, V_DIM), o_tail * shrink[:, None])
    return top, total, o_main, o_tail


@triton.jit
def _store(rows: tl.tensor, valid: tl.tensor, block: tl.tensor, START: tl.constexpr, DIM: tl.constexpr) -> None:
    columns = START + tl.arange(0, block.shape[1])[None, :]
    tl.store(rows[:, None] + columns, narrow(block, rows.dtype.element_ty), valid[:, None] & (columns < DIM))


@triton.jit
def _signed(q: tl.tensor, sign: tl.tensor) -> tl.tensor:
    return narrow(q.to(tl.float32) * sign, q.dtype)


@triton.jit
def tuned_attention_portable(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    mask_strides: tl.tuple,
    q_step: tl.tensor,
    k_step: tl.tensor,
    v_step: tl.tensor,
    mask_step: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    scales: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    QK_DIM: tl.constexpr,
    QK_MAIN: tl.constexpr,
    QK_TAIL: tl.constexpr,
    V_DIM: tl.constexpr,
    V_MAIN: tl.constexpr,
    V_TAIL: tl.constexpr,
    CAUSAL: tl.constexpr,
    DENSE_MASK: tl.constexpr,
) -> None:
    """A step is a tensor's stride along its last dim. `scales` are the scale's sign, its size and the exponent's."""
    batches, heads, q_len, kv_len = sizes
    # The grid has one dim, because the others end at 65535.
    row_tiles = tl.cdiv(q_len, ROWS)
    matrix, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    outer, batch, head = matrix // heads // batches, matrix // heads % batches, matrix % heads
    if CAUSAL:
        row_tile = row_tiles - 1 - row_tile  # the longest first
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    readable = tl.minimum(rows, q_len - 1)

    q_rows = _matrix(q, q_strides, outer, batch, head) + readable * q_strides[3]
    q_main = _signed(_load(q_rows, None, q_step, 0, QK_MAIN, QK_DIM), scales[0])
    q_tail = _signed(_load(q_rows, None, q_step, QK_MAIN, QK_TAIL, QK_DIM), scales[0]) if QK_TAIL else q_main
    k = _matrix(k, k_strides, outer, batch, head // head_groups[0])
    v = _matrix(v, v_strides, outer, batch, head // head_groups[1])
    if mask is not None:
        mask = _matrix(mask, mask_strides, outer, batch, head)
        if DENSE_MASK:
            mask += readable[:, None] * mask_strides[3]

    top, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    o_tail = tl.zeros([ROWS, V_TAIL], tl.float32) if V_TAIL else total
    state = (top, total, tl.zeros([ROWS, V_MAIN], tl.float32), o_tail)
    operands = (k, k_strides[3], k_step, v, v_strides[3], v_step, mask_step)
    end = tl.minimum(kv_len, (row_tile + 1) * ROWS) if CAUSAL else kv_len
    inner = (tl.minimum(kv_len, row_tile * ROWS + 1) if CAUSAL else kv_len) // KEYS * KEYS
    for EDGE in tl.static_range(2):
        state = _attend(
            state, (q_main, q_tail), operands, mask, rows, inner if EDGE else 0, end if EDGE else inner, kv_len, scales,
            KEYS, QK_DIM, QK_TAIL, V_DIM, V_TAIL, CAUSAL, EDGE,
        )  # fmt: skip

    top, total, o_main, o_tail = state
    inverse = tl.where(total == 0, 0.0, 1.0 / total)[:, None]  # A row with no key gives zeros.
    out_rows = _matrix(out, out_strides, outer, batch, head) + rows * out_strides[3]
    _store(out_rows, rows < q_len, o_main * inverse, 0, V_DIM)
    if V_TAIL:
        _store(out_rows, rows < q_len, o_tail * inverse, V_MAIN, V_DIM)
