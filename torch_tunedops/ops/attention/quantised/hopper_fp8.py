"""A warpgroup of the fp8 kernel. Its weights and values are in e4m3.

A step issues P @ V for the block before and then Q @ K, and adds the first to the output while the second runs. The
first has an accumulator of its own, since `wgmma` adds fp8 products in fewer bits than float32. A product with a
constant gives the rows' sums, so those are of the weights as they were rounded.

The output is held in units of its latest block, which makes an update one multiply-add for each element.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from torch_tunedops.ops.attention.hopper import barriers, masks, output, pipeline, softmax, walk
from torch_tunedops.ops.attention.hopper.tiles import ROWS
from torch_tunedops.ops.attention.quantised import hopper_e4m3 as e4m3
from torch_tunedops.ops.attention.quantised import hopper_tiles as small
from torch_tunedops.ops.attention.quantised.hopper_tiles import THREADS
from torch_tunedops.ops.attention.quantised.quantise_kernel import BLOCK
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.warpgroups import accumulator_layout

_FAINTEST = gl.constexpr(2.0**-40)
"""No block's unit is less than this share of the largest so far, or the output would overflow in it."""
_QUARTER = gl.constexpr(0x28)
"""As an e4m3 byte. If a repeated float is converted, ptxas 12.8 leaves half of the bytes undefined."""


@gluon.jit
def _quarters() -> gl.shared_memory_descriptor:
    """The constant. It gives each of a row's four threads a quarter of the sum, as `output.finish` expects."""
    buffer = gl.allocate_shared_memory(gl.float8e4nv, [8, BLOCK], gl.NVMMASharedLayout(128, 8))
    quarters = gl.full([8, BLOCK], _QUARTER, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    buffer.store(quarters.to(gl.float8e4nv, bitcast=True))
    fence_async_shared()
    return buffer


@gluon.jit
def _afresh(o: gl.tensor, total: gl.tensor) -> gl.tuple:
    """Return a tile's state: its output, its sums, the reference of both, the output's unit, and the largest unit."""
    zeros = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, total.type.layout))
    return gl.full_like(o, 0.0), gl.full_like(total, 0.0), gl.full_like(zeros, softmax.NO_KEY_YET), zeros, zeros


@gluon.jit
def _start_product(p: gl.tensor, transposed: gl.shared_memory_descriptor) -> gl.tensor:
    COLUMNS: gl.constexpr = transposed.shape[0]
    left = e4m3.unpack(p, gl.DotOperandLayout(0, accumulator_layout(COLUMNS, 8), 4))
    fresh = gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS, 8))
    return warpgroup_mma(left, transposed.permute((1, 0)), fresh, use_acc=False, is_async=True)


@gluon.jit
def _apply_values(p: gl.tensor, stage: gl.tuple, slot: gl.tensor) -> gl.tuple:
    """Start the weights' products with the values and with the constant."""
    return _start_product(p, pipeline.matrix(stage[1], slot)), _start_product(p, stage[4])


