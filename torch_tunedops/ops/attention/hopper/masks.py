"""Masking of a block of scores.

A key mask is read a step ahead, one key in each thread. A block that it leaves alone can then take a lazy step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops.attention.portable import scores

_SQUEEZED = gl.constexpr(((127 + 83) << 23) - (0x7F7F0000 >> 4))
"""Added to a sixteenth of a float's bits, it takes 2**80 to just above itself, and bf16's largest number to 2**83."""


@gluon.jit
def _keys(block: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return block * KEYS + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def read(mask_row: gl.tuple, block: gl.tensor, KEYS: gl.constexpr, RUN: gl.constexpr = 1) -> gl.tensor:
    """Start reading a block of a key mask, in which `RUN` keys share an entry. Block -1 reads nothing."""
    start, stride, kv_len = mask_row
    keys = _keys(block, KEYS)
    return gl.load(start + keys // RUN * stride, keys.to(gl.uint32) < kv_len.to(gl.uint32))


@gluon.jit
def alters(mask: gl.tensor) -> gl.tensor:
    if mask.dtype.is_int():
        return mask == 0
    else:
        return mask.to(gl.float32) != 0


@gluon.jit
def as_bias(mask: gl.tensor, inverse_scale: gl.tensor) -> gl.tensor:
    """Return what a mask adds to the unscaled scores."""
    if mask.dtype.is_int():
        return gl.where(mask != 0, 0.0, -float("inf"))
    else:
        # Dividing `finfo.min` by the scale would give -inf, which drops a key outright. Values that large swamp
        # every score, so that only their order counts, and squeezing them keeps it.
        bias = mask.to(gl.float32)
        bits = bias.to(gl.int32, bitcast=True)
        squeezed = (((bits & 0x7FFFFFFF) >> 4) + _SQUEEZED) | (bits & -(2**31))
        is_huge = (gl.abs(bias) > 2.0**80) & (gl.abs(bias) < float("inf"))
        return gl.where(is_huge, squeezed.to(gl.float32, bitcast=True), bias) * inverse_scale


@gluon.jit
def unsqueeze(lse: gl.tensor) -> gl.tensor:
    """Undo `as_bias`'s squeezing, in a row whose every key has a huge bias."""
    size = gl.abs(lse)
    bits = gl.minimum(size.to(gl.int32, bitcast=True) - _SQUEEZED, 0x7F7FFFFF >> 4) << 4
    restored = bits.to(gl.float32, bitcast=True)
    return gl.where((size > 2.0**80) & (size < 2.0**84), gl.where(lse < 0, -restored, restored), lse)


@gluon.jit
def apply(s: gl.tensor, mask: gl.tensor, block: gl.tensor, kv_len: gl.tensor, inverse_scale: gl.tensor) -> gl.tensor:
    """Add a block of a key mask to the unscaled scores, and drop the keys past the end."""
    bias = gl.where(_keys(block, s.shape[1]) < kv_len, as_bias(mask, inverse_scale), -float("inf"))
    return s + gl.convert_layout(bias, gl.SliceLayout(0, s.type.layout))[None, :]


@gluon.jit
def before(columns: gl.tensor, end: gl.tensor) -> gl.tensor:
    # Bits 1 and 2 of a column come from the lane. The rest are constants, which need no registers.
    return (columns & ~6) < end - (columns & 6)


@gluon.jit
def _rows(s: gl.tensor, row: gl.tensor) -> gl.tensor:
    return row + gl.arange(0, s.shape[0], gl.SliceLayout(1, s.type.layout))[:, None]


@gluon.jit
def confine(
    s: gl.tensor, row: gl.tensor, key: gl.tensor, kv_len: gl.tensor, band: gl.tuple, F: gl.constexpr
) -> gl.tensor:
    """Drop the keys past the end or outside the band, from the block whose corner is (row, key)."""
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    if F.has_high:
        s = gl.where(before(columns, gl.minimum(kv_len, _rows(s, row) + 1 + band[1]) - key), s, -float("inf"))
    elif not F.mask and key + s.shape[1] > kv_len:
        s = gl.where(before(columns, kv_len - key), s, -float("inf"))
    if F.has_low:
        s = gl.where(before(columns, _rows(s, row) + band[0] - key), -float("inf"), s)
    return s


@gluon.jit
def drop(e: gl.tensor, row: gl.tensor, key: gl.tensor, dropout: gl.tuple, F: gl.constexpr) -> gl.tensor:
    """Apply dropout, if there is any, to a block of exponentials."""
    if F.dropout:
        keys = key + gl.arange(0, e.shape[1], gl.SliceLayout(0, e.type.layout))[None, :]
        e = gl.where(scores.kept(_rows(e, row), keys, dropout), e, 0.0)
    return e
