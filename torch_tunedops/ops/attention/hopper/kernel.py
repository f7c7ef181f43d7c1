"""The kernel: persistent blocks of one loading warp and two or three warpgroups of 64 query rows each.

Each step issues Q @ K for one block of keys and P @ V for the block before, and takes the exponentials while the
second product runs. There are two kinds of step:

- A careful step applies masks and follows the running maximum, as the usual online softmax does.
- A lazy step does neither, which saves a third of the instructions. If its exponentials overflow, a careful step
  does the block again. A tile with large scores, or that has overflowed a few times, takes careful steps only.
  A dense mask's block that adds one bias to every score can still take a lazy step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from torch_tunedops.ops.attention import problem
from torch_tunedops.ops.attention.hopper import barriers, dense_mask, masks, output, pipeline, softmax, tiles, walk
from torch_tunedops.ops.attention.hopper.tiles import ROWS
from torch_tunedops.ops.attention.portable import blocks, scores
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.pdl import follow_predecessor
from torch_tunedops.primitives.warpgroups import accumulator_layout

_LOG2_E = gl.constexpr(problem.LOG2_E)


@gluon.constexpr_function
def _operand_layout(columns: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def _empty_output(v_smem: gl.tuple) -> gl.tuple:
    return [_zeros(piece.shape[-1]) for piece in v_smem]


@gluon.jit
def _scale_output(o: gl.tuple, factor: gl.tensor) -> gl.tuple:
    return [softmax.scale_rows(piece, factor) for piece in o]


@gluon.jit
def _queries(q_smem: gl.tuple, slot: gl.tensor, KEYS: gl.constexpr, IN_REGISTERS: gl.constexpr) -> gl.tuple:
    if IN_REGISTERS:
        return [pipeline.matrix(piece, slot).load(_operand_layout(KEYS)) for piece in q_smem]
    else:
        return [pipeline.matrix(piece, slot) for piece in q_smem]


@gluon.jit
def _apply_values(p: gl.tensor, o: gl.tuple, v_smem: gl.tuple, slot: gl.tensor) -> gl.tuple:
    pending: gl.tuple = ()
    for i in gl.static_range(len(o)):
        operand = warpgroups.unpack(p, v_smem[i].dtype, _operand_layout(o[i].shape[1]))
        pending = pending + (warpgroup_mma(operand, pipeline.matrix(v_smem[i], slot), o[i], is_async=True),)
    return pending


@gluon.jit
def _await_values(pending: gl.tuple) -> gl.tuple:
    if len(pending) == 1:
        return (warpgroup_mma_wait(0, deps=pending),)
    else:
        return warpgroup_mma_wait(0, deps=pending)


@gluon.jit
def _products(
    q: gl.tuple,
    p: gl.tensor,
    o: gl.tuple,
    stage: gl.tuple,
    ring: gl.tuple,
    in_turn: gl.tensor,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> gl.tuple:
    """Issue a step's two products. Returns the scores, and the output that is still being accumulated."""
    k_smem, v_smem, k_full, v_full = stage
    slot, phase = ring
    mbarrier.wait(k_full.index(slot), phase)
    warpgroups.wait(barriers.TURN + GROUP, 256, in_turn)
    s = _zeros(2 * p.shape[1])
    for i in gl.static_range(len(q)):
        s = warpgroup_mma(q[i], pipeline.matrix(k_smem[i], slot).permute((1, 0)), s, use_acc=i > 0, is_async=True)
    mbarrier.wait(v_full.index(slot), phase)
    pending = _apply_values(p, o, v_smem, slot)
    warpgroups.arrive(barriers.TURN + (GROUP + 1) % GROUPS, 256, in_turn)
    return warpgroup_mma_wait(len(pending), deps=[s]), pending


@gluon.jit
def _clear_output(o: gl.tuple) -> gl.tuple:
    return [warpgroups.clear(piece) for piece in o]


