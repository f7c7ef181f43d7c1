"""The one pass that rounds the query and the key to int8 and, for fp8, the value to e4m3.

Three changes that leave the softmax as it is make the rounding finer:

- The keys lose their mean.
- A channel that is larger in the keys than in the queries is scaled down in one and up in the other, and vice versa.
- Both are turned by a Hadamard matrix, which spreads an outlier over all channels.

The first two hold for any statistics, so each program takes them from the same few rows, and none waits for another.
The last two are one matrix, which 16 bits hold exactly. A packed sequence has statistics and blocks of its own.

Each program also reports how coarse its rounding was, for `triage_kernel`.
"""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import INTERPRETED, dot, narrow
from torch_tunedops.ops.attention.portable import blocks
from torch_tunedops.primitives.pdl import follow_predecessor

BLOCK = tl.constexpr(128)
SCALES = tl.constexpr(8)
"""Room for a block's scales: those of its four `key_groups`, then that of its values."""
REPORT = tl.constexpr(2)
"""The numbers in a program's report."""
_SAMPLES = tl.constexpr(32)
_GAIN = tl.constexpr(3 * 5 * 7 / 64)
"""The product of a channel's two factors. Any number of three significant bits divides it exactly."""
_HIDDEN = tl.constexpr(5000.0)
"""A key whose bias is this far below the highest has no weight. Models hide keys with -1e4 and lower."""
_DWARFED = tl.constexpr(1 / 64)
"""Of a block's largest value. Beside any value above this, the weights that fp8 drops make an error of about 2%."""


@triton.jit
def key_groups(keys: tl.tensor) -> tl.tensor:
    """The keys of a block that share a scale are those whose scores one thread of a `wgmma` holds."""
    return keys // 2 % 4


