"""The kernel: one loading warp, and two warpgroups that own 64 keys each and visit the query's rows a block at a time.

Scores are transposed, so that the weights and their gradients are left operands in registers. The query's gradient
needs both warpgroups' halves of the latter, which pass through shared memory. It is computed one step late, so that
neither warpgroup waits for the other, and TMA adds it to a float32 sum. The order of those additions varies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from torch_tunedops._compat.triton import tma_addition, tma_copies
from torch_tunedops.ops.attention.hopper.pipeline import allocate, matrix
from torch_tunedops.ops.attention.hopper.tiles import coordinates, indices
from torch_tunedops.ops.attention.hopper_backward import weights
from torch_tunedops.ops.attention.portable import blocks, scores
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.warpgroups import FIRST_BARRIER, accumulator_layout

KEYS = gl.constexpr(128)
STAGES = gl.constexpr(2)  # A third does not fit in shared memory.
THREADS = gl.constexpr(2 * 128 + 32)
HALF_READY = gl.constexpr(FIRST_BARRIER)  # for each warpgroup, one for even steps and one for odd
STAGE_FREE = gl.constexpr(FIRST_BARRIER + 4)  # one for each stage
HALVES_KEPT = gl.constexpr(3)
"""When a warpgroup writes its half, it knows that the other has written the one before. It may still read two."""

_tma_load, _ = tma_copies()
_tma_add = tma_addition()


@gluon.jit
def _produce(descriptors: gl.tuple, buffers: gl.tuple, full: gl.tuple, at: gl.tuple, walk: gl.tuple) -> None:
    """`at` holds TMA's coordinates of the keys, and of the first row of the query's first head."""
    q_desc, k_desc, v_desc, grad_desc, stats_desc = descriptors
    q_smem, k_smem, v_smem, grad_smem, stats_smem = buffers
    own_full, stage_full = full[0].index(0), full[1]
    batch, first_head, origin = at[1]
    first_row, end_row, group, padding_origin, padded = walk
    ROWS: gl.constexpr = q_smem.shape[-2]

    mbarrier.expect(own_full, 2 * k_desc.block_type.nbytes)
    _tma_load(k_desc, indices(k_desc, at[0], 0), own_full, k_smem.index(0))
    _tma_load(v_desc, indices(v_desc, at[0], 0), own_full, v_smem.index(0))
    slot = gl.to_tensor(0)
    for head in range(group):
        for row in range(first_row, end_row, ROWS):
            warpgroups.wait(STAGE_FREE + slot, THREADS)
            ready = stage_full.index(slot)
            mbarrier.expect(ready, 2 * (q_desc.block_type.nbytes + 4 * ROWS))
            rows_at = indices(q_desc, (batch, first_head + head, origin + row), 0)
            _tma_load(q_desc, rows_at, ready, q_smem.index(slot))
            _tma_load(grad_desc, rows_at, ready, grad_smem.index(slot))
            for i in gl.static_range(ROWS // 32):
                place = [i % 2, padding_origin + head * padded + row + i // 2 * 64]
                _tma_load(stats_desc, place, ready, stats_smem.index(slot * (ROWS // 32) + i))
            slot = warpgroups.advance((slot, slot), STAGES)[0]
    for i in gl.static_range(STAGES):  # Leave no barrier half full.
        warpgroups.wait(STAGE_FREE + i, THREADS)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    """Opaque, or ptxas would run the products that add to it one at a time."""
    zeros = gl.zeros([64, COLUMNS], gl.float32, accumulator_layout(COLUMNS))
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r,0", [zeros], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def _query_product(
    halves: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, GROUP: gl.constexpr
) -> gl.tensor:
    """Each warpgroup computes 64 x 64 of the query's gradient: half of its columns, or half of its rows."""
    if k.shape[1] == 128:
        return weights.product(halves.permute((1, 0)), k.slice(64 * GROUP, 64, 1))
    else:
        return weights.product(halves.slice(64 * GROUP, 64, 1).permute((1, 0)), k)


@gluon.jit
def _add_to_sum(to_q: gl.tensor, sums: gl.tuple, row: gl.tensor, WIDTH: gl.constexpr, GROUP: gl.constexpr) -> None:
    sum_desc, sum_smem = sums
    tma.store_wait(0)
    sum_smem.store(to_q)
    fence_async_shared()
    if WIDTH == 128:
        _tma_add(sum_desc, [row, 64 * GROUP], sum_smem)
    else:
        _tma_add(sum_desc, [row + 64 * GROUP, 0], sum_smem)


