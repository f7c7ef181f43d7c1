"""The buffers between the loading warp and the warpgroups that compute, and the loading warp itself.

Work is a stream of steps that runs on from tile to tile. Step t needs key block t and value block t - 1, which
share a stage. A head dim comes in one or two pieces (72 as 64 + 16), so descriptors and buffers are tuples.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from torch_tunedops._compat.triton import tma_copies
from torch_tunedops.ops.attention.hopper import barriers, tiles, walk
from torch_tunedops.ops.attention.hopper.tiles import ROWS
from torch_tunedops.primitives import warpgroups

_tma_load, _ = tma_copies()


@gluon.jit
def allocate(descriptors: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    return [_allocate_piece(descriptor, COUNT) for descriptor in descriptors]


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def _allocate_piece(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, _stacked(COUNT, descriptor.block_type.shape), descriptor.layout)


@gluon.jit
def matrix(buffers: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return buffers.index(slot).reshape([buffers.shape[-2], buffers.shape[-1]])


@gluon.jit
def _load(descriptors: gl.tuple, at: gl.tuple, buffers: gl.tuple, slot: gl.tensor, full: gl.tensor) -> None:
    for i in gl.static_range(len(descriptors)):
        mbarrier.expect(full, descriptors[i].block_type.nbytes)
        _tma_load(
            descriptors[i],
            tiles.indices(descriptors[i], at, at[3] + i * buffers[0].shape[-1]),
            full,
            buffers[i].index(slot),
        )


@gluon.jit
def produce(
    descriptors: gl.tuple,
    buffers: gl.tuple,
    full: gl.tuple,
    geometry: gl.tuple,
    head_groups: gl.tuple,
    GROUPS: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """Load every step's blocks. Keys go last to first, so that ragged and diagonal blocks open a tile."""
    q_desc, k_desc, v_desc = descriptors
    q_smem, k_smem, v_smem = buffers
    q_full, k_full, v_full = full
    STAGES: gl.constexpr = k_full.shape[0]
    Q_STAGES: gl.constexpr = q_full.shape[0]
    KEYS: gl.constexpr = k_smem[0].shape[-2]
    THREADS: gl.constexpr = 128 * GROUPS + 32

    zero = gl.to_tensor(0)
    slot, q_slot = zero, zero
    # The very first step has no values to apply, and its product is discarded.
    value_at = tiles.coordinates((zero, zero, zero), (zero, zero), F) + (zero,)
    tile = gl.program_id(0)
    while tile < geometry[0][0]:
        at, column, queries, keys = tiles.locate(tile, geometry, GROUPS, F)
        first, last, own = walk.steps(at, (queries[1], keys[1]), geometry, GROUPS, KEYS, F)
        batch, head, row = tiles.origin(q_desc[0], at, queries, KEYS, KEYS, F)
        key_batch, key_head, key = tiles.origin(k_desc[0], (at[0], head // head_groups[0], 0), keys, KEYS, KEYS, F)
        values = tiles.origin(v_desc[0], (at[0], head // head_groups[1], 0), keys, KEYS, v_smem[0].shape[-2], F)
        warpgroups.wait(barriers.QUERY_FREE + q_slot, THREADS)
        for group in gl.static_range(GROUPS):
            _load(q_desc, (batch, head, row + group * ROWS, 0), q_smem, q_slot * GROUPS + group, q_full.index(q_slot))
        q_slot = warpgroups.advance((q_slot, zero), Q_STAGES)[0]
        for step in range(last, first - 1, -1):
            block = walk.block(own, step)
            if F.listed and step == 0:
                tile = walk.claim(tile, geometry)
            warpgroups.wait(barriers.STAGE_FREE + slot, THREADS)
            _load(k_desc, (key_batch, key_head, key + block * KEYS, 0), k_smem, slot, k_full.index(slot))
            _load(v_desc, value_at, v_smem, slot, v_full.index(slot))
            value_at = (values[0], values[1], values[2] + block * v_smem[0].shape[-2], column)
            slot = warpgroups.advance((slot, zero), STAGES)[0]
        if not F.listed:
            tile += gl.num_programs(0)
    warpgroups.wait(barriers.STAGE_FREE + slot, THREADS)
    _load(v_desc, value_at, v_smem, slot, v_full.index(slot))

    # Leave no barrier half full.
    for i in gl.static_range(STAGES):
        warpgroups.wait(barriers.STAGE_FREE + i, THREADS, slot != i)
    for i in gl.static_range(Q_STAGES):
        warpgroups.wait(barriers.QUERY_FREE + i, THREADS)


@gluon.jit
def begin(full: gl.tuple, GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    """A warpgroup's first act: hand every buffer to the loading warp, and the first turn to warpgroup 0."""
    Q_STAGES: gl.constexpr = full[0].shape[0]
    STAGES: gl.constexpr = full[1].shape[0]
    for i in gl.static_range(Q_STAGES):
        warpgroups.arrive(barriers.QUERY_FREE + i, 128 * GROUPS + 32)
    for i in gl.static_range(STAGES):
        warpgroups.arrive(barriers.STAGE_FREE + i, 128 * GROUPS + 32)
    if GROUP == GROUPS - 1:
        warpgroups.arrive(barriers.TURN, 256)


@gluon.jit
def end(GROUP: gl.constexpr) -> None:
    """A warpgroup's last act: leave no barrier half full, and no store in flight."""
    if GROUP == 0:
        warpgroups.wait(barriers.TURN, 256)
    tma.store_wait(0)


@gluon.jit
def rest(
    first_tile: gl.tensor,
    rings: gl.tuple,
    full: gl.tuple,
    geometry: gl.tuple,
    KEYS: gl.constexpr,
    GROUPS: gl.constexpr,
) -> None:
    """Keep the last warpgroup's place at every barrier through the short tiles, in which it has no rows."""
    ring, q_ring = rings
    q_full, k_full, _v_full = full
    THREADS: gl.constexpr = 128 * GROUPS + 32
    for _tile in range(first_tile, geometry[0][0], gl.num_programs(0)):
        mbarrier.wait(q_full.index(q_ring[0]), q_ring[1])
        warpgroups.arrive(barriers.QUERY_FREE + q_ring[0], THREADS)
        q_ring = warpgroups.advance(q_ring, q_full.shape[0])
        for _key in range(0, geometry[1][3], KEYS):
            mbarrier.wait(k_full.index(ring[0]), ring[1])
            warpgroups.wait(barriers.TURN + GROUPS - 1, 256)
            warpgroups.arrive(barriers.TURN, 256)
            warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS)
            ring = warpgroups.advance(ring, k_full.shape[0])
