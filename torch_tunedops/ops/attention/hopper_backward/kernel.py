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

from torch_tunedops import _compat
from torch_tunedops.ops import warpgroups
from torch_tunedops.ops.attention.hopper.pipeline import allocate, matrix
from torch_tunedops.ops.warpgroups import FIRST_BARRIER, accumulator_layout

KEYS = gl.constexpr(128)
STAGES = gl.constexpr(2)  # A third does not fit in shared memory.
THREADS = gl.constexpr(2 * 128 + 32)
HALF_READY = gl.constexpr(FIRST_BARRIER)  # for each warpgroup, one for even steps and one for odd
STAGE_FREE = gl.constexpr(FIRST_BARRIER + 4)  # one for each stage
HALVES_KEPT = gl.constexpr(3)
"""When a warpgroup writes its half, it knows that the other has written the one before. It may still read two."""

_tma_load, _ = _compat.tma_copies()
_tma_add = _compat.tma_addition()


@gluon.jit
def _produce(descriptors: gl.tuple, buffers: gl.tuple, full: gl.tuple, at: gl.tuple, walk: gl.tuple) -> None:
    q_desc, k_desc, v_desc, grad_desc, stats_desc = descriptors
    q_smem, k_smem, v_smem, grad_smem, stats_smem = buffers
    own_full, stage_full = full[0].index(0), full[1]
    batch, key_head, key = at
    first_row, q_len, heads, group = walk
    ROWS: gl.constexpr = q_smem.shape[3]

    mbarrier.expect(own_full, 2 * k_desc.block_type.nbytes)
    _tma_load(k_desc, [batch, key_head, key, 0], own_full, k_smem.index(0))
    _tma_load(v_desc, [batch, key_head, key, 0], own_full, v_smem.index(0))
    slot = gl.to_tensor(0)
    for head in range(key_head * group, (key_head + 1) * group):
        for row in range(first_row, q_len, ROWS):
            warpgroups.wait(STAGE_FREE + slot, THREADS)
            ready = stage_full.index(slot)
            mbarrier.expect(ready, 2 * (q_desc.block_type.nbytes + 4 * ROWS))
            _tma_load(q_desc, [batch, head, row, 0], ready, q_smem.index(slot))
            _tma_load(grad_desc, [batch, head, row, 0], ready, grad_smem.index(slot))
            for i in gl.static_range(ROWS // 32):
                place = [2 * (batch * heads + head) + i % 2, row + i // 2 * 64]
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
def _product(a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(a, b, gl.zeros([64, 64], gl.float32, accumulator_layout(64)), use_acc=False, is_async=True)


@gluon.jit
def _operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def _weights_and_gradients(
    own: gl.tuple,
    q: gl.shared_memory_descriptor,
    grad: gl.shared_memory_descriptor,
    stats: gl.tuple,
    corner: gl.tuple,
    kv_len: gl.tensor,
    scale: gl.tensor,
    CAUSAL: gl.constexpr,
) -> gl.tuple:
    """Return the weights of 64 keys by 64 rows, and the gradients of their scores, both in 16 bits."""
    key, row = corner
    layout: gl.constexpr = accumulator_layout(64)
    s_pending, to_p_pending = _product(own[0], q.permute((1, 0))), _product(own[1], grad.permute((1, 0)))
    s = warpgroup_mma_wait(1, deps=[s_pending])
    if (key + 64 > kv_len) | (CAUSAL & (key + 63 > row)):
        keys = key + gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
        s = gl.where(keys < kv_len, s, -float("inf"))
        if CAUSAL:
            s = gl.where(keys - row <= gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :], s, -float("inf"))
    p = gl.exp2(s * scale - stats[0].load(layout))
    to_s = p * (warpgroup_mma_wait(0, deps=[to_p_pending]) - stats[1].load(layout))
    return p.to(q.dtype), to_s.to(q.dtype)


@gluon.jit
def _query_product(
    halves: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, GROUP: gl.constexpr
) -> gl.tensor:
    """Each warpgroup computes 64 x 64 of the query's gradient: half of its columns, or half of its rows."""
    if k.shape[1] == 128:
        return _product(halves.permute((1, 0)), k.slice(64 * GROUP, 64, 1))
    else:
        return _product(halves.slice(64 * GROUP, 64, 1).permute((1, 0)), k)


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
def _store(result: gl.tuple, at: gl.tuple, block: gl.tensor, kv_len: gl.tensor, DIM: gl.constexpr) -> None:
    base, strides = result
    keys = at[2] + gl.arange(0, 64, gl.SliceLayout(1, block.type.layout))[:, None]
    columns = gl.arange(0, block.shape[1], gl.SliceLayout(0, block.type.layout))[None, :]
    address = base + at[0] * strides[1] + at[1] * strides[2] + keys * strides[3] + columns
    gl.store(address, block.to(base.dtype.element_ty), (keys < kv_len) & (columns < DIM))


@gluon.jit
def _consume(
    shared: gl.tuple,
    sums: gl.tuple,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
    QUERY_LAST: gl.constexpr,
) -> None:
    buffers, halves_smem, full, results, at, walk, kv_len, scales = shared
    q_smem, k_smem, v_smem, grad_smem, stats_smem = buffers
    first_row, q_len, heads, group = walk
    ROWS: gl.constexpr = q_smem.shape[3]
    WIDTH: gl.constexpr = q_smem.shape[4]
    PARTS: gl.constexpr = ROWS // 64

    for i in gl.static_range(STAGES):
        warpgroups.arrive(STAGE_FREE + i, THREADS)
    all_keys = matrix(k_smem, 0)
    key = at[2] + 64 * GROUP
    to_k, to_v = _zeros(WIDTH), _zeros(WIDTH)
    zero = gl.to_tensor(0)
    ring, half, parity = (zero, zero), zero, zero
    padded = gl.cdiv(q_len, ROWS) * ROWS
    row, matrix_row, row_before = first_row, (at[0] * heads + at[1] * group) * padded, zero - 1
    mbarrier.wait(full[0].index(0), 0)
    own = (all_keys.slice(64 * GROUP, 64), matrix(v_smem, 0).slice(64 * GROUP, 64))
    if WIDTH == 64:  # There is room in registers, and the products then read half as much shared memory.
        layout: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(64), 2)
        own = (own[0].load(layout), own[1].load(layout))
    for _step in range(group * (gl.maximum(padded - first_row, 0) // ROWS)):
        slot = ring[0]
        finished, half = half, gl.where(half == HALVES_KEPT - 1, 0, half + 1)
        mbarrier.wait(full[1].index(slot), ring[1])
        to_v_pending, to_k_pending = to_v, to_k
        for part in gl.static_range(PARTS):
            q, grad = matrix(q_smem, slot).slice(64 * part, 64), matrix(grad_smem, slot).slice(64 * part, 64)
            stats = (stats_smem.index(2 * (slot * PARTS + part)), stats_smem.index(2 * (slot * PARTS + part) + 1))
            p, to_s = _weights_and_gradients(own, q, grad, stats, (key, row + 64 * part), kv_len, scales[1], CAUSAL)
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
        wraps = row + ROWS >= padded
        row, matrix_row = gl.where(wraps, first_row, row + ROWS), gl.where(wraps, matrix_row + padded, matrix_row)

    if row_before >= 0:
        warpgroups.wait(HALF_READY + 2 * (1 - GROUP) + (parity ^ 1), 256)
        last = warpgroup_mma_wait(0, deps=[_query_product(halves_smem.index(half), all_keys, GROUP)])
        _add_to_sum(last, sums, row_before, WIDTH, GROUP)
    _store(results[0], (at[0], at[1], key), to_k * scales[0], kv_len, DIM)
    _store(results[1], (at[0], at[1], key), to_v, kv_len, DIM)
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
    to_k_strides: gl.tuple,
    to_v_strides: gl.tuple,
    sizes: gl.tuple,
    scales: gl.tuple,
    QUERY_LAST: gl.constexpr,
    DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> None:
    """`stats` and `sums` are described in `ends`. `scales` is the scale, and it in base 2."""
    heads, group, q_len, kv_len = sizes
    ROWS: gl.constexpr = q.block_type.shape[2]
    tiles, key_heads = gl.cdiv(kv_len, KEYS), heads // group
    index, key = gl.program_id(0) // tiles, gl.program_id(0) % tiles * KEYS
    at = (index // key_heads, index % key_heads, key)
    walk = (key // ROWS * ROWS if CAUSAL else 0 * key, q_len, heads, group)

    q_smem, grad_smem = allocate((q, grad), STAGES)
    k_smem, v_smem = allocate((k, v), 1)
    stats_smem = gl.allocate_shared_memory(gl.float32, [STAGES * ROWS // 32, 1, 64], stats.layout)
    halves_smem = gl.allocate_shared_memory(q.dtype, [HALVES_KEPT, KEYS, ROWS], gl.NVMMASharedLayout(128, 16, rank=2))
    first_sum = gl.allocate_shared_memory(gl.float32, [64, 64], sums.layout)
    second_sum = gl.allocate_shared_memory(gl.float32, [64, 64], sums.layout)
    full = (warpgroups.arrival_barriers(1, 1), warpgroups.arrival_barriers(STAGES, 1))
    buffers = (q_smem, k_smem, v_smem, grad_smem, stats_smem)
    shared = (buffers, halves_smem, full, ((to_k, to_k_strides), (to_v, to_v_strides)), at, walk, kv_len, scales)
    gl.warp_specialize(
        [
            (_consume, (shared, (sums, first_sum), 0, DIM, CAUSAL, QUERY_LAST)),
            (_consume, (shared, (sums, second_sum), 1, DIM, CAUSAL, QUERY_LAST)),
            (_produce, ((q, k, v, grad, stats), buffers, full, at, walk)),
        ],
        [4, 1],
        [240, 24],
    )
