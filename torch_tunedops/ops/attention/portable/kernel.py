"""The forward kernel: one program for each block of query rows, with the usual online softmax.

A head dim is covered by a main block and, if it is not 0, a tail block. Two things make room for wide heads. Two
programs may each take `V_DIM` of the value's columns, `F.value_shift` apart. And with `QK_CHUNK`, the query is not kept
but read again for each block of keys, that many columns at a time.
"""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import dot, narrow
from torch_tunedops.ops.attention.portable import blocks, scores


@triton.jit
def _signed(q: tl.tensor, sign: tl.tensor) -> tl.tensor:
    return narrow(q.to(tl.float32) * sign, q.dtype)


@triton.jit
def _scores_by_chunks(
    q: tl.tuple, k: tl.tuple, valid: tl.tensor, DIM: tl.constexpr, CHUNK: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    q_rows, q_step, sign = q
    k_rows, k_step = k
    s = tl.zeros([q_rows.shape[0], k_rows.shape[0]], tl.float32)
    for start in range(0, DIM, CHUNK):
        columns = start + tl.arange(0, CHUNK)[None, :]
        inside = columns < DIM
        a = tl.load(q_rows[:, None] + columns * q_step, inside, 0.0)
        b = tl.load(k_rows[:, None] + columns * k_step, inside if valid is None else valid[:, None] & inside, 0.0)
        s = dot(a, b.T, s, F.tf32x3)
    return s * sign


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tuple,
    operands: tl.tuple,
    mask: tl.tensor,
    rows: tl.tensor,
    spans: tl.tuple,
    kv_len: tl.tensor,
    context: tl.tuple,
    exponent: tl.tensor,
    KEYS: tl.constexpr,
    QK_DIM: tl.constexpr,
    QK_CHUNK: tl.constexpr,
    QK_TAIL: tl.constexpr,
    V_DIM: tl.constexpr,
    V_TAIL: tl.constexpr,
    F: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """Fold the inner or the edge blocks of keys into the state."""
    top, total, o_main, o_tail = state
    k, k_row, k_step, v, v_row, v_step, mask_step = operands
    band, modifiers, dropout = context
    V_MAIN: tl.constexpr = o_main.shape[1]
    offsets = tl.arange(0, KEYS)
    k_offsets, v_offsets = offsets * k_row, offsets * v_row
    # Edge blocks are too few to pipeline, except in a window.
    for counted in tl.range(spans[EDGE][0], spans[EDGE][1], KEYS, num_stages=1 if EDGE and not F.has_low else None):
        first = blocks.visited(counted, spans, EDGE and F.has_low, F.block_size)
        keys = tl.multiple_of(first, KEYS) + offsets
        valid: tl.tensor = keys < kv_len if EDGE else None
        k_rows, v_rows = k + first * k_row + k_offsets, v + first * v_row + v_offsets

        if QK_CHUNK:
            s = _scores_by_chunks(q, (k_rows, k_step), valid, QK_DIM, QK_CHUNK, F)
        else:
            s = tl.zeros([rows.shape[0], KEYS], tl.float32)
            s = dot(q[0], blocks.load(k_rows, valid, k_step, 0, q[0].shape[1], QK_DIM).T, s, F.tf32x3)
            if QK_TAIL:
                s = dot(q[1], blocks.load(k_rows, valid, k_step, q[0].shape[1], QK_TAIL, QK_DIM).T, s, F.tf32x3)
        block = s
        if F.mask:
            at = mask + keys[None, :] * mask_step
            block = tl.load(at, valid[None, :], 0) if EDGE else tl.load(at)
        s = scores.modify(s, rows[:, None], keys[None, :], block, modifiers, F)[0]
        if EDGE:
            s = scores.confine(s, rows[:, None], keys[None, :], valid[None, :], band, F)

        # Subtracting before scaling keeps `finfo.min` finite, and huge scores from overflowing by a rounding error.
        raised = tl.maximum(top, tl.max(s, 1))
        reference = tl.where(raised == -float("inf"), 0.0, raised)
        e = tl.exp2((s - reference[:, None]) * exponent)
        shrink = tl.exp2((top - reference) * exponent)
        top, total = raised, total * shrink + tl.sum(e, 1)
        if F.dropout:
            e = tl.where(scores.kept(rows[:, None], keys[None, :], dropout), e, 0.0)
        p = narrow(e, v.dtype.element_ty)
        o_main = dot(p, blocks.load(v_rows, valid, v_step, 0, V_MAIN, V_DIM), o_main * shrink[:, None], F.tf32x3)
        if V_TAIL:
            v_tail = blocks.load(v_rows, valid, v_step, V_MAIN, V_TAIL, V_DIM)
            o_tail = dot(p, v_tail, o_tail * shrink[:, None], F.tf32x3)
    return top, total, o_main, o_tail


@triton.jit
def tuned_attention_portable(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    lse: tl.tensor,
    slopes: tl.tensor,
    sink: tl.tensor,
    seed: tl.tensor,
    q_starts: tl.tensor,
    k_starts: tl.tensor,
    subset: tl.tensor,
    lists: tl.tensor,
    list_strides: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    mask_strides: tl.tuple,
    lse_strides: tl.tuple,
    q_step: tl.tensor,
    k_step: tl.tensor,
    v_step: tl.tensor,
    mask_step: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    numbers: tl.tuple,
    factors: tl.tuple,
    sign: tl.tensor,
    exponent: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    QK_DIM: tl.constexpr,
    QK_CHUNK: tl.constexpr,
    QK_MAIN: tl.constexpr,
    QK_TAIL: tl.constexpr,
    V_DIM: tl.constexpr,
    V_MAIN: tl.constexpr,
    V_TAIL: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """A step is a tensor's stride along its last dim. `exponent` turns a score into a power of two."""
    program = tl.program_id(0)
    if subset is not None:
        program = blocks.within(subset, program, 1 if F.packed else tl.cdiv(sizes[2], ROWS))
        if program < 0:
            return
    if F.value_shift:
        v, out, program = v + program % 2 * F.value_shift * v_step, out + program % 2 * F.value_shift, program // 2
    place, first, queries, keys = blocks.locate(
        program, q_starts, k_starts, sizes, ROWS, F.has_high
    )  # the longest first
    q_len, kv_len = queries[1], keys[1]
    if F.packed:
        if first >= q_len:
            return
    rows = first + tl.arange(0, ROWS)
    readable = tl.minimum(rows, q_len - 1)

    q_rows = blocks.matrix(q, q_strides, place, 1, queries[0]) + readable * q_strides[3]
    query: tl.tuple = (q_rows, q_step, sign)
    if not QK_CHUNK:
        q_main = _signed(blocks.load(q_rows, None, q_step, 0, QK_MAIN, QK_DIM), sign)
        q_tail = _signed(blocks.load(q_rows, None, q_step, QK_MAIN, QK_TAIL, QK_DIM), sign) if QK_TAIL else q_main
        query = (q_main, q_tail)
    k = blocks.matrix(k, k_strides, place, head_groups[0], keys[0])
    v = blocks.matrix(v, v_strides, place, head_groups[1], keys[0])
    if F.mask:
        mask = blocks.matrix(mask, mask_strides, place, 1, 0)
        if F.dense_mask:
            mask += readable[:, None] * mask_strides[3]

    top, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    o_tail = tl.zeros([ROWS, V_TAIL], tl.float32) if V_TAIL else total
    if sink is not None:  # It is a first key, whose value is zero.
        top = total + tl.load(sink + place[2])
        total = tl.where(top == -float("inf"), 0.0, 1.0)
    state = (top, total, tl.zeros([ROWS, V_MAIN], tl.float32), o_tail)
    operands = (k, k_strides[3], k_step, v, v_strides[3], v_step, mask_step)
    context = scores.prepare(slopes, seed, place, (q_len, kv_len), numbers, factors, F)
    if F.block_size:
        spans = blocks.listed_spans(lists, list_strides, place, first, kv_len, KEYS, F.block_size)
    else:
        spans = blocks.spans(first, kv_len, context[0], ROWS, KEYS, F.has_low, F.has_high)
    for EDGE in tl.static_range(2):
        state = _attend(
            state, query, operands, mask, rows, spans, kv_len, context, exponent,
            KEYS, QK_DIM, QK_CHUNK, QK_TAIL, V_DIM, V_TAIL, F, EDGE,
        )  # fmt: skip

    top, total, o_main, o_tail = state
    inverse = tl.where(total == 0, 0.0, (factors[2] if F.dropout else 1.0) / total)[:, None]  # No key gives zeros.
    out_rows = blocks.matrix(out, out_strides, place, 1, queries[0]) + rows * out_strides[3]
    blocks.store(out_rows, rows < q_len, o_main * inverse, 0, V_DIM)
    if V_TAIL:
        blocks.store(out_rows, rows < q_len, o_tail * inverse, V_MAIN, V_DIM)
    if lse is not None:
        logarithm = (top if F.scaled else top * factors[0]) + tl.log(tl.where(total == 0, 1.0, total))
        tl.store(blocks.matrix(lse, lse_strides, place, 1, queries[0]) + rows, logarithm, rows < q_len)
