"""The 8-bit kernel for sm90: the exact kernel's loading warp and stream of steps, with two warpgroups.

Every step finds its block's maximum, but a row's reference moves only when that passes it by `HEADROOM`. In fp8 a
block's weights are relative to its own maximum, so each uses the format's whole range. Its product has an accumulator
of its own, since `wgmma` adds fp8 products in fewer bits than float32, and is then scaled and added to the output.

In int8, once the reference has settled, lazy steps may follow as in the exact kernel: they find no maximum, and a block
whose weights overflow is done again. fp8 has too little range for that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from torch_tunedops.ops import warpgroups
from torch_tunedops.ops.attention.hopper import barriers, masks, output, pipeline, softmax, tiles
from torch_tunedops.ops.attention.hopper.tiles import ROWS
from torch_tunedops.ops.attention.quantised import hopper_softmax as small
from torch_tunedops.ops.attention.quantised.quantise_kernel import BLOCK, SCALES
from torch_tunedops.ops.warpgroups import accumulator_layout

GROUPS = gl.constexpr(2)
THREADS = gl.constexpr(2 * 128 + 32)


@gluon.constexpr_function
def _byte_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def _pack(e: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return small.pack_e4m3(e) if dtype == gl.float8e4nv else warpgroups.pack(e, dtype)


@gluon.jit
def _apply_values(p: gl.tensor, o: gl.tensor, v: gl.shared_memory_descriptor) -> gl.tensor:
    DIM: gl.constexpr = o.shape[1]
    if v.dtype == gl.float8e4nv:
        operand = small.unpack_e4m3(p, gl.DotOperandLayout(0, _byte_layout(DIM), 4))
        fresh = gl.zeros([ROWS, DIM], gl.float32, _byte_layout(DIM))
        return warpgroup_mma(operand, v.permute((1, 0)), fresh, use_acc=False, is_async=True)
    else:
        operand = warpgroups.unpack(p, v.dtype, gl.DotOperandLayout(0, accumulator_layout(DIM), 2))
        return warpgroup_mma(operand, v, o, is_async=True)


@gluon.jit
def _await_values(pending: gl.tensor, o: gl.tensor, factor: gl.tensor, FP8: gl.constexpr) -> gl.tensor:
    found = gl.convert_layout(warpgroup_mma_wait(0, deps=[pending]), o.type.layout, assert_trivial=True)
    return o + softmax.scale_rows(found, factor) if FP8 else found


@gluon.jit
def _products(
    q: gl.shared_memory_descriptor,
    p: gl.tensor,
    o: gl.tensor,
    stage: gl.tuple,
    ring: gl.tuple,
    in_turn: gl.tensor,
    GROUP: gl.constexpr,
    TURNS: gl.constexpr,
) -> gl.tuple:
    """Issue a step's two products. Returns the integer scores, and the output that is still being accumulated."""
    k_smem, v_smem, k_full, v_full = stage
    mbarrier.wait(k_full.index(ring[0]), ring[1])
    if TURNS:
        warpgroups.wait(barriers.TURN + GROUP, 256, in_turn)
    k, fresh = pipeline.matrix(k_smem, ring[0]), gl.zeros([ROWS, BLOCK], gl.int32, _byte_layout(BLOCK))
    s_pending = warpgroup_mma(q, k.permute((1, 0)), fresh, use_acc=False, is_async=True)
    mbarrier.wait(v_full.index(ring[0]), ring[1])
    pending = _apply_values(p, o, pipeline.matrix(v_smem, ring[0]))
    if TURNS:
        warpgroups.arrive(barriers.TURN + 1 - GROUP, 256, in_turn)
    s = warpgroup_mma_wait(1, deps=[s_pending])
    return gl.convert_layout(s, accumulator_layout(BLOCK), assert_trivial=True), pending


