"""The int8 kernel in plain Triton: one program for each block of query rows, with the usual online softmax."""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import dot, narrow
from torch_tunedops.ops.attention.portable import blocks, scores
from torch_tunedops.ops.attention.quantised.quantise_kernel import BLOCK, SCALES, first_blocks, key_groups


@triton.jit
def tuned_attention_portable_int8(
    q_small: tl.tensor,
    k_small: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    lse: tl.tensor,
    q_scales: tl.tensor,
    block_scales: tl.tensor,
    q_starts: tl.tensor,
    k_starts: tl.tensor,
    subset: tl.tensor,
    lists: tl.tensor,
    list_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    mask_strides: tl.tuple,
    mask_step: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    QK_DIM: tl.constexpr,
    F: tl.constexpr,
) -> None:
    program = blocks.within(subset, tl.program_id(0), 1 if F.packed else tl.cdiv(sizes[2], ROWS))
    if program < 0:
        return
    place, first, queries, visited = blocks.locate(program, q_starts, k_starts, sizes, ROWS, False)
    q_len, kv_len, rows = queries[1], visited[1], first + tl.arange(0, ROWS)
    if F.packed and first >= q_len:
        return
    before, first_block = first_blocks(place, (queries[0], visited[0]), sizes, head_groups[0], BLOCK, F.packed)
    padded_rows = before * BLOCK + rows
    q = blocks.load(q_small + padded_rows.to(tl.int64) * QK_DIM, None, 1, 0, QK_DIM, QK_DIM)
    q_scale = tl.load(q_scales + padded_rows)[:, None]
    k_small += first_block.to(tl.int64) * (BLOCK * QK_DIM)
    v = blocks.matrix(v, v_strides, place, head_groups[0], visited[0])
    if F.mask:
        mask = blocks.matrix(mask, mask_strides, place, 1, 0)

    top, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    o = tl.zeros([ROWS, QK_DIM], tl.float32)
    if F.block_size:
        spans = blocks.listed_spans(lists, list_strides, place, first, kv_len, KEYS, F.block_size)
    else:
        spans = blocks.spans(first, kv_len, (0, 0), ROWS, KEYS, False, False)
    for counted in range(0, spans[1][1], KEYS):
        start = blocks.visited(counted, spans, False, F.block_size)
        keys = start + tl.arange(0, KEYS)
        valid = keys < kv_len
        k = blocks.load(k_small + keys.to(tl.int64) * QK_DIM, None, 1, 0, QK_DIM, QK_DIM)
        k_scale = tl.load(block_scales + (first_block + start // BLOCK) * SCALES + key_groups(keys))
        s = tl.dot(q, k.T, out_dtype=tl.int32).to(tl.float32) * k_scale[None, :]
        block = tl.load(mask + keys * mask_step, valid, 0)[None, :] if F.mask else s
        s = scores.modify(s, rows[:, None], keys[None, :], block, (q_scale, 0.0, 0.0, 0), F)[0]
        s = tl.where(valid[None, :], s, -float("inf"))

        raised = tl.maximum(top, tl.max(s, 1))
        reference = tl.where(raised == -float("inf"), 0.0, raised)
        e, shrink = tl.exp(s - reference[:, None]), tl.exp(top - reference)
        top, total = raised, total * shrink + tl.sum(e, 1)
        values = blocks.load(v + keys * v_strides[3], valid, 1, 0, QK_DIM, QK_DIM)
        o = dot(narrow(e, values.dtype), values, o * shrink[:, None])

    out_rows = blocks.matrix(out, out_strides, place, 1, queries[0]) + rows * out_strides[3]
    blocks.store(out_rows, rows < q_len, o * tl.where(total == 0, 0.0, 1 / total)[:, None], 0, QK_DIM)
    if lse is not None:
        lse += (place[1] * sizes[1] + place[2]) * q_len + rows
        tl.store(lse, tl.load(lse, rows < q_len) + top + tl.log(tl.where(total == 0, 1.0, total)), rows < q_len)
