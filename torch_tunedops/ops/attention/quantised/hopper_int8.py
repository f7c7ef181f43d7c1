"""A warpgroup of the int8 kernel. Its stream of steps is the exact kernel's, and its weights have 16 bits.

A row's reference starts `softmax.headroom` above its maximum. A step finds its block's maximum, but the reference moves
only by more than `_SLACK`. Once it has settled, lazy steps follow: they find no maximum, and a block whose weights
overflow is done again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from torch_tunedops.ops.attention.hopper import barriers, masks, output, pipeline, softmax, walk
from torch_tunedops.ops.attention.hopper.tiles import ROWS
from torch_tunedops.ops.attention.quantised import hopper_tiles as small
from torch_tunedops.ops.attention.quantised.hopper_tiles import THREADS
from torch_tunedops.ops.attention.quantised.quantise_kernel import BLOCK
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.warpgroups import accumulator_layout

_SLACK = gl.constexpr(8.0)


@gluon.jit
def _weights(x: gl.tensor, scale: gl.tensor, reference: gl.tensor) -> gl.tensor:
    offset = gl.full_like(scale, 1.0) * reference[:, None]
    e = gl.exp2(softmax.by_thread(x) * scale[:, None, :, None] - offset[:, None, :, None])
    return gl.convert_layout(e.reshape(x.shape), x.type.layout, assert_trivial=True)


@gluon.jit
def _apply_values(p: gl.tensor, o: gl.tensor, stage: gl.tuple, ring: gl.tuple) -> gl.tensor:
    _k_smem, v_smem, _k_full, v_full = stage
    mbarrier.wait(v_full.index(ring[0]), ring[1])
    operand = warpgroups.unpack(p, v_smem.dtype, gl.DotOperandLayout(0, accumulator_layout(o.shape[1]), 2))
    return warpgroup_mma(operand, pipeline.matrix(v_smem, ring[0]), o, is_async=True)


@gluon.jit
def _products(
    q: gl.tensor,
    p: gl.tensor,
    o: gl.tensor,
    stage: gl.tuple,
    ring: gl.tuple,
    in_turn: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Issue a step's two products. Returns the integer scores, and the output that is still being accumulated."""
    mbarrier.wait(stage[2].index(ring[0]), ring[1])
    warpgroups.wait(barriers.TURN + GROUP, 256, in_turn)
    s_pending = small.start_scores(q, stage[0], ring[0])
    pending = _apply_values(p, o, stage, ring)
    warpgroups.arrive(barriers.TURN + 1 - GROUP, 256, in_turn)
    s = warpgroup_mma_wait(1, deps=[s_pending])
    return gl.convert_layout(s, accumulator_layout(BLOCK), assert_trivial=True), pending