@gluon.jit
def _store(result: gl.tuple, key: gl.tensor, block: gl.tensor, kv_len: gl.tensor, DIM: gl.constexpr) -> None:
    base, row_stride = result
    keys = key + gl.arange(0, 64, gl.SliceLayout(1, block.type.layout))[:, None]
    columns = gl.arange(0, block.shape[1], gl.SliceLayout(0, block.type.layout))[None, :]
    address = base + keys * row_stride + columns
    gl.store(address, block.to(base.dtype.element_ty), (keys < kv_len) & (columns < DIM))


@gluon.jit
def _consume(
    shared: gl.tuple,
    sums: gl.tuple,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    F: gl.constexpr,
    QUERY_LAST: gl.constexpr,
) -> None:
    buffers, halves_smem, full, results, at, walk, lengths, numbers, factors, masking, seed = shared
    q_smem, k_smem, v_smem, grad_smem, stats_smem = buffers
    first_row, end_row, group, padding_origin, padded = walk
    batch, head, key = at
    scale, scale_in_base_2, boost = factors
    ROWS: gl.constexpr = q_smem.shape[-2]
    WIDTH: gl.constexpr = q_smem.shape[-1]
    PARTS: gl.constexpr = ROWS // 64

    for i in gl.static_range(STAGES):
        warpgroups.arrive(STAGE_FREE + i, THREADS)
    all_keys = matrix(k_smem, 0)
    key += 64 * GROUP
    bounds = (lengths[1], scores.band(lengths, numbers, F), weights.read_mask(masking, key, lengths[1], F))
    to_k, to_v = _zeros(WIDTH), _zeros(WIDTH)
    zero = gl.to_tensor(0)
    ring, half, parity = (zero, zero), zero, zero
    row, matrix_row, row_before = first_row, padding_origin, zero - 1
    mbarrier.wait(full[0].index(0), 0)
    own = (all_keys.slice(64 * GROUP, 64), matrix(v_smem, 0).slice(64 * GROUP, 64))
    if WIDTH == 64:  # There is room in registers, and the products then read half as much shared memory.
        layout: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(64), 2)
        own = (own[0].load(layout), own[1].load(layout))
    for _step in range(group * gl.cdiv(gl.maximum(end_row - first_row, 0), ROWS)):
        slot = ring[0]
        finished, half = half, gl.where(half == HALVES_KEPT - 1, 0, half + 1)
        mbarrier.wait(full[1].index(slot), ring[1])
        to_v_pending, to_k_pending = to_v, to_k
        dropping = (scores.salts(seed[0], batch, head, numbers), boost) if F.dropout else ()
        for part in gl.static_range(PARTS):
            q, grad = matrix(q_smem, slot).slice(64 * part, 64), matrix(grad_smem, slot).slice(64 * part, 64)
            stats = 2 * (slot * PARTS + part)
            visited = (q, grad, stats_smem.index(stats), stats_smem.index(stats + 1))
            p, to_s = weights.and_gradients(own, visited, (key, row + 64 * part), bounds, dropping, scale_in_base_2, F)
            if part == 0:  # The other warpgroup is then also done with the buffer that this one writes next.
                warpgroups.wait(HALF_READY + 2 * (1 - GROUP) + (parity ^ 1), 256, row_before >= 0)
            if part == PARTS - 1 and not QUERY_LAST:
                to_q_pending = _query_product(halves_smem.index(finished), all_keys, GROUP)
            to_v_pending = warpgroup_mma(_operand(p, WIDTH), grad, to_v_pending, is_async=True)
            to_k_pending = warpgroup_mma(_operand(to_s, WIDTH), q, to_k_pending, is_async=True)
            if part == PARTS - 1 and QUERY_LAST:
                to_q_pending = _query_product(halves_smem.index(finished), all_keys, GROUP)
            halves_smem.index(half).slice(64 * GROUP, 64).slice(64 * part, 64, 1).store(to_s)
        fence_async_shared()
        warpgroups.arrive(HALF_READY + 2 * GROUP + parity, 256)

        if QUERY_LAST:
            to_v, to_k = warpgroup_mma_wait(1, deps=[to_v_pending, to_k_pending])
            warpgroups.arrive(STAGE_FREE + slot, THREADS)
        to_q = warpgroup_mma_wait(0 if QUERY_LAST else 2, deps=[to_q_pending])
        if row_before >= 0:
            _add_to_sum(to_q, sums, row_before, WIDTH, GROUP)
        if not QUERY_LAST:
            to_v, to_k = warpgroup_mma_wait(0, deps=[to_v_pending, to_k_pending])
            warpgroups.arrive(STAGE_FREE + slot, THREADS)

        ring, parity, row_before = warpgroups.advance(ring, STAGES), parity ^ 1, matrix_row + row
        wraps = row + ROWS >= end_row
        head += wraps.to(gl.int32)
        row, matrix_row = gl.where(wraps, first_row, row + ROWS), gl.where(wraps, matrix_row + padded, matrix_row)

    if row_before >= 0:
        warpgroups.wait(HALF_READY + 2 * (1 - GROUP) + (parity ^ 1), 256)
        last = warpgroup_mma_wait(0, deps=[_query_product(halves_smem.index(half), all_keys, GROUP)])
        _add_to_sum(last, sums, row_before, WIDTH, GROUP)
    _store(results[0], key, to_k * scale, lengths[1], DIM)
    _store(results[1], key, to_v * boost if F.dropout else to_v, lengths[1], DIM)
    tma.store_wait(0)