@gluon.jit
def _consume(
    shared: gl.tuple,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
    F: gl.constexpr,
    Q_IN_REGISTERS: gl.constexpr,
    MASK_DTYPE: gl.constexpr,
) -> None:
    target, buffers, full, geometry, scales, masking, saved, dropping, tables = shared
    q_smem, k_smem, v_smem = buffers
    q_full, k_full, v_full = full
    stage = (k_smem, v_smem, k_full, v_full)
    _batches, heads, tokens, _key_tokens = geometry[1]
    boost = dropping[1] if F.dropout else 1.0
    dtype: gl.constexpr = v_smem[0].dtype
    KEYS: gl.constexpr = k_smem[0].shape[-2]
    STAGES: gl.constexpr = k_full.shape[0]
    Q_STAGES: gl.constexpr = q_full.shape[0]
    THREADS: gl.constexpr = 128 * GROUPS + 32

    pipeline.begin(full, GROUP, GROUPS)
    zero = gl.to_tensor(0)
    ring, q_ring = (zero, zero), (zero, zero)
    o = _empty_output(v_smem)
    p = warpgroups.pack(_zeros(KEYS), dtype)
    total = softmax.thread_sums(_zeros(KEYS))
    at = output.nowhere(target)
    RESTS: gl.constexpr = GROUP == GROUPS - 1 and not (F.has_low or F.has_high or F.packed or F.listed)
    tile = gl.program_id(0)
    while tile < geometry[0][1 if RESTS else 0]:
        corner, column, queries, keys = tiles.locate(tile, geometry, GROUPS, F)
        batch, head, row = corner
        lengths, kv_len = (queries[1], keys[1]), keys[1]
        first, last, own = walk.steps(corner, lengths, geometry, GROUPS, KEYS, F)
        row += GROUP * ROWS
        entries = walk.table_row(tables, (batch, head, row), lengths)
        view = walk.begin(own, entries, last, KEYS, F)
        band = scores.band(lengths, geometry[2], F)
        inner = blocks.spans(row, kv_len, band, ROWS, KEYS, F.has_low, F.has_high)[0]
        last_lazy = inner[0] // KEYS if F.has_low else 0
        dropout = scores.salts(gl.load(dropping[0]), batch, head, geometry[2]) if F.dropout else (0, 0, 0)
        if F.mask:
            mask_base, mask_strides, inverse_scale = masking
            mask_row = (mask_base + batch * mask_strides[0] + head * mask_strides[1], mask_strides[2], kv_len)
            mask = masks.read(mask_row, last, KEYS)
        if F.dense_mask:
            words = dense_mask.read(masking[0], entries[1], view, KEYS, MASK_DTYPE)
        mbarrier.wait(q_full.index(q_ring[0]), q_ring[1])
        q = _queries(q_smem, q_ring[0] * GROUPS + GROUP, KEYS, Q_IN_REGISTERS)

        reference = gl.full([ROWS], softmax.NO_KEY_YET, gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
        # A redo costs about what six lazy steps save.
        redos_left = gl.minimum(1 + (last - first) // 8, 8)
        redo, positive = gl.to_tensor(False), gl.to_tensor(False)
        step = last
        while step >= first:
            # A careful step.
            if F.mask:
                next_mask = masks.read(mask_row, step - 1, KEYS)
            key, next_view = walk.this_block(view, step) * KEYS, walk.ahead(view, own, entries, step, KEYS, F)
            s, pending = _products(q, p, o, stage, ring, not redo, GROUP, GROUPS)
            if F.mask:
                s = masks.apply(s, mask, step, kv_len, inverse_scale)
            elif F.dense_mask:
                s = dense_mask.apply(s, view[1], words, masking[1], MASK_DTYPE)
                words = dense_mask.read(masking[0], entries[1], next_view, KEYS, MASK_DTYPE)
            elif len(entries) and view[1] == 0:
                s = gl.full_like(s, -float("inf"))
            s = masks.confine(s, row, key, kv_len, band, F)
            e, reference, shrink = softmax.follow_maximum(s, reference, positive, scales, dtype)
            sums = softmax.thread_sums(e)
            e = masks.drop(e, row, key, dropout, F)
            careful = barriers.any_thread(softmax.wild(reference, sums, dtype), GROUP)
            o = _await_values(pending)
            warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS)
            ring = warpgroups.advance(ring, STAGES)
            p = warpgroups.pack(e, dtype)
            if step == last:  # this step's P @ V was the last of the tile before
                if Q_IN_REGISTERS:
                    warpgroups.arrive(barriers.QUERY_FREE + q_ring[0], THREADS)
                if at[2] >= 0:
                    output.finish(o, total, boost, target, at, GROUP)
                o, total = _clear_output(o), sums
                at = output.place(target, (batch, head, row), column, queries, F)
            else:
                o, total = _scale_output(o, shrink), softmax.scale_rows(total, shrink) + sums
            step, view = step - 1, next_view
            careful |= redos_left == 0
            if careful & (step >= first) & ~positive:
                positive = not barriers.any_thread(softmax.negative(reference, dtype), GROUP)
            careful |= step < last_lazy
            if F.has_high:
                careful |= step * KEYS >= inner[1]
            if F.mask:
                mask = next_mask
                careful |= barriers.any_thread(masks.alters(mask), GROUP)
            if F.dense_mask:
                careful |= dense_mask.is_mixed(view[1])

            redo, lazy = gl.to_tensor(False), not careful
            while not careful:
                if F.mask:
                    next_mask = masks.read(mask_row, step - 1, KEYS)
                next_view = walk.ahead(view, own, entries, step, KEYS, F)
                s, pending = _products(q, p, o, stage, ring, True, GROUP, GROUPS)
                offset = reference - walk.bias(view) * _LOG2_E if len(entries) else reference
                e = gl.exp2(s * scales[0] - offset[:, None])
                sums = softmax.thread_sums(e)
                e = masks.drop(e, row, walk.this_block(view, step) * KEYS, dropout, F)
                # The vote also keeps ptxas from hoisting the next wait above the exponentials.
                redo = barriers.any_thread(softmax.overflowed(sums, dtype), GROUP)
                o = _await_values(pending)
                warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS, not redo)
                p = warpgroups.pack(e, dtype)
                careful = redo | (step == last_lazy)
                if F.mask:
                    careful |= barriers.any_thread(masks.alters(next_mask), GROUP)
                    mask = gl.where(redo, mask, next_mask)
                if F.dense_mask:
                    careful |= dense_mask.is_mixed(next_view[1])
                if not redo:
                    ring = warpgroups.advance(ring, STAGES)
                    total += sums
                    step, view = step - 1, next_view
            if F.dense_mask and lazy:
                words = dense_mask.read(masking[0], entries[1], view, KEYS, MASK_DTYPE)
            if redo:
                p = warpgroups.clear(p)  # the stage's values have been applied already
                redos_left -= 1
        if len(saved):
            before = (head if F.packed else batch * heads + head) * tokens + queries[0] + row
            output.save_lse(
                saved[0] + before, queries[1] - row, softmax.true_reference(reference, scales, dtype), total, F
            )
        if not Q_IN_REGISTERS:
            warpgroups.arrive(barriers.QUERY_FREE + q_ring[0], THREADS)
        q_ring = warpgroups.advance(q_ring, Q_STAGES)
        tile = walk.next_tile(tile, geometry, F)

    if at[2] >= 0:
        mbarrier.wait(v_full.index(ring[0]), ring[1])
        output.finish(_await_values(_apply_values(p, o, v_smem, ring[0])), total, boost, target, at, GROUP)
    if RESTS:
        pipeline.rest(tile, (ring, q_ring), full, geometry, KEYS, GROUPS)
    pipeline.end(GROUP)


