"""The one pass that rounds the query and the key to int8 and, for fp8, the value to e4m3.

Three changes that leave the softmax as it is make the rounding finer:

- The keys lose their mean.
- A channel that is larger in the keys than in the queries is scaled down in one and up in the other, and vice versa.
- Both are turned by a Hadamard matrix, which spreads an outlier over all channels.

The first two hold for any statistics, so each program takes them from the same few rows, and none waits for another.
"""

import triton
import triton.language as tl

from torch_tunedops._compat import dot
from torch_tunedops.ops.attention.portable import blocks

BLOCK = tl.constexpr(128)
SCALES = tl.constexpr(8)
"""Room for a block's scales: those of its four `key_groups`, then that of its values."""
_SAMPLES = tl.constexpr(32)
_HIDDEN = tl.constexpr(5000.0)
"""A key whose bias is this far below the highest has no weight. Models hide keys with -1e4 and lower."""


@triton.jit
def key_groups(keys: tl.tensor) -> tl.tensor:
    """The keys of a block that share a scale are those whose scores one thread of a `wgmma` holds."""
    return keys // 2 % 4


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
    return blocks.load(matrix[0] + rows * matrix[1], valid, 1, 0, DIM, DIM).to(tl.float32)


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
def _hadamard(DIM: tl.constexpr) -> tl.tensor:
    bits = tl.arange(0, DIM)[:, None] & tl.arange(0, DIM)[None, :]
    for i in tl.static_range(3):
        bits ^= bits >> (4 >> i)
    return (1 - 2 * (bits & 1)).to(tl.float16)


@triton.jit
def _turn(x: tl.tensor, signs: tl.tensor) -> tl.tuple:
    """Return the turned rows, each divided by its largest entry, and those entries."""
    size = _divisor(tl.max(tl.abs(x), 1))
    turned = dot((x * (1 / size)[:, None]).to(tl.float16), signs, tl.zeros(x.shape, tl.float32))
    top = _divisor(tl.max(tl.abs(turned), 1))
    return turned * (1 / top)[:, None], size * top + 0 * tl.sum(turned, 1)  # The sum keeps a NaN.


@triton.jit
def _write(base: tl.tensor, block: tl.tensor, x: tl.tensor) -> None:
    rows, columns = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    tl.store(base + block.to(tl.int64) * (x.shape[0] * x.shape[1]) + rows * x.shape[1] + columns, x)


@triton.jit
def _to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2**23 leaves the nearest integer in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _round_keys(x: tl.tensor, size: tl.tensor, k_small: tl.tensor, scales: tl.tensor, block: tl.tensor) -> None:
    grouped = size.reshape(BLOCK // 8, 4, 2)
    shared = _divisor(tl.max(tl.max(grouped, 2), 0)) + 0 * tl.sum(tl.sum(grouped, 2), 0)
    share = (grouped / shared[None, :, None]).reshape(BLOCK)
    _write(k_small, block, _to_int8(x * (share * 127)[:, None]))
    tl.store(scales + block * SCALES + tl.arange(0, 4), shared / 127)


@triton.jit
def _round_values(x: tl.tensor, v_small: tl.tensor, scales: tl.tensor, block: tl.tensor) -> None:
    scale = _divisor(tl.max(tl.max(tl.abs(x), 1), 0)) / 448
    _write(v_small, block, (x * (1 / scale)).to(tl.float8e4nv).T)
    tl.store(scales + block * SCALES + 4, scale)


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
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    mask_step: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    factor: tl.tensor,
    run: tl.tensor,
    QK_DIM: tl.constexpr,
) -> None:
    """Each result is dense and padded to whole blocks. The scales of the query include `factor`.

    A program takes `run` blocks of one matrix, since the statistics and the signs cost it as much as a block does.
    """
    batches, heads, q_len, kv_len = sizes
    group, query_runs = head_groups[0], batches * heads * tl.cdiv(tl.cdiv(q_len, BLOCK), run)
    is_query = tl.program_id(0) < query_runs
    own_heads, count = tl.where(is_query, heads, heads // group), tl.cdiv(tl.where(is_query, q_len, kv_len), BLOCK)
    program = tl.program_id(0) - tl.where(is_query, 0, query_runs)
    own, index, _, _ = blocks.locate(program, None, None, (batches, own_heads, tl.cdiv(count, run), 0), 1, False)
    before, start, end = (own[1] * own_heads + own[2]) * count, index * run, tl.minimum((index + 1) * run, count)
    place = (0, own[1], tl.where(is_query, own[2] // group, own[2]) * group)
    queries = (blocks.matrix(q, q_strides, place, 1, 0), q_strides[3])
    keys = (blocks.matrix(k, k_strides, place, group, 0), k_strides[3])
    if mask is None:
        masking: tl.tuple = ()
    else:
        mask = blocks.matrix(mask, mask_strides, place, 1, 0)
        masking = (mask, mask_step, _highest_bias(kv_len, mask, mask_step))

    samples = _visible_samples(kv_len, masking)
    seen = samples >= 0
    sample = _read(keys, samples, seen, QK_DIM)
    mean = (tl.sum(sample, 0) / tl.maximum(tl.sum(seen.to(tl.float32), 0), 1.0))[None, :]
    of_keys = _profile(tl.where(seen[:, None], sample - mean, 0.0))
    balance = tl.sqrt(of_keys / _profile(_read(queries, _samples(q_len), None, QK_DIM)))[None, :]

    offsets, signs = tl.arange(0, BLOCK), _hadamard(QK_DIM)
    if is_query:
        queries = (blocks.matrix(q, q_strides, own, 1, 0), q_strides[3])
        for block in tl.range(start, end, num_stages=1):
            rows = block * BLOCK + offsets
            x, size = _turn(_read(queries, rows, rows < q_len, QK_DIM) * balance, signs)
            _write(q_small, before + block, _to_int8(x * 127))
            tl.store(q_scales + before * BLOCK + rows, size * (factor / (127 * QK_DIM)))
    else:
        for block in tl.range(start, end, num_stages=1):
            rows = block * BLOCK + offsets
            visible = _visible(rows, kv_len, masking)
            x, size = _turn((_read(keys, rows, visible, QK_DIM) - mean) * (1 / balance), signs)
            _round_keys(x, tl.where(visible, size, 0.0), k_small, block_scales, before + block)
        if v_small is not None:
            # `wgmma` wants 8-bit values transposed, and their keys in the order in which a thread holds the weights.
            order = offsets // 16 * 16 + offsets // 2 % 2 * 8 + offsets // 4 % 4 * 2 + offsets % 2
            values = (blocks.matrix(v, v_strides, place, group, 0), v_strides[3])
            for block in tl.range(start, end, num_stages=1):
                rows = block * BLOCK + order
                x = _read(values, rows, _visible(rows, kv_len, masking), QK_DIM)
                _round_values(x, v_small, block_scales, before + block)