@gluon.jit
def tuned_attention_backward_hopper(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    grad: gl.tensor,
    stats: gl.tensor,
    sums: gl.tensor,
    to_k: gl.tensor,
    to_v: gl.tensor,
    mask: gl.tensor,
    seed: gl.tensor,
    q_starts: gl.tensor,
    k_starts: gl.tensor,
    to_k_strides: gl.tuple,
    to_v_strides: gl.tuple,
    mask_strides: gl.tuple,
    mask_step: gl.tensor,
    sizes: gl.tuple,
    head_groups: gl.tuple,
    padded: gl.tensor,
    numbers: gl.tuple,
    factors: gl.tuple,
    scales: gl.tuple,
    QUERY_LAST: gl.constexpr,
    DIM: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """Each head has `padded` rows of `stats` and `sums`: see `ends`. `scales` is (scale in base 2, 1 / scale)."""
    batches, heads, q_tokens, key_tokens = sizes
    ROWS: gl.constexpr = q.block_type.shape[-2]
    group = head_groups[0]
    mirrored = (batches, heads // group, key_tokens, q_tokens)
    place, key, keys, queries = blocks.locate(gl.program_id(0), k_starts, q_starts, mirrored, KEYS, False)
    batch, head, lengths = place[1], place[2] * group, (queries[1], keys[1])
    low, high = scores.band(lengths, numbers, F)
    first_row, end_row = blocks.reach(key, lengths[0], (-high, -low), KEYS, F.has_high, F.has_low)
    if F.packed:
        end_row = gl.where(key < lengths[1], end_row, 0)
        padding_origin = head * padded + (queries[0] // ROWS + batch) * ROWS
    else:
        padding_origin = (batch * heads + head) * padded
    walk = (gl.to_tensor(first_row // ROWS * ROWS), end_row, group, padding_origin, padded)
    keys_at = coordinates((batch, place[2], key), keys, F)
    rows_at = coordinates((batch, head, gl.to_tensor(0)), queries, F)
    results = (
        (blocks.matrix(to_k, to_k_strides, place, 1, keys[0]), to_k_strides[3]),
        (blocks.matrix(to_v, to_v_strides, place, 1, keys[0]), to_v_strides[3]),
    )
    masking = (blocks.matrix(mask, mask_strides, place, 1, 0), mask_step, scales[1]) if F.mask else ()
    seeds = (gl.load(seed),) if F.dropout else ()

    q_smem, grad_smem = allocate((q, grad), STAGES)
    k_smem, v_smem = allocate((k, v), 1)
    stats_smem = gl.allocate_shared_memory(gl.float32, [STAGES * ROWS // 32, 1, 64], stats.layout)
    halves_smem = gl.allocate_shared_memory(q.dtype, [HALVES_KEPT, KEYS, ROWS], gl.NVMMASharedLayout(128, 16, rank=2))
    first_sum = gl.allocate_shared_memory(gl.float32, [64, 64], sums.layout)
    second_sum = gl.allocate_shared_memory(gl.float32, [64, 64], sums.layout)
    full = (warpgroups.arrival_barriers(1, 1), warpgroups.arrival_barriers(STAGES, 1))
    buffers = (q_smem, k_smem, v_smem, grad_smem, stats_smem)
    at, multipliers = (batch, head, key), (factors[0], scales[0], factors[2])
    shared = (buffers, halves_smem, full, results, at, walk, lengths, numbers, multipliers, masking, seeds)
    gl.warp_specialize(
        [
            (_consume, (shared, (sums, first_sum), 0, DIM, F, QUERY_LAST)),
            (_consume, (shared, (sums, second_sum), 1, DIM, F, QUERY_LAST)),
            (_produce, ((q, k, v, grad, stats), buffers, full, (keys_at, rows_at), walk)),
        ],
        [4, 1],
        [240, 24],
    )