@gluon.jit
def _consume(shared: gl.tuple, GROUP: gl.constexpr, F: gl.constexpr, LAZY: gl.constexpr, TURNS: gl.constexpr) -> None:
    target, buffers, full, geometry, scales, masking = shared
    q_smem, k_smem, v_smem = buffers[0][0], buffers[1][0], buffers[2][0]
    q_full, k_full, v_full = full
    stage = (k_smem, v_smem, k_full, v_full)
    q_scales, block_scales, group = scales
    _batches, heads, q_len, kv_len = geometry[1]
    FP8: gl.constexpr = v_smem.dtype == gl.float8e4nv
    DIM: gl.constexpr = q_smem.shape[-1]
    STAGES: gl.constexpr = k_full.shape[0]
    Q_STAGES: gl.constexpr = q_full.shape[0]

    for i in gl.static_range(Q_STAGES):
        warpgroups.arrive(barriers.QUERY_FREE + i, THREADS)
    for i in gl.static_range(STAGES):
        warpgroups.arrive(barriers.STAGE_FREE + i, THREADS)
    if TURNS and GROUP == 1:
        warpgroups.arrive(barriers.TURN, 256)

    zero, last = gl.to_tensor(0), (kv_len - 1) // BLOCK
    ring, q_ring, at = (zero, zero), (zero, zero), output.nowhere(target)
    o = gl.zeros([ROWS, DIM], gl.float32, accumulator_layout(DIM))
    nothing = gl.zeros([ROWS, BLOCK], gl.float32, accumulator_layout(BLOCK))
    p, total = _pack(nothing, v_smem.dtype), softmax.thread_sums(nothing)
    ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    key_groups = gl.arange(0, 4, gl.SliceLayout(0, total.type.layout))
    factor = gl.zeros([ROWS], gl.float32, ROW)
    tile = gl.program_id(0)
    while tile < geometry[0][GROUP]:  # The second warpgroup rests in short tiles.
        corner, column, queries, _keys = tiles.locate(tile, geometry, GROUPS, F)
        batch, head, row = corner
        row += GROUP * ROWS
        matrix, rows = batch * heads + head, row + gl.arange(0, ROWS, ROW)
        q_scale = gl.load(q_scales + matrix * gl.cdiv(q_len, BLOCK) * BLOCK + rows, rows < q_len, 0.0)[:, None]
        first_scales = block_scales + matrix // group * (last + 1) * SCALES
        scale = q_scale * gl.load(first_scales + last * SCALES + key_groups)[None, :]
        mask = zero
        if F.mask:
            mask_row = (masking[0] + batch * masking[1][0] + head * masking[1][1], masking[1][2], kv_len)
            mask = masks.read(mask_row, last, BLOCK)
        mbarrier.wait(q_full.index(q_ring[0]), q_ring[1])
        q = pipeline.matrix(q_smem, q_ring[0] * GROUPS + GROUP)

        reference, careful = gl.full([ROWS], softmax.NO_KEY_YET, gl.float32, ROW), gl.to_tensor(True)
        block, redo, redos_left = last, gl.to_tensor(False), gl.minimum(1 + last // 8, 8)
        while block >= 0:
            next_scale = gl.load(first_scales + gl.maximum(block - 1, 0) * SCALES + key_groups)
            v_scale = gl.load(first_scales + block * SCALES + 4) if FP8 else 1.0
            next_mask = masks.read(mask_row, block - 1, BLOCK) if F.mask else mask
            s, pending = _products(q, p, o, stage, ring, not redo, GROUP, TURNS)
            x, tops = small.plain(s, scale)
            if careful:
                x, scale, tops = small.biased(x, scale, small.bias(mask, block, kv_len, BLOCK, F))
            top = gl.maximum(gl.max(tops, 1), softmax.NO_KEY_YET)
            raised = gl.where(top - reference > small.HEADROOM, top, reference)
            base = gl.where(gl.abs(top) < 2.0**24, top - small.HEADROOM, top) if FP8 else raised
            e = small.weights(x, scale, base)
            sums, shrink = softmax.thread_sums(e), gl.exp2(reference - raised)
            scale, mask = q_scale * next_scale[None, :], next_mask
            # One vote asks both for this step's rescaling and for a careful next one. No sum is negative: they are read
            # so that ptxas cannot hoist the next wait above the exponentials.
            unusual = gl.maximum(gl.maximum(scale - small.COARSEST, -sums), (raised - reference)[:, None])
            careful = barriers.any_thread(softmax.thread_maximum(unusual) > 0, GROUP)
            o = _await_values(pending, o, factor, FP8)
            warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS)
            ring, p, reference = warpgroups.advance(ring, STAGES), _pack(e, v_smem.dtype), raised
            if FP8:
                weight = gl.exp2(base - raised)
                sums, factor = sums * weight[:, None], weight * v_scale

            if block == last:  # This step's P @ V was the last of the tile before.
                if at[2] >= 0:
                    output.finish((o,), total, 1.0, target, at, GROUP)
                o, total = warpgroups.clear(o), sums
                at = output.place(target, (batch, head, row), column, queries, F)
            else:
                total = total * shrink[:, None] + sums
                if careful:
                    o = softmax.scale_rows(o, shrink)
            if F.mask:
                careful |= barriers.any_thread(masks.alters(mask), GROUP)
            block -= 1

            if LAZY:
                redo, stop = gl.to_tensor(False), careful | (block < 0) | (redos_left == 0)
                careful |= ~stop  # For the step that follows the lazy ones.
                while not stop:
                    next_scale = gl.load(first_scales + gl.maximum(block - 1, 0) * SCALES + key_groups)
                    next_mask = masks.read(mask_row, block - 1, BLOCK) if F.mask else mask
                    s, pending = _products(q, p, o, stage, ring, True, GROUP, TURNS)
                    e = small.weights(s.to(gl.float32), scale, reference)
                    sums = softmax.thread_sums(e)
                    redo = barriers.any_thread(softmax.overflowed(sums, v_smem.dtype), GROUP)
                    o = _await_values(pending, o, factor, FP8)
                    warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS, not redo)
                    p, stop = _pack(e, v_smem.dtype), redo | (block == 0)
                    if F.mask:
                        stop |= barriers.any_thread(masks.alters(next_mask), GROUP)
                        mask = gl.where(redo, mask, next_mask)
                    if not redo:
                        ring = warpgroups.advance(ring, STAGES)
                        total += sums
                        scale = q_scale * next_scale[None, :]
                        block -= 1
                if redo:
                    p = warpgroups.clear(p)  # The stage's values have been applied already.
                    redos_left -= 1
        warpgroups.arrive(barriers.QUERY_FREE + q_ring[0], THREADS)
        q_ring = warpgroups.advance(q_ring, Q_STAGES)
        tile += gl.num_programs(0)

    if at[2] >= 0:
        mbarrier.wait(v_full.index(ring[0]), ring[1])
        o = _await_values(_apply_values(p, o, pipeline.matrix(v_smem, ring[0])), o, factor, FP8)
        output.finish((o,), total, 1.0, target, at, GROUP)
    if GROUP == 1:
        pipeline.rest(tile, (ring, q_ring), full, geometry, BLOCK, GROUPS, TURNS)
    if TURNS and GROUP == 0:
        warpgroups.wait(barriers.TURN, 256)
    tma.store_wait(0)


