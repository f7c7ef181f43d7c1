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


@triton.jit
def key_groups(keys: tl.tensor) -> tl.tensor:
    """The keys of a block that share a scale are those whose scores one thread of a `wgmma` holds."""
    return keys // 2 % 4


@triton.jit
def _visible(keys: tl.tensor, kv_len: tl.tensor, mask: tl.tensor, mask_step: tl.tensor) -> tl.tensor:
    """A key that is dropped outright may hold anything, and must not set a scale."""
    inside = keys < kv_len
    if mask is not None:
        found = tl.load(mask + keys * mask_step, inside, 0)
        inside &= found != 0 if found.dtype.is_int() else found.to(tl.float32) != -float("inf")
    return inside


@triton.jit
def _read(matrix: tl.tuple, rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return blocks.load(matrix[0] + rows * matrix[1], valid, 1, 0, DIM, DIM).to(tl.float32)


@triton.jit
def _samples(length: tl.tensor) -> tl.tensor:
    return ((2 * tl.arange(0, _SAMPLES) + 1).to(tl.int64) * length // (2 * _SAMPLES)).to(tl.int32)


@triton.jit
def _divisor(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 2.0**-100)


@triton.jit
def _profile(x: tl.tensor) -> tl.tensor:
    """Return each channel's size beside the mean channel's. The floor is for channels that few rows use."""
    sizes = tl.sum(tl.abs(x), 0)
    return sizes / _divisor(tl.sum(sizes, 0) / x.shape[1]) + 0.25


@triton.jit
def _turn(x: tl.tensor) -> tl.tuple:
    """Return the turned rows, each divided by its largest entry, and those entries."""
    index = tl.arange(0, x.shape[1])
    bits = index[:, None] & index[None, :]
    for i in tl.static_range(3):
        bits ^= bits >> (4 >> i)
    size = _divisor(tl.max(tl.abs(x), 1))
    signs = (1 - 2 * (bits & 1)).to(tl.float16)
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
    QK_DIM: tl.constexpr,
) -> None:
    """Each result is dense and padded to whole blocks. The scales of the query include `factor`."""
    batches, heads, q_len, kv_len = sizes
    group, query_blocks = head_groups[0], batches * heads * tl.cdiv(q_len, BLOCK)
    is_query = tl.program_id(0) < query_blocks
    block = tl.program_id(0) - tl.where(is_query, 0, query_blocks)
    own_sizes = (batches, tl.where(is_query, heads, heads // group), tl.where(is_query, q_len, kv_len), 0)
    own, first, _, _ = blocks.locate(block, None, None, own_sizes, BLOCK, False)
    place = (0, own[1], tl.where(is_query, own[2] // group, own[2]) * group)
    queries = (blocks.matrix(q, q_strides, place, 1, 0), q_strides[3])
    keys = (blocks.matrix(k, k_strides, place, group, 0), k_strides[3])
    if mask is not None:
        mask = blocks.matrix(mask, mask_strides, place, 1, 0)

    seen = _visible(_samples(kv_len), kv_len, mask, mask_step)
    sample = _read(keys, _samples(kv_len), seen, QK_DIM)
    mean = (tl.sum(sample, 0) / tl.maximum(tl.sum(seen.to(tl.float32), 0), 1.0))[None, :]
    of_keys = _profile(tl.where(seen[:, None], sample - mean, 0.0))
    balance = tl.sqrt(of_keys / _profile(_read(queries, _samples(q_len), None, QK_DIM)))[None, :]

    offsets = tl.arange(0, BLOCK)
    rows = first + offsets
    if is_query:
        x = _read((blocks.matrix(q, q_strides, own, 1, 0), q_strides[3]), rows, rows < q_len, QK_DIM)
        x, size = _turn(x * balance)
        _write(q_small, block, _to_int8(x * 127))
        tl.store(q_scales + block * BLOCK + offsets, size * (factor / (127 * QK_DIM)))
    else:
        visible = _visible(rows, kv_len, mask, mask_step)
        x, size = _turn(tl.where(visible[:, None], (_read(keys, rows, visible, QK_DIM) - mean) * (1 / balance), 0.0))
        members = key_groups(offsets)[:, None] == tl.arange(0, 4)[None, :]
        shared = _divisor(tl.max(tl.where(members, size[:, None], 0.0), 0)) + 0 * tl.sum(size, 0)
        share = size / tl.sum(tl.where(members, shared[None, :], 0.0), 1)
        _write(k_small, block, _to_int8(x * (share * 127)[:, None]))
        tl.store(block_scales + block * SCALES + tl.arange(0, 4), shared / 127)
        if v_small is not None:
            # `wgmma` wants 8-bit values transposed, and their keys in the order in which a thread holds the weights.
            order = first + offsets // 16 * 16 + offsets // 2 % 2 * 8 + offsets // 4 % 4 * 2 + offsets % 2
            values = (blocks.matrix(v, v_strides, place, group, 0), v_strides[3])
            y = _read(values, order, _visible(order, kv_len, mask, mask_step), QK_DIM)
            scale = _divisor(tl.max(tl.max(tl.abs(y), 1), 0)) / 448
            _write(v_small, block, (y * (1 / scale)).to(tl.float8e4nv).T)
            tl.store(block_scales + block * SCALES + 4, scale)