@gluon.jit
def _pieces(main: gl.tensor, tail: gl.tensor) -> gl.tuple:
    if tail is None:
        return (main,)
    else:
        return main, tail


@gluon.jit
def tuned_attention_hopper(
    q_main: gl.tensor,
    q_tail: gl.tensor,
    k_main: gl.tensor,
    k_tail: gl.tensor,
    v_main: gl.tensor,
    v_tail: gl.tensor,
    o_main: gl.tensor,
    o_tail: gl.tensor,
    out: gl.tensor,
    mask: gl.tensor,
    lse: gl.tensor,
    seed: gl.tensor,
    q_starts: gl.tensor,
    k_starts: gl.tensor,
    subset: gl.tensor,
    lists: gl.tensor,
    queue: gl.tensor,
    table: gl.tensor,
    mixed: gl.tensor,
    list_strides: gl.tuple,
    table_strides: gl.tuple,
    out_strides: gl.tuple,
    mask_strides: gl.tuple,
    v_dim: gl.tensor,
    tiling: gl.tuple,
    sizes: gl.tuple,
    head_groups: gl.tuple,
    numbers: gl.tuple,
    factors: gl.tuple,
    scales: gl.tuple,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    Q_STAGES: gl.constexpr,
    F: gl.constexpr,
    Q_IN_REGISTERS: gl.constexpr,
) -> None:
    q_desc, k_desc, v_desc = _pieces(q_main, q_tail), _pieces(k_main, k_tail), _pieces(v_main, v_tail)
    buffers = (
        pipeline.allocate(q_desc, Q_STAGES * GROUPS),
        pipeline.allocate(k_desc, STAGES),
        pipeline.allocate(v_desc, STAGES),
    )
    if o_main is None:
        target: gl.tuple = (out, out_strides, v_dim)
    else:
        target = (_pieces(o_main, o_tail), pipeline.allocate(_pieces(o_main, o_tail), GROUPS))
    full = (
        warpgroups.arrival_barriers(Q_STAGES, len(q_desc) * GROUPS),
        warpgroups.arrival_barriers(STAGES, len(k_desc)),
        warpgroups.arrival_barriers(STAGES, len(v_desc)),
    )
    follow_predecessor(True)
    if subset is not None:
        tiling = tiles.restrict(tiling, subset)
        if gl.program_id(0) >= tiling[0]:
            return
    geometry: gl.tuple = (tiling, sizes, numbers, q_starts, k_starts) if F.packed else (tiling, sizes, numbers)
    if F.listed:
        geometry = (tiling, sizes, numbers, lists, list_strides, queue)
    masking = (mask, mask_strides, scales[2]) if F.mask else (mixed, scales[2]) if F.dense_mask else ()
    tables = () if table is None else (table, table_strides)
    MASK_DTYPE: gl.constexpr = mask.dtype.element_ty if F.dense_mask else None
    saved = () if lse is None else (lse,)
    dropping = (seed, factors[2]) if F.dropout else ()
    shared = (target, buffers, full, geometry, (scales[0], scales[1]), masking, saved, dropping, tables)
    loads = (q_desc, k_desc, v_desc)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, GROUPS, F, Q_IN_REGISTERS, MASK_DTYPE)),
                (_consume, (shared, 1, GROUPS, F, Q_IN_REGISTERS, MASK_DTYPE)),
                (pipeline.produce, (loads, buffers, full, geometry, head_groups, GROUPS, F)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, GROUPS, F, Q_IN_REGISTERS, MASK_DTYPE)),
                (_consume, (shared, 1, GROUPS, F, Q_IN_REGISTERS, MASK_DTYPE)),
                (_consume, (shared, 2, GROUPS, F, Q_IN_REGISTERS, MASK_DTYPE)),
                (pipeline.produce, (loads, buffers, full, geometry, head_groups, GROUPS, F)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