@gluon.jit
def tuned_attention_hopper_8_bit(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    mask: gl.tensor,
    q_scales: gl.tensor,
    block_scales: gl.tensor,
    mask_strides: gl.tuple,
    tiling: gl.tuple,
    sizes: gl.tuple,
    head_groups: gl.tuple,
    numbers: gl.tuple,
    STAGES: gl.constexpr,
    F: gl.constexpr,
    LAZY: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    loads = ((q,), (k,), (v,))
    buffers = (pipeline.allocate((q,), 2 * GROUPS), pipeline.allocate((k,), STAGES), pipeline.allocate((v,), STAGES))
    full = (
        warpgroups.arrival_barriers(2, GROUPS),
        warpgroups.arrival_barriers(STAGES, 1),
        warpgroups.arrival_barriers(STAGES, 1),
    )
    target, geometry = ((out,), pipeline.allocate((out,), GROUPS)), (tiling, sizes, numbers)
    masking = (mask, mask_strides) if F.mask else ()
    shared = (target, buffers, full, geometry, (q_scales, block_scales, head_groups[0]), masking)
    gl.warp_specialize(
        [
            (_consume, (shared, 0, F, LAZY, TURNS)),
            (_consume, (shared, 1, F, LAZY, TURNS)),
            (pipeline.produce, (loads, buffers, full, geometry, head_groups, GROUPS, F)),
        ],
        [4, 1],
        [240, 24],
    )