@triton.jit
def first_blocks(
    place: tl.tuple, starts: tl.tuple, sizes: tl.tuple, group: tl.tensor, rows: tl.tensor, PACKED: tl.constexpr
) -> tl.tuple:
    """Count the blocks of so many rows that lie before a matrix's queries, and before its keys."""
    batches, heads, _tokens, key_tokens = sizes
    if PACKED:
        of_keys = (0, place[1], place[2] // group)
        keys = blocks.first_tile(of_keys, starts[1], (batches, heads // group, key_tokens), rows, True)
    else:
        keys = (place[1] * heads + place[2]) // group * tl.cdiv(key_tokens, rows)
    return blocks.first_tile(place, starts[0], sizes, rows, PACKED), keys


@triton.jit
def _bias(keys: tl.tensor, kv_len: tl.tensor, mask: tl.tensor, step: tl.tensor) -> tl.tensor:
    found = tl.load(mask + keys * step, keys < kv_len, 0)
    if found.dtype.is_int():
        return tl.where(found != 0, 0.0, -float("inf"))
    else:
        return tl.where(keys < kv_len, found.to(tl.float32), -float("inf"))


@triton.jit
def _highest_bias(kv_len: tl.tensor, mask: tl.tensor, step: tl.tensor) -> tl.tensor:
    if mask.dtype.element_ty.is_int():
        return 0.0
    else:
        highest = tl.full([1024], -float("inf"), tl.float32)
        for start in range(0, kv_len, 1024):
            highest = tl.maximum(highest, _bias(start + tl.arange(0, 1024), kv_len, mask, step))
        return tl.max(highest, 0)


@triton.jit
def _visible(keys: tl.tensor, kv_len: tl.tensor, masking: tl.tuple) -> tl.tensor:
    """A hidden key may hold anything, and must not set a scale."""
    if len(masking):
        return _bias(keys, kv_len, masking[0], masking[1]) - masking[2] > -_HIDDEN
    else:
        return keys < kv_len


@triton.jit
def _read(matrix: tl.tuple, rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return blocks.load(matrix[0] + rows * matrix[1], valid, 1, 0, DIM, DIM)


@triton.jit
def _samples(length: tl.tensor) -> tl.tensor:
    return ((2 * tl.arange(0, _SAMPLES) + 1).to(tl.int64) * length // (2 * _SAMPLES)).to(tl.int32)


@triton.jit
def _visible_samples(kv_len: tl.tensor, masking: tl.tuple) -> tl.tensor:
    """If sample i is hidden, take the last visible key that is i modulo their number, or -1 if there is none."""
    samples = _samples(kv_len)
    if len(masking):
        offsets = tl.arange(0, 32)[:, None] * _SAMPLES + tl.arange(0, _SAMPLES)[None, :]
        last = tl.full(offsets.shape, -1, tl.int32)
        for start in range(0, kv_len, 32 * _SAMPLES):
            last = tl.where(_visible(start + offsets, kv_len, masking), start + offsets, last)
        samples = tl.where(_visible(samples, kv_len, masking), samples, tl.max(last, 0))
    return samples


@triton.jit
def _divisor(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 2.0**-100)


@triton.jit
def _profile(x: tl.tensor) -> tl.tensor:
    """Return each channel's size beside the mean channel's. The floor is for channels that few rows use."""
    sizes = tl.sum(tl.where(tl.abs(x) < 2.0**100, tl.abs(x), 0.0), 0)  # One row's NaN must not reach the others.
    return sizes / _divisor(tl.sum(sizes, 0) / x.shape[1]) + 0.25


@triton.jit
def _statistics(queries: tl.tuple, keys: tl.tuple, lengths: tl.tuple, masking: tl.tuple, DIM: tl.constexpr) -> tl.tuple:
    """Return the keys' mean, and the factor by which each channel grows in the queries and shrinks in the keys."""
    samples = _visible_samples(lengths[1], masking)
    seen = samples >= 0
    sample = _read(keys, samples, seen, DIM).to(tl.float32)
    mean = tl.sum(sample, 0) / tl.maximum(tl.sum(seen.to(tl.float32), 0), 1.0)
    of_keys = _profile(tl.where(seen[:, None], sample - mean[None, :], 0.0))
    of_queries = _profile(_read(queries, _samples(lengths[0]), None, DIM).to(tl.float32))
    bits = tl.sqrt(of_keys / of_queries).to(tl.int32, bitcast=True)
    return mean, ((bits + 0x100000) & 0x7FE00000).to(tl.float32, bitcast=True)  # Rounded to three significant bits.


@triton.jit
def _signed(x: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Multiply by an entry of the Hadamard matrix."""
    bits = row & column
    for i in tl.static_range(3):
        bits ^= bits >> (4 >> i)
    return (x.to(tl.int32, bitcast=True) ^ (bits << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _halve(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Return `x / 2 - shift`. A key's whole distance from the mean could overflow."""
    if INTERPRETED:  # It cannot compute in bf16.
        return narrow(x.to(tl.float32) * 0.5 - shift.to(tl.float32), x.dtype)
    else:
        return x * 0.5 - shift


@triton.jit
def _write(base: tl.tensor, block: tl.tensor, x: tl.tensor) -> None:
    rows, columns = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    tl.store(base + block.to(tl.int64) * (x.shape[0] * x.shape[1]) + rows * x.shape[1] + columns, x)


@triton.jit
def _to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2**23 leaves the nearest integer in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _share_scales(size: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Store the scales of a block's `key_groups`. Returns for each key the largest entry in its group."""
    grouped = size.reshape(BLOCK // 8, 4, 2)
    shared = _divisor(tl.max(tl.max(grouped, 2), 0))
    tl.store(scales + tl.arange(0, 4), shared / 127)
    return tl.broadcast_to(shared[None, :, None], grouped.shape).reshape(BLOCK)


@triton.jit
def _round_values(x: tl.tensor, v_small: tl.tensor, scales: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Returns for each value whether it is not dwarfed. An infinite one dwarfs all."""
    size = _divisor(tl.max(tl.abs(x), 1))
    scale = tl.max(size, 0) / 448
    _write(v_small, block, (x * (1 / scale)).to(tl.float8e4nv).T)
    tl.store(scales + block * SCALES + 4, scale)
    return size * (1 / scale) >= 448 * _DWARFED


@triton.jit
def _find_run(starts: tl.tuple, sizes: tl.tuple, group: tl.tensor, run: tl.tensor) -> tl.tuple:
    """Return how many runs the queries and the keys have, the program's matrix and blocks, and both extents."""
    batches, heads, tokens, key_tokens = sizes
    if len(starts):
        query_runs = heads * (tokens // (run * BLOCK) + batches)
        key_runs = heads // group * (key_tokens // (run * BLOCK) + batches)
    else:
        query_runs = batches * heads * tl.cdiv(tl.cdiv(tokens, BLOCK), run)
        key_runs = batches * heads // group * tl.cdiv(tl.cdiv(key_tokens, BLOCK), run)
    is_query = tl.program_id(0) < query_runs
    own_heads, length = tl.where(is_query, heads, heads // group), tl.where(is_query, tokens, key_tokens)
    program = tl.where(is_query, tl.program_id(0), (tl.program_id(0) - query_runs) % key_runs)
    if len(starts):
        offsets, own_sizes = tl.where(is_query, starts[0], starts[1]), (batches, own_heads, length, length)
        own, first, extent, _ = blocks.locate(program, offsets, offsets, own_sizes, run * BLOCK, False)
        extents = blocks.extent(starts[0], own[1], tokens), blocks.extent(starts[1], own[1], key_tokens)
        start = tl.cdiv(first, BLOCK)
    else:
        own_sizes = (batches, own_heads, tl.cdiv(tl.cdiv(length, BLOCK), run), 0)
        own, index, _, _ = blocks.locate(program, None, None, own_sizes, 1, False)
        start, extent, extents = index * run, (0, length), ((0, tokens), (0, key_tokens))
    before = blocks.first_tile(own, extent[0], (batches, own_heads, length), BLOCK, len(starts) > 0)
    return (query_runs, key_runs), own, (before, start, tl.minimum(start + run, tl.cdiv(extent[1], BLOCK))), extents


@triton.jit
def tuned_attention_quantise(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    q_small: tl.tensor,
    k_small: tl.tensor,
    v_small: tl.tensor,
    q_scales: tl.tensor,
    block_scales: tl.tensor,
    reports: tl.tensor,
    lse: tl.tensor,
    q_starts: tl.tensor,
    k_starts: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    mask_step: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    factor: tl.tensor,
    scale: tl.tensor,
    run: tl.tensor,
    QK_DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each result is dense and padded to whole blocks. The scales of the query include `factor`.

    A program takes `run` blocks of one matrix, since the statistics and the signs cost it more than a block does.
    The queries' programs come first, then the keys', and then the values'.
    It reports the largest scale and the largest norm of its queries or keys, or whether one of its values is dwarfed.
    `lse` gets the score that each row has lost with the keys' mean. The 8-bit kernel adds the rest to that.
    """
    PACKED: tl.constexpr = q_starts is not None
    group = head_groups[0]
    follow_predecessor(EARLY and PACKED)
    runs, own, span, extents = _find_run((q_starts, k_starts) if PACKED else (), sizes, group, run)
    query_runs, key_runs = runs
    before, start, end = span
    q_start, q_len = extents[0]
    k_start, kv_len = extents[1]
    is_query = tl.program_id(0) < query_runs
    place = (0, own[1], tl.where(is_query, own[2] // group, own[2]) * group)
    follow_predecessor(EARLY and not PACKED)
    if PACKED and (start >= end) | (q_len == 0) | (kv_len == 0):
        return
    if mask is None:
        masking: tl.tuple = ()
    else:
        mask = blocks.matrix(mask, mask_strides, place, 1, 0)
        masking = (mask, mask_step, _highest_bias(kv_len, mask, mask_step))

    offsets, report = tl.arange(0, BLOCK), reports + tl.program_id(0) * REPORT
    if tl.program_id(0) < query_runs + key_runs:
        queries = (blocks.matrix(q, q_strides, place, 1, q_start), q_strides[3])
        keys = (blocks.matrix(k, k_strides, place, group, k_start), k_strides[3])
        mean, balance = _statistics(queries, keys, (q_len, kv_len), masking, QK_DIM)
        factors, channels = tl.where(is_query, balance, _GAIN / balance), tl.arange(0, QK_DIM)
        matrix = narrow(_signed(factors[:, None], channels[:, None], channels[None, :]), q.dtype.element_ty)
        shift = narrow(tl.where(is_query, 0.0, mean / 2), q.dtype.element_ty)[None, :]
        source = (
            tl.where(is_query, blocks.matrix(q, q_strides, own, 1, q_start), keys[0]),
            tl.where(is_query, queries[1], keys[1]),
        )
        unit = tl.where(is_query, 4 * factor / (127 * QK_DIM * _GAIN), 1 / 127)
        largest, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for block in tl.range(start, end, num_stages=1):
            rows = block * BLOCK + offsets
            visible = tl.where(is_query, rows < q_len, _visible(rows, kv_len, masking))
            halves = _halve(_read(source, rows, visible, QK_DIM), shift)
            x = dot(halves, matrix, tl.zeros([BLOCK, QK_DIM], tl.float32))
            size = tl.where(visible, tl.max(tl.abs(x), 1), 0.0)
            square = tl.where(visible, tl.sum(x * x, 1), 0.0)
            largest = tl.maximum(largest, size)
            squares = tl.maximum(squares, tl.where(square == square, square, float("inf")))
            if is_query:
                size = _divisor(size)
                tl.store(q_scales + before * BLOCK + rows, size * unit)
                if lse is not None:
                    lost = tl.sum(halves.to(tl.float32) * narrow(mean / 2, halves.dtype).to(tl.float32)[None, :], 1)
                    tl.store(lse + (own[1] * sizes[1] + own[2]) * q_len + rows, lost * 4 * scale, visible)
            else:
                if mask is not None:  # fp8's weights would lose a NaN that the mask causes.
                    squares = tl.where(_bias(rows, kv_len, mask, mask_step) < float("inf"), squares, float("inf"))
                size = _share_scales(size, block_scales + (before + block) * SCALES)
            small = _to_int8(x * tl.where(visible, 127 / size, 0.0)[:, None])
            _write(tl.where(is_query, q_small, k_small), before + block, small)
        tl.store(report, tl.max(largest, 0) * unit)
        tl.store(report + 1, tl.sqrt(tl.max(squares, 0)) * 127 * unit)
    elif v_small is not None:
        # `wgmma` wants 8-bit values transposed, and their keys in the order in which a thread holds the weights.
        order = offsets // 16 * 16 + offsets // 2 % 2 * 8 + offsets // 4 % 4 * 2 + offsets % 2
        values = (blocks.matrix(v, v_strides, place, group, k_start), v_strides[3])
        dwarfed = tl.zeros([BLOCK], tl.float32)
        for block in tl.range(start, end, num_stages=1):
            rows = block * BLOCK + order
            visible = _visible(rows, kv_len, masking)
            x = _read(values, rows, visible, QK_DIM).to(tl.float32)
            dwarfed = tl.where(_round_values(x, v_small, block_scales, before + block) | ~visible, dwarfed, 1.0)
        tl.store(report, tl.max(dwarfed, 0))
