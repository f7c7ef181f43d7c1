"""The backward kernels. One owns rows and gives the query's gradient, and one owns keys and gives the other two.

Both compute the weights again from the log-sum-exp. That makes seven products where five would do, but no two programs
write to one place, so the result is deterministic. The first leaves each row's sum of grad * out in `delta`.
"""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import dot, narrow
from torch_tunedops.ops.attention.portable import blocks, scores


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return dot(a, b.T, tl.zeros([a.shape[0], b.shape[0]], tl.float32), F.tf32x3)


@triton.jit
def _row_sums(grad: tl.tensor, out: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Sum grad * out. In float32 it must round as grad @ v does, since they cancel where one key has the weight."""
    if grad.dtype == tl.float32:
        rows = tl.arange(0, grad.shape[0])
        return tl.sum(tl.where(rows[:, None] == rows[None, :], _product(grad, out, F), 0.0), 1)
    else:
        return tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)


@triton.jit
def _weights(s: tl.tensor, lse: tl.tensor) -> tl.tensor:
    return tl.exp2((s - scores.usable_lse(lse)) * 1.4426950408889634)


@triton.jit
def _visit_keys(
    to_q: tl.tensor,
    own: tl.tuple,
    operands: tl.tuple,
    mask: tl.tensor,
    to_scores: tl.tensor,
    spans: tl.tuple,
    lengths: tl.tuple,
    context: tl.tuple,
    STEP: tl.constexpr,
    QK_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    F: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Add to the query's gradient or, if `to_q` has one dim, to each row's sum of the scores' gradients."""
    rows, q, grad, lse, delta = own
    k, k_row, k_step, v, v_row, v_step, mask_step, boost = operands
    band, modifiers, dropout = context
    offsets = tl.arange(0, STEP)
    for counted in tl.range(spans[EDGE][0], spans[EDGE][1], STEP, num_stages=1 if EDGE and not F.has_low else None):
        first = blocks.visited(counted, spans, EDGE and F.has_low, F.block_size)
        keys = tl.multiple_of(first, STEP) + offsets
        valid: tl.tensor = keys < lengths[1] if EDGE else None
        k_block = blocks.load(k + first * k_row + offsets * k_row, valid, k_step, 0, q.shape[1], QK_DIM)
        v_block = blocks.load(v + first * v_row + offsets * v_row, valid, v_step, 0, grad.shape[1], V_DIM)
        s = _product(q, k_block, F)
        block = s
        if F.mask:
            at = mask + keys[None, :] * mask_step
            block = tl.load(at, valid[None, :], 0) if EDGE else tl.load(at)
        s, derivative = scores.modify(s, rows[:, None], keys[None, :], block, modifiers, F)
        if EDGE:
            s = scores.confine(s, rows[:, None], keys[None, :], valid[None, :], band, F)
        to_p = _product(grad, v_block, F)
        if F.dropout:
            to_p = tl.where(scores.kept(rows[:, None], keys[None, :], dropout), to_p * boost, 0.0)
        to_s = _weights(s, lse[:, None]) * (to_p - delta[:, None])
        if to_scores is not None:
            tl.store(to_scores + keys[None, :], to_s, (rows < lengths[0])[:, None] & (keys < lengths[1])[None, :])
        if len(to_q.shape) == 1:
            to_q += tl.sum(to_s, 1)
        else:
            to_q = dot(narrow(to_s * derivative, q.dtype), k_block, to_q, F.tf32x3)
    return to_q


@triton.jit
def tuned_attention_backward_rows(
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
    grad: tl.tensor,
    delta: tl.tensor,
    to_q: tl.tensor,
    to_scores: tl.tensor,
    lists: tl.tensor,
    list_strides: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    mask_strides: tl.tuple,
    lse_strides: tl.tuple,
    grad_strides: tl.tuple,
    to_q_strides: tl.tuple,
    q_step: tl.tensor,
    k_step: tl.tensor,
    v_step: tl.tensor,
    mask_step: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    numbers: tl.tuple,
    factors: tl.tuple,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
    QK_DIM: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """`delta` arrives holding minus the gradient of the log-sum-exp. `to_scores` is dense, and holds zeros."""
    place, first, queries, keys = blocks.locate(tl.program_id(0), q_starts, k_starts, sizes, OWNED, F.has_high)
    lengths = (queries[1], keys[1])
    if F.packed:
        if first >= lengths[0]:
            return
    rows = first + tl.arange(0, OWNED)
    inside, readable = rows < lengths[0], tl.minimum(rows, lengths[0] - 1)

    q_rows = blocks.matrix(q, q_strides, place, 1, queries[0]) + readable * q_strides[3]
    grad_rows = blocks.matrix(grad, grad_strides, place, 1, queries[0]) + readable * grad_strides[3]
    out_rows = blocks.matrix(out, out_strides, place, 1, queries[0]) + readable * out_strides[3]
    grad_block = blocks.load(grad_rows, None, 1, 0, V_WIDTH, V_DIM)
    at = blocks.matrix(0, lse_strides, place, 1, queries[0]) + readable
    sums = _row_sums(grad_block, blocks.load(out_rows, None, 1, 0, V_WIDTH, V_DIM), F)
    own = (rows, blocks.load(q_rows, None, q_step, 0, QK_WIDTH, QK_DIM), grad_block, tl.load(lse + at))

    k = blocks.matrix(k, k_strides, place, head_groups[0], keys[0])
    v = blocks.matrix(v, v_strides, place, head_groups[1], keys[0])
    if F.mask:
        mask = blocks.matrix(mask, mask_strides, place, 1, 0)
        if F.dense_mask:
            mask += readable[:, None] * mask_strides[3]
    if to_scores is not None:
        to_scores += at[:, None] * lengths[1]
    operands = (k, k_strides[3], k_step, v, v_strides[3], v_step, mask_step, factors[2])
    context = scores.prepare(slopes, seed, place, lengths, numbers, factors, F)
    if F.block_size:
        spans = blocks.listed_spans(lists, list_strides, place, first, lengths[1], STEP, F.block_size)
    else:
        spans = blocks.spans(first, lengths[1], context[0], OWNED, STEP, F.has_low, F.has_high)
    if F.dropout:
        # A row with one key has no gradient, since its output is that key's value. Dropout scales the value, and the
        # rounding that follows spoils the cancellation. The scores' gradients must sum to zero, which mends `sums`.
        excess = tl.zeros([OWNED], tl.float32)
        if sink is not None:
            excess -= sums * _weights(tl.load(sink + place[2]), own[3])
        for EDGE in tl.static_range(2):
            excess = _visit_keys(
                excess, own + (sums,), operands, mask, None, spans, lengths, context, STEP, QK_DIM, V_DIM, F, EDGE
            )
        sums += excess
    sums += tl.load(delta + at)
    total = tl.zeros([OWNED, QK_WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        total = _visit_keys(
            total, own + (sums,), operands, mask, to_scores, spans, lengths, context, STEP, QK_DIM, V_DIM, F, EDGE
        )

    to_q_rows = blocks.matrix(to_q, to_q_strides, place, 1, queries[0]) + rows * to_q_strides[3]
    blocks.store(to_q_rows, inside, total * factors[0], 0, QK_DIM)
    tl.debug_barrier()  # Several threads may hold a row, and all must have read `delta` before one writes it.
    tl.store(delta + at, sums, inside)


@triton.jit
def _visit_rows(
    totals: tl.tuple,
    own: tl.tuple,
    operands: tl.tuple,
    mask: tl.tensor,
    spans: tl.tuple,
    q_len: tl.tensor,
    context: tl.tuple,
    STEP: tl.constexpr,
    QK_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    F: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """The blocks of scores are transposed, so that each is the left operand of the product that follows."""
    to_k, to_v = totals
    keys, k, v = own
    q, q_row, q_step, grad, grad_row, lse, delta, mask_row, boost = operands
    band, modifiers, dropout = context
    offsets = tl.arange(0, STEP)
    for counted in tl.range(spans[EDGE][0], spans[EDGE][1], STEP, num_stages=1 if EDGE and not F.has_low else None):
        first = blocks.visited(counted, spans, EDGE and F.has_high, F.block_size)
        rows = tl.multiple_of(first, STEP) + offsets
        valid: tl.tensor = rows < q_len if EDGE else None
        readable = tl.minimum(rows, q_len - 1) if EDGE else rows
        q_block = blocks.load(q + first * q_row + offsets * q_row, valid, q_step, 0, k.shape[1], QK_DIM)
        grad_block = blocks.load(grad + first * grad_row + offsets * grad_row, valid, 1, 0, v.shape[1], V_DIM)
        s = _product(k, q_block, F)
        block = s
        if F.mask:
            block = tl.load(mask + readable[None, :] * mask_row) if F.dense_mask else tl.load(mask)
        s, derivative = scores.modify(s, rows[None, :], keys[:, None], block, modifiers, F)
        if EDGE:
            s = scores.confine(s, rows[None, :], keys[:, None], valid[None, :], band, F)
        p = _weights(s, tl.load(lse + readable)[None, :])
        to_p, applied = _product(v, grad_block, F), p
        if F.dropout:
            kept = scores.kept(rows[None, :], keys[:, None], dropout)
            to_p, applied = tl.where(kept, to_p * boost, 0.0), tl.where(kept, p, 0.0)
        to_v = dot(narrow(applied, k.dtype), grad_block, to_v, F.tf32x3)
        to_s = p * (to_p - tl.load(delta + readable)[None, :])
        to_k = dot(narrow(to_s * derivative, k.dtype), q_block, to_k, F.tf32x3)
    return to_k, to_v


@triton.jit
def tuned_attention_backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    lse: tl.tensor,
    slopes: tl.tensor,
    seed: tl.tensor,
    q_starts: tl.tensor,
    k_starts: tl.tensor,
    grad: tl.tensor,
    delta: tl.tensor,
    to_k: tl.tensor,
    to_v: tl.tensor,
    lists: tl.tensor,
    list_strides: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    lse_strides: tl.tuple,
    grad_strides: tl.tuple,
    to_k_strides: tl.tuple,
    to_v_strides: tl.tuple,
    q_step: tl.tensor,
    k_step: tl.tensor,
    v_step: tl.tensor,
    mask_step: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    numbers: tl.tuple,
    factors: tl.tuple,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
    QK_DIM: tl.constexpr,
    QK_WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """A program sums over all the query's heads that share its key's."""
    group = head_groups[0]
    mirrored = (sizes[0], sizes[1] // group, sizes[3], sizes[2])
    place, first, extent, queries = blocks.locate(tl.program_id(0), k_starts, q_starts, mirrored, OWNED, False)
    lengths = (queries[1], extent[1])
    if F.packed:
        if first >= lengths[1]:
            return
    keys = first + tl.arange(0, OWNED)
    readable = tl.minimum(keys, lengths[1] - 1)
    k_rows = blocks.matrix(k, k_strides, place, 1, extent[0]) + readable * k_strides[3]
    v_rows = blocks.matrix(v, v_strides, place, 1, extent[0]) + readable * v_strides[3]
    k_block = blocks.load(k_rows, None, k_step, 0, QK_WIDTH, QK_DIM)
    own = (keys, k_block, blocks.load(v_rows, None, v_step, 0, V_WIDTH, V_DIM))

    k_total, v_total = tl.zeros([OWNED, QK_WIDTH], tl.float32), tl.zeros([OWNED, V_WIDTH], tl.float32)
    for head in range(place[2] * group, (place[2] + 1) * group):
        here = (place[0], place[1], head)
        at = blocks.matrix(0, lse_strides, here, 1, queries[0])
        q_rows = blocks.matrix(q, q_strides, here, 1, queries[0])
        grad_rows = blocks.matrix(grad, grad_strides, here, 1, queries[0])
        operands = (
            q_rows,
            q_strides[3],
            q_step,
            grad_rows,
            grad_strides[3],
            lse + at,
            delta + at,
            mask_strides[3],
            factors[2],
        )
        masks = blocks.matrix(mask, mask_strides, here, 1, 0) + readable[:, None] * mask_step if F.mask else keys
        context = scores.prepare(slopes, seed, here, lengths, numbers, factors, F)
        if F.block_size:
            spans = blocks.listed_spans(lists, list_strides, here, first, lengths[0], STEP, F.block_size)
        else:
            band = (-context[0][1], -context[0][0])
            spans = blocks.spans(first, lengths[0], band, OWNED, STEP, F.has_high, F.has_low)
        for EDGE in tl.static_range(2):
            k_total, v_total = _visit_rows(
                (k_total, v_total), own, operands, masks, spans, lengths[0], context, STEP, QK_DIM, V_DIM, F, EDGE
            )

    to_k_rows = blocks.matrix(to_k, to_k_strides, place, 1, extent[0]) + keys * to_k_strides[3]
    to_v_rows = blocks.matrix(to_v, to_v_strides, place, 1, extent[0]) + keys * to_v_strides[3]
    blocks.store(to_k_rows, keys < lengths[1], k_total * factors[0], 0, QK_DIM)
    blocks.store(to_v_rows, keys < lengths[1], v_total * factors[2], 0, V_DIM)
