"""The ring of stages between the loading warp and the warpgroups that compute, and the loading warp itself.

`ring` holds the buffers of `a` and of `b`, their barriers, and in paired blocks a fourth item as a mark.

`work` is the number of whole tiles, the number of half tiles that follow them, and the steps along K. When the last
wave of tiles would leave half of the GPU idle, each of its tiles is cut into a left and a right half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from torch_tunedops import _compat
from torch_tunedops.ops import warpgroups
from torch_tunedops.ops.matmul.hopper import pairs
from torch_tunedops.ops.matmul.tiles import locate

ROWS = gl.constexpr(64)
DEPTH = gl.constexpr(64)
STAGE_FREE = gl.constexpr(warpgroups.FIRST_BARRIER)  # one for each stage

tma_load, tma_store = _compat.tma_copies()
_reinterpret = _compat.reinterpret_shared()


@gluon.jit
def allocate(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    box: gl.constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, 1, box[1], box[2], box[3]], descriptor.layout)


@gluon.jit
def matrix(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return buffer.reshape([buffer.shape[1] * buffer.shape[2], buffer.shape[3]])


@gluon.jit
def _stage(buffers: gl.shared_memory_descriptor, slot: gl.tensor, descriptor: gl.tensor) -> gl.shared_memory_descriptor:
    """Return a stage's buffer in the shape of `descriptor`'s box, which for a half tile is the start of it."""
    box: gl.constexpr = descriptor.block_type.shape
    if box[2] * box[3] == buffers.shape[3] * buffers.shape[4]:
        return buffers.index(slot)
    else:
        shape: gl.constexpr = [2 * buffers.shape[0], 1, box[1], box[2], box[3]]
        return _reinterpret(buffers, descriptor.dtype, shape, descriptor.layout).index(2 * slot)


@gluon.jit
def team(ring: gl.tuple) -> gl.tuple:
    """Return the number of this block, or of its pair, and how many of those there are."""
    BLOCKS: gl.constexpr = len(ring) - 2
    return gl.program_id(0) // BLOCKS, gl.num_programs(0) // BLOCKS


@gluon.jit
def place(tile: gl.tensor, side: gl.tensor, walk: gl.tuple, ring: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    """Return this block's matrix, first row and first column in a tile, or with a `side` of 1, in its right half."""
    BLOCKS: gl.constexpr = len(ring) - 2
    HEIGHT: gl.constexpr = ring[0].shape[0] // ring[2].shape[0] * ROWS
    number, row, column = locate(tile, walk)
    return number, (row * BLOCKS + gl.program_id(0) % BLOCKS) * HEIGHT, column * WIDTH + side * (WIDTH // 2)


@gluon.jit
def _load_tile(
    a: gl.tensor,
    b: gl.tensor,
    ring: gl.tuple,
    turn: gl.tuple,
    at: gl.tuple,
    batched: gl.tuple,
    steps: gl.tensor,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    STAGES: gl.constexpr = ring[2].shape[0]
    GROUPS: gl.constexpr = ring[0].shape[0] // STAGES
    HALVES: gl.constexpr = b.block_type.shape[1]
    PIECES: gl.constexpr = b.block_type.nbytes // a.block_type.nbytes
    numbers = at[0] * batched[0], at[0] * batched[1]
    for depth in range(0, steps * DEPTH, DEPTH):
        warpgroups.wait(STAGE_FREE + turn[0], 128 * GROUPS + 32)
        if len(ring) == 4:
            pairs.load_stage(turn, numbers, at, depth, STAGES, PIECES, HALVES, A_TRANSPOSED, B_TRANSPOSED)
        else:
            arrived = ring[2].index(turn[0])
            mbarrier.expect(arrived, GROUPS * a.block_type.nbytes + b.block_type.nbytes)
            corner = [numbers[1], 0, at[2], depth] if B_TRANSPOSED else [numbers[1], 0, depth, at[2]]
            tma_load(b, corner, arrived, _stage(ring[1], turn[0], b))
            for group in gl.static_range(GROUPS):
                row = at[1] + group * ROWS
                corner = [numbers[0], 0, depth, row] if A_TRANSPOSED else [numbers[0], 0, row, depth]
                tma_load(a, corner, arrived, ring[0].index(turn[0] * GROUPS + group))
        turn = warpgroups.advance(turn, STAGES)
    return turn


@gluon.jit
def produce(
    factors: gl.tuple,
    ring: gl.tuple,
    batched: gl.tuple,
    walk: gl.tuple,
    work: gl.tuple,
    WIDTH: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> None:
    tiles, half_tiles, steps = work
    STAGES: gl.constexpr = ring[2].shape[0]
    GROUPS: gl.constexpr = ring[0].shape[0] // STAGES
    if len(ring) == 4:
        pairs.meet()
    first, teams = team(ring)
    turn = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(first, tiles, teams):
        at = place(tile, 0, walk, ring, WIDTH)
        turn = _load_tile(factors[0], factors[1], ring, turn, at, batched, steps, A_TRANSPOSED, B_TRANSPOSED)
    if len(factors) == 3:
        if first < half_tiles:
            at = place(tiles + first // 2, first % 2, walk, ring, WIDTH)
            _load_tile(factors[0], factors[2], ring, turn, at, batched, steps, A_TRANSPOSED, B_TRANSPOSED)

    # Leave no barrier half full.
    for i in gl.static_range(STAGES):
        warpgroups.wait(STAGE_FREE + i, 128 * GROUPS + 32)


@gluon.jit
def release(ring: gl.tuple, slot: gl.tensor, when: gl.tensor = True) -> None:
    warpgroups.arrive(STAGE_FREE + slot, 128 * (ring[0].shape[0] // ring[2].shape[0]) + 32, when)


@gluon.jit
def multiply(
    acc: gl.tensor,
    turn: gl.tuple,
    first: gl.tensor,
    end: gl.tensor,
    b: gl.tensor,
    ring: gl.tuple,
    GROUP: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """Issue some of a tile's steps, and return with the last one running. `turn` is (slot, phase, the slot before)."""
    a_smem, b_smem, full = ring[0], ring[1], ring[2]
    slot, phase, before = turn
    for step in range(first, end):
        left = matrix(a_smem.index(slot * (a_smem.shape[0] // full.shape[0]) + GROUP))
        right = matrix(_stage(b_smem, slot, b))
        if len(ring) == 4:
            pairs.wait(slot, phase)
        else:
            mbarrier.wait(full.index(slot), phase)
        running = warpgroup_mma(
            left.permute((1, 0)) if A_TRANSPOSED else left,
            right.permute((1, 0)) if B_TRANSPOSED else right,
            acc,
            use_acc=step > 0,
            is_async=True,
        )
        acc = warpgroup_mma_wait(1, deps=[running])
        release(ring, before, step > 0)
        before = slot
        slot, phase = warpgroups.advance((slot, phase), full.shape[0])
    return acc, (slot, phase, before)