@gluon.jit
def consume(shared: gl.tuple, GROUP: gl.constexpr, F: gl.constexpr, Q_IN_REGISTERS: gl.constexpr) -> gl.tuple:
    """Compute the warpgroup's tiles. Returns the next tile, and the places in both rings."""
    target, buffers, full, geometry, _scales, _masking, _saved = shared
    stage = (buffers[1][0], buffers[2][0], full[1], full[2])
    dtype: gl.constexpr = stage[1].dtype
    DIM: gl.constexpr = stage[0].shape[-1]
    STAGES: gl.constexpr = full[1].shape[0]

    zero = gl.to_tensor(0)
    ring, q_ring, at = (zero, zero), (zero, zero), output.nowhere(target)
    o = gl.zeros([ROWS, DIM], gl.float32, accumulator_layout(DIM))
    nothing = gl.zeros([ROWS, BLOCK], gl.float32, accumulator_layout(BLOCK))
    p, total = warpgroups.pack(nothing, dtype), softmax.thread_sums(nothing)
    ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    key_groups = gl.arange(0, 4, gl.SliceLayout(0, total.type.layout))
    tile = gl.program_id(0)
    while tile < geometry[0][GROUP]:  # The second warpgroup rests in short tiles.
        next_at, q_scale, first_scales, mask_row, kv_len, last, own = small.open_tile(shared, tile, ROW, GROUP, F)
        view = walk.begin(own, (), last, BLOCK, F)
        scale = (
            q_scale[:, None]
            * gl.load(small.scales_of(first_scales, walk.this_block(view, last), kv_len, F) + key_groups)[None, :]
        )
        mask = small.read_mask(mask_row, walk.this_block(view, last), F)
        q = small.await_query(shared, q_ring, GROUP, Q_IN_REGISTERS)

        reference, careful = gl.full([ROWS], softmax.NO_KEY_YET, gl.float32, ROW), gl.to_tensor(True)
        step, redo, redos_left = last, gl.to_tensor(False), gl.minimum(1 + last // 8, 8)
        while step >= 0:
            following, next_view = walk.next_block(view, step), walk.ahead(view, own, (), step, BLOCK, F)
            next_scale = gl.load(small.scales_of(first_scales, gl.maximum(following, 0), kv_len, F) + key_groups)
            next_mask = small.read_mask(mask_row, following, F)
            s, pending = _products(q, p, o, stage, ring, not redo, GROUP)
            x, tops = s.to(gl.float32), small.thread_tops(s, scale).to(gl.float32) * scale
            if careful:
                x, tops = small.biased(x, scale, small.bias(mask, walk.this_block(view, step), kv_len, F))
                scale = gl.full_like(scale, 1.0)
            wanted = gl.maximum(gl.max(tops, 1), softmax.NO_KEY_YET) + softmax.headroom(dtype)
            raised = gl.where(wanted - reference > _SLACK, wanted, reference)
            e = _weights(x, scale, raised)
            sums, shrink = softmax.thread_sums(e), gl.exp2(reference - raised)
            scale, mask = q_scale[:, None] * next_scale[None, :], next_mask
            # One vote asks both for this step's rescaling and for a careful next one. No sum is negative: they are read
            # so that ptxas cannot hoist the next wait above the exponentials.
            unusual = gl.maximum(-sums, (raised - reference)[:, None])
            careful = barriers.any_thread(softmax.thread_maximum(unusual) > 0, GROUP)
            o = warpgroup_mma_wait(0, deps=[pending])
            warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS)
            ring, p, reference = warpgroups.advance(ring, STAGES), warpgroups.pack(e, dtype), raised

            if step == last:  # This step's P @ V was the last of the tile before.
                if at[2] >= 0:
                    output.finish((o,), total, 1.0, target, at, GROUP)
                o, total, at = warpgroups.clear(o), sums, next_at
            else:
                total = total * shrink[:, None] + sums
                if careful:
                    o = softmax.scale_rows(o, shrink)
            if F.mask:
                careful |= barriers.any_thread(masks.alters(mask), GROUP)
            step, view = step - 1, next_view

            redo, stop = gl.to_tensor(False), careful | (step < 0) | (redos_left == 0)
            careful |= ~stop  # For the step that follows the lazy ones.
            while not stop:
                following, next_view = walk.next_block(view, step), walk.ahead(view, own, (), step, BLOCK, F)
                next_scale = gl.load(small.scales_of(first_scales, gl.maximum(following, 0), kv_len, F) + key_groups)
                next_mask = small.read_mask(mask_row, following, F)
                s, pending = _products(q, p, o, stage, ring, True, GROUP)
                e = _weights(s.to(gl.float32), scale, reference)
                sums = softmax.thread_sums(e)
                redo = barriers.any_thread(softmax.overflowed(sums, dtype), GROUP)
                o = warpgroup_mma_wait(0, deps=[pending])
                warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS, not redo)
                p, stop = warpgroups.pack(e, dtype), redo | (step == 0)
                if F.mask:
                    stop |= barriers.any_thread(masks.alters(next_mask), GROUP)
                    mask = gl.where(redo, mask, next_mask)
                if not redo:
                    ring = warpgroups.advance(ring, STAGES)
                    total += sums
                    scale = q_scale[:, None] * next_scale[None, :]
                    step, view = step - 1, next_view
            if redo:
                p = warpgroups.clear(p)  # The stage's values have been applied already.
                redos_left -= 1
        warpgroups.arrive(barriers.QUERY_FREE + q_ring[0], THREADS)
        small.add_lse(shared, at, reference, total)
        q_ring = warpgroups.advance(q_ring, full[0].shape[0])
        tile = walk.next_tile(tile, geometry, F)

    if at[2] >= 0:
        o = warpgroup_mma_wait(0, deps=[_apply_values(p, o, stage, ring)])
        output.finish((o,), total, 1.0, target, at, GROUP)
    return tile, (ring, q_ring)
