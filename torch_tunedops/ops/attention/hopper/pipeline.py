"""The buffers between the loading warp and the warpgroups that compute, and the loading warp itself.

Work is a stream of steps that runs on from tile to tile. Step t needs key block t and value block t - 1, which
share a stage. A head dim comes in one or two pieces (72 as 64 + 16), so descriptors and buffers are tuples.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from torch_tunedops import _compat
from torch_tunedops.ops import warpgroups
from torch_tunedops.ops.attention.hopper import barriers, schedule

ROWS = gl.constexpr(schedule.ROWS)

_tma_load, _tma_store = _compat.tma_copies()


@gluon.jit
def allocate(descriptors: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    return [_allocate_piece(descriptor, COUNT) for descriptor in descriptors]


@gluon.jit
def _allocate_piece(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT, 1, 1, descriptor.block_type.shape[2], descriptor.block_type.shape[3]]
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def matrix(buffers: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return buffers.index(slot).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def _divide(a: gl.tensor, b: gl.tensor) -> gl.tuple:
    quotient = (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def locate(
    tile: gl.tensor, sizes: gl.tuple, GROUPS: gl.constexpr, KEYS: gl.constexpr, CAUSAL: gl.constexpr
) -> gl.tuple:
    """Return a tile's batch, head, first row and last key block. See `schedule` for the order of tiles."""
    _tiles, tall_tiles, tall, short, heads, kv_len = sizes
    is_tall = tile < tall_tiles
    index, place = _divide(gl.where(is_tall, tile, tile - tall_tiles), gl.where(is_tall, tall, short))
    batch, head = _divide(index, heads)
    if CAUSAL:
        place = tall - 1 - place  # the longest first
        kv_len = gl.minimum(kv_len, (place + 1) * (GROUPS * ROWS))
    strip = gl.where(is_tall, place * GROUPS, tall * GROUPS + place * (GROUPS - 1))
    return batch, head, strip * ROWS, (kv_len - 1) // KEYS


@gluon.jit
def _load(descriptors: gl.tuple, at: gl.tuple, buffers: gl.tuple, slot: gl.tensor, full: gl.tensor) -> None:
    batch, head, row = at
    for i in gl.static_range(len(descriptors)):
        mbarrier.expect(full, descriptors[i].block_type.nbytes)
        _tma_load(descriptors[i], [batch, head, row, i * buffers[0].shape[4]], full, buffers[i].index(slot))


@gluon.jit
def produce(
    descriptors: gl.tuple,
    buffers: gl.tuple,
    full: gl.tuple,
    sizes: gl.tuple,
    head_groups: gl.tuple,
    GROUPS: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> None:
    """Load every step's blocks. Keys go last to first, so that ragged and diagonal blocks open a tile."""
    q_desc, k_desc, v_desc = descriptors
    q_smem, k_smem, v_smem, _o_smem = buffers
    q_full, k_full, v_full = full
    STAGES: gl.constexpr = k_full.shape[0]
    Q_STAGES: gl.constexpr = q_full.shape[0]
    KEYS: gl.constexpr = k_smem[0].shape[3]
    THREADS: gl.constexpr = 128 * GROUPS + 32

    zero = gl.to_tensor(0)
    slot, q_slot = zero, zero
    value_at = (zero, zero, zero)  # the very first step has no values to apply, and its product is discarded
    for tile in range(gl.program_id(0), sizes[0], gl.num_programs(0)):
        batch, head, row, last = locate(tile, sizes, GROUPS, KEYS, CAUSAL)
        key_head, value_head = head // head_groups[0], head // head_groups[1]
        warpgroups.wait(barriers.QUERY_FREE + q_slot, THREADS)
        for group in gl.static_range(GROUPS):
            _load(q_desc, (batch, head, row + group * ROWS), q_smem, q_slot * GROUPS + group, q_full.index(q_slot))
        q_slot = warpgroups.advance((q_slot, zero), Q_STAGES)[0]
        for block in range(last, -1, -1):
            warpgroups.wait(barriers.STAGE_FREE + slot, THREADS)
            _load(k_desc, (batch, key_head, block * KEYS), k_smem, slot, k_full.index(slot))
            _load(v_desc, value_at, v_smem, slot, v_full.index(slot))
            value_at = (batch, value_head, block * KEYS)
            slot = warpgroups.advance((slot, zero), STAGES)[0]
    warpgroups.wait(barriers.STAGE_FREE + slot, THREADS)
    _load(v_desc, value_at, v_smem, slot, v_full.index(slot))

    # Leave no barrier half full.
    for i in gl.static_range(STAGES):
        warpgroups.wait(barriers.STAGE_FREE + i, THREADS, slot != i)
    for i in gl.static_range(Q_STAGES):
        warpgroups.wait(barriers.QUERY_FREE + i, THREADS)


@gluon.jit
def rest(
    first_tile: gl.tensor,
    rings: gl.tuple,
    full: gl.tuple,
    sizes: gl.tuple,
    KEYS: gl.constexpr,
    GROUPS: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """Keep the last warpgroup's place at every barrier through the short tiles, in which it has no rows."""
    ring, q_ring = rings
    q_full, k_full, _v_full = full
    THREADS: gl.constexpr = 128 * GROUPS + 32
    for _tile in range(first_tile, sizes[0], gl.num_programs(0)):
        mbarrier.wait(q_full.index(q_ring[0]), q_ring[1])
        warpgroups.arrive(barriers.QUERY_FREE + q_ring[0], THREADS)
        q_ring = warpgroups.advance(q_ring, q_full.shape[0])
        for _key in range(0, sizes[5], KEYS):
            mbarrier.wait(k_full.index(ring[0]), ring[1])
            if TURNS:
                warpgroups.wait(barriers.TURN + GROUPS - 1, 256)
                warpgroups.arrive(barriers.TURN, 256)
            warpgroups.arrive(barriers.STAGE_FREE + ring[0], THREADS)
            ring = warpgroups.advance(ring, k_full.shape[0])


@gluon.jit
def store(descriptors: gl.tuple, at: gl.tuple, buffers: gl.tuple, GROUP: gl.constexpr, pieces: gl.tuple) -> None:
    """Write a warpgroup's rows. TMA clips them to the output's shape."""
    batch, head, row = at
    tma.store_wait(0)
    for i in gl.static_range(len(descriptors)):
        matrix(buffers[i], GROUP).store(pieces[i].to(descriptors[i].dtype))
    fence_async_shared()
    for i in gl.static_range(len(descriptors)):
        _tma_store(descriptors[i], [batch, head, row, i * buffers[0].shape[4]], buffers[i].index(GROUP))
