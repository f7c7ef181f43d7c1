"""The ring of stages between the loading warp and the warpgroups that compute, and the loading warp itself.

`work` is the number of whole tiles, the number of pieces of tiles that follow them, and the steps along K. When the
last wave would leave half of the GPU idle, its tiles are cut into a left and a right half, or else split along K. In
that case `work` also has the parts in a tile, and the steps in a part.

`beyond` is empty, or holds a second descriptor for the left factor and the depth from which that serves.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from torch_tunedops._compat.triton import reinterpret_shared, tma_copies
from torch_tunedops.ops.matmul.tiles import locate
from torch_tunedops.primitives import warpgroups

ROWS = gl.constexpr(64)
STAGE_FREE = gl.constexpr(warpgroups.FIRST_BARRIER)  # one for each stage

tma_load, tma_store = tma_copies()
_reinterpret = reinterpret_shared()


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
def place(tile: gl.tensor, side: gl.tensor, walk: gl.tuple, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """Return the matrix, first row and first column of a tile, or with a `side` of 1, of its right half."""
    number, row, column = locate(tile, walk)
    return number, row * HEIGHT, column * WIDTH + side * (WIDTH // 2)


@gluon.jit
def _load_tile(
    a: gl.tensor,
    beyond: gl.tuple,
    b: gl.tensor,
    ring: gl.tuple,
    slot: gl.tensor,
    at: gl.tuple,
    batched: gl.tuple,
    first: gl.tensor,
    steps: gl.tensor,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    a_smem, b_smem, full = ring
    GROUPS: gl.constexpr = a_smem.shape[0] // full.shape[0]
    DEPTH: gl.constexpr = a_smem.shape[3 if A_TRANSPOSED else 4]
    a_number, b_number = at[0] * batched[0], at[0] * batched[1]
    for depth in range(first * DEPTH, (first + steps) * DEPTH, DEPTH):
        warpgroups.wait(STAGE_FREE + slot, 128 * GROUPS + 32)
        arrived = full.index(slot)
        mbarrier.expect(arrived, GROUPS * a.block_type.nbytes + b.block_type.nbytes)
        corner = [b_number, 0, at[2], depth] if B_TRANSPOSED else [b_number, 0, depth, at[2]]
        tma_load(b, corner, arrived, _stage(b_smem, slot, b))
        for group in gl.static_range(GROUPS):
            row = at[1] + group * ROWS
            corner = [a_number, 0, depth, row] if A_TRANSPOSED else [a_number, 0, row, depth]
            buffer = a_smem.index(slot * GROUPS + group)
            if len(beyond):
                tma_load(a, corner, arrived, buffer, depth < beyond[1])
                tma_load(beyond[0], [a_number, 0, row, depth - beyond[1]], arrived, buffer, depth >= beyond[1])
            else:
                tma_load(a, corner, arrived, buffer)
        slot = warpgroups.advance((slot, slot), full.shape[0])[0]
    return slot


@gluon.jit
def produce(
    factors: gl.tuple,
    beyond: gl.tuple,
    ring: gl.tuple,
    batched: gl.tuple,
    walk: gl.tuple,
    work: gl.tuple,
    WIDTH: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> None:
    a, tiles, pieces, steps = factors[0], work[0], work[1], work[2]
    STAGES: gl.constexpr = ring[2].shape[0]
    GROUPS: gl.constexpr = ring[0].shape[0] // STAGES
    slot, program = gl.to_tensor(0), gl.program_id(0)
    for tile in range(program, tiles, gl.num_programs(0)):
        at = place(tile, 0, walk, GROUPS * ROWS, WIDTH)
        slot = _load_tile(a, beyond, factors[1], ring, slot, at, batched, 0, steps, A_TRANSPOSED, B_TRANSPOSED)
    if len(factors) == 3:
        if program < pieces:
            at = place(tiles + program // 2, program % 2, walk, GROUPS * ROWS, WIDTH)
            _load_tile(a, beyond, factors[2], ring, slot, at, batched, 0, steps, A_TRANSPOSED, B_TRANSPOSED)
    if len(work) == 5:
        if program < pieces:
            at, first = place(tiles + program // work[3], 0, walk, GROUPS * ROWS, WIDTH), program % work[3] * work[4]
            _load_tile(a, beyond, factors[1], ring, slot, at, batched, first, work[4], A_TRANSPOSED, B_TRANSPOSED)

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
    PROMOTES: gl.constexpr,
) -> gl.tuple:
    """Issue some of a tile's steps, and return with the last one running. `turn` is (slot, phase, the slot before).

    With `PROMOTES` each step is awaited and added to `acc`, while the other warpgroup's product runs.
    """
    a_smem, b_smem, full = ring
    slot, phase, before = turn
    for step in range(first, end):
        left = matrix(a_smem.index(slot * (a_smem.shape[0] // full.shape[0]) + GROUP))
        right = matrix(_stage(b_smem, slot, b))
        mbarrier.wait(full.index(slot), phase)
        running = warpgroup_mma(
            left.permute((1, 0)) if A_TRANSPOSED else left,
            right.permute((1, 0)) if B_TRANSPOSED else right,
            gl.full_like(acc, 0.0) if PROMOTES else acc,
            use_acc=False if PROMOTES else step > 0,
            is_async=True,
        )
        if PROMOTES:
            release(ring, before, step > 0)
            acc += warpgroup_mma_wait(0, deps=[running])
        else:
            acc = warpgroup_mma_wait(1, deps=[running])
            release(ring, before, step > 0)
        before = slot
        slot, phase = warpgroups.advance((slot, phase), full.shape[0])
    return acc, (slot, phase, before)