@gluon.jit
def _accumulate(state: gl.tuple, weights: gl.tuple, pending: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """Wait for `_apply_values`, after which `LATER` products were issued, and add its results to the state."""
    o, total, reference, unit, peak = state
    _p, top, v_scale = weights
    raised = gl.maximum(reference, top)
    shrink, weight = gl.exp2(reference - raised), gl.exp2(top - raised)
    peak = gl.maximum(peak * shrink, weight * v_scale)
    next_unit = gl.maximum(gl.maximum(weight * v_scale, peak * _FAINTEST), 2.0**-126)
    ratio = unit * shrink / next_unit
    fresh, sums = warpgroup_mma_wait(LATER, deps=pending)
    sums = gl.convert_layout(sums.reshape([ROWS, 4, 2]).split()[0], total.type.layout, assert_trivial=True)
    o = softmax.scale_rows(o, ratio) + gl.convert_layout(fresh, o.type.layout, assert_trivial=True)
    return o, total * shrink[:, None] + sums * weight[:, None], raised, next_unit, peak


@gluon.jit
def _step(
    q: gl.tensor,
    state: gl.tuple,
    weights: gl.tuple,
    stage: gl.tuple,
    ring: gl.tuple,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Apply the last block's `weights`. Returns the state, this block's integer scores, and the ring's next place."""
    k_smem, _v_smem, k_full, v_full, _constant = stage
    slot, phase = ring
    mbarrier.wait(k_full.index(slot), phase)
    mbarrier.wait(v_full.index(slot), phase)
    warpgroups.wait(barriers.TURN + GROUP, 256)
    pending = _apply_values(weights[0], stage, slot)
    s_pending = small.start_scores(q, k_smem, slot)
    warpgroups.arrive(barriers.TURN + 1 - GROUP, 256)
    state = _accumulate(state, weights, pending, 1)
    s = gl.convert_layout(warpgroup_mma_wait(0, deps=[s_pending]), accumulator_layout(BLOCK), assert_trivial=True)
    warpgroups.arrive(barriers.STAGE_FREE + slot, THREADS)
    return state, s, warpgroups.advance(ring, k_full.shape[0])


@gluon.jit
def _use_scale(state: gl.tuple, scale: gl.tensor) -> gl.tuple:
    """This changes no result. Without it, ptxas 12.8 spills 128 more bytes at a head dim of 128."""
    o, total, reference, unit, peak = state
    return o, total + 0 * scale, reference, unit, peak


@gluon.jit
def _finish(state: gl.tuple, shared: gl.tuple, at: gl.tuple, GROUP: gl.constexpr) -> None:
    o, total, reference, unit, _peak = state
    output.finish((softmax.scale_rows(o, unit),), total, 1.0, shared[0], at, GROUP)
    small.add_lse(shared, at, reference - 8, total)  # The largest weight is 2**8.


@gluon.jit
def consume(shared: gl.tuple, GROUP: gl.constexpr, F: gl.constexpr, Q_IN_REGISTERS: gl.constexpr) -> gl.tuple:
    """Compute the warpgroup's tiles. Returns the next tile, and the places in both rings."""
    target, buffers, full, geometry, _scales, _masking, _saved = shared
    stage = (buffers[1][0], buffers[2][0], full[1], full[2], _quarters())
    DIM: gl.constexpr = stage[0].shape[-1]

    zero = gl.to_tensor(0)
    ring, q_ring, at = (zero, zero), (zero, zero), output.nowhere(target)
    nothing = gl.zeros([ROWS, BLOCK], gl.float32, accumulator_layout(BLOCK))
    state = _afresh(gl.zeros([ROWS, DIM], gl.float32, accumulator_layout(DIM)), softmax.thread_sums(nothing))
    weights = (e4m3.zeros(nothing), state[2], gl.to_tensor(0.0))
    ROW: gl.constexpr = state[2].type.layout
    key_groups = gl.arange(0, 4, gl.SliceLayout(0, state[1].type.layout))
    tile = gl.program_id(0)
    while tile < geometry[0][GROUP]:  # The second warpgroup rests in short tiles.
        next_at, q_scale, first_scales, mask_row, kv_len, last, own = small.open_tile(shared, tile, ROW, GROUP, F)
        view = walk.begin(own, (), last, BLOCK, F)
        scales = small.scales_of(first_scales, walk.this_block(view, last), kv_len, F)
        k_scale, v_scale = gl.load(scales + key_groups), gl.load(scales + 4)
        mask = small.read_mask(mask_row, walk.this_block(view, last), F)
        q = small.await_query(shared, q_ring, GROUP, Q_IN_REGISTERS)

        # The first step has the ragged block, and its P @ V is the last of the tile before.
        state, s, ring = _step(q, state, weights, stage, ring, GROUP)
        scale = q_scale[:, None] * k_scale[None, :]
        p, top = e4m3.biased(s, scale, small.bias(mask, walk.this_block(view, last), kv_len, F))
        if at[2] >= 0:
            _finish(state, shared, at, GROUP)
        state, weights, at = _use_scale(_afresh(state[0], state[1]), scale), (p, top, v_scale), next_at

        for step in range(last - 1, -1, -1):
            view = walk.ahead(view, own, (), step + 1, BLOCK, F)
            block = walk.this_block(view, step)
            scales = small.scales_of(first_scales, block, kv_len, F)
            k_scale, v_scale = gl.load(scales + key_groups), gl.load(scales + 4)
            mask = small.read_mask(mask_row, block, F)
            state, s, ring = _step(q, state, weights, stage, ring, GROUP)
            scale = q_scale[:, None] * k_scale[None, :]
            if F.mask and barriers.any_thread(masks.alters(mask), GROUP):
                p, top = e4m3.biased(s, scale, small.bias(mask, block, kv_len, F))
            else:
                p, top = e4m3.plain(s, scale)
            state, weights = _use_scale(state, scale), (p, top, v_scale)
        warpgroups.arrive(barriers.QUERY_FREE + q_ring[0], THREADS)
        q_ring = warpgroups.advance(q_ring, full[0].shape[0])
        tile = walk.next_tile(tile, geometry, F)

    if at[2] >= 0:
        mbarrier.wait(full[2].index(ring[0]), ring[1])
        _finish(_accumulate(state, weights, _apply_values(weights[0], stage, ring[0]), 0), shared, at, GROUP)
    return tile, (ring, q_ring)
