"""What the int8 and the fp8 warpgroups share: a tile's operands, and a block's integer scores. Scores are in base 2.

A tensor of [64, 4] has one number for each of a row's four threads, as `softmax.thread_sums` gives.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from torch_tunedops.ops.attention.hopper import masks, output, pipeline, softmax, tiles, walk
from torch_tunedops.ops.attention.hopper.tiles import ROWS
from torch_tunedops.ops.attention.quantised.quantise_kernel import BLOCK, SCALES, first_blocks
from torch_tunedops.primitives.warpgroups import accumulator_layout

GROUPS = gl.constexpr(2)
THREADS = gl.constexpr(2 * 128 + 32)


@gluon.jit
def open_tile(shared: gl.tuple, tile: gl.tensor, ROW: gl.constexpr, GROUP: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """Return the output's place, the queries' scales, the first block's scales, the mask's row, the key length, the
    first step, and the list of blocks. A block mask with blocks of 64 is a key mask to each warpgroup.
    """
    target, _buffers, _full, geometry, scales, masking, _saved = shared
    q_scales, block_scales, group = scales
    corner, column, queries, keys = tiles.locate(tile, geometry, GROUPS, F)
    batch, head, row = corner
    row += GROUP * ROWS
    rows, kv_len = row + gl.arange(0, ROWS, ROW), keys[1]
    before = first_blocks((0, batch, head), (queries[0], keys[0]), geometry[1], group, BLOCK, F.packed)
    q_scale = gl.load(q_scales + before[0] * BLOCK + rows, rows < queries[1], 0.0)
    first_scales = block_scales + before[1] * SCALES
    mask_row: gl.tuple = ()
    if F.mask:
        mask, strides = masking
        if F.block_size:
            mask += gl.minimum(row, queries[1] - 1) // ROWS * strides[3]
        mask_row = (mask + batch * strides[0] + head * strides[1], strides[2], kv_len)
    _first, last, own = walk.steps(corner, (queries[1], kv_len), geometry, GROUPS, BLOCK, F)
    at = output.place(target, (batch, head, row), column, queries, F)
    return at, q_scale, first_scales, mask_row, kv_len, last, own


@gluon.jit
def add_lse(shared: gl.tuple, at: gl.tuple, reference: gl.tensor, total: gl.tensor) -> None:
    """Complete the log-sum-exp that the quantising pass began, if the call has one."""
    if len(shared[6]):
        _batches, heads, q_len, _kv_len = shared[3][1]
        rows = at[2] + gl.arange(0, ROWS, reference.type.layout)
        lse = shared[6][0] + (at[0] * heads + at[1]) * q_len + rows
        base_2 = reference + gl.log2(gl.convert_layout(gl.sum(total, 1), reference.type.layout, assert_trivial=True))
        gl.store(lse, gl.load(lse, rows < q_len, 0.0) + base_2 * 0.6931471805599453, rows < q_len)


@gluon.jit
def read_mask(mask_row: gl.tuple, block: gl.tensor, F: gl.constexpr) -> gl.tensor:
    return masks.read(mask_row, block, BLOCK, F.block_size or 1) if F.mask else gl.to_tensor(0)


@gluon.jit
def scales_of(first_scales: gl.tensor, block: gl.tensor, kv_len: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """A list may hold the block past the end, which has no scales of its own."""
    return first_scales + (gl.minimum(block, (kv_len - 1) // BLOCK) if F.listed else block) * SCALES


@gluon.jit
def await_query(shared: gl.tuple, q_ring: gl.tuple, GROUP: gl.constexpr, IN_REGISTERS: gl.constexpr) -> gl.tensor:
    mbarrier.wait(shared[2][0].index(q_ring[0]), q_ring[1])
    q = pipeline.matrix(shared[1][0][0], q_ring[0] * GROUPS + GROUP)
    return q.load(gl.DotOperandLayout(0, accumulator_layout(BLOCK, 8), 4)) if IN_REGISTERS else q


@gluon.jit
def start_scores(q: gl.tensor, k_smem: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.tensor:
    fresh = gl.zeros([ROWS, BLOCK], gl.int32, accumulator_layout(BLOCK, 8))
    return warpgroup_mma(q, pipeline.matrix(k_smem, slot).permute((1, 0)), fresh, use_acc=False, is_async=True)


@gluon.jit
def thread_tops(s: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(softmax.thread_tops(s), like.type.layout, assert_trivial=True)


@gluon.jit
def bias(mask: gl.tensor, block: gl.tensor, kv_len: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """Return what a block of a key mask and the end of the keys add to the scores."""
    layout: gl.constexpr = gl.SliceLayout(0, accumulator_layout(BLOCK))
    added = gl.convert_layout(masks.as_bias(mask, 1.4426950408889634), layout) if F.mask else 0.0
    # Opaque to LLVM, which would compute the last block's bias once, and spill it.
    end = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [kv_len - block * BLOCK], gl.int32, is_pure=False, pack=1
    )
    return gl.where(masks.before(gl.arange(0, BLOCK, layout), end), added, -float("inf"))


@gluon.jit
def biased(s: gl.tensor, scale: gl.tensor, added: gl.tensor) -> gl.tuple:
    """Return the scores of floats `s`, scaled and with a bias, and each thread's largest."""
    scaled = (softmax.by_thread(s) * scale[:, None, :, None]).reshape(s.shape)
    x = gl.convert_layout(scaled, s.type.layout, assert_trivial=True) + added[None, :]
    return x, gl.max(gl.max(softmax.by_thread(x), 3), 1)
