"""Masking of a block of scores.

A key mask is read a step ahead, one key in each thread. A block that it leaves alone can then take a lazy step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _keys(block: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return block * KEYS + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def read(mask_row: gl.tuple, block: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """Start reading a block of a key mask. Block -1 reads nothing."""
    start, stride, kv_len = mask_row
    keys = _keys(block, KEYS)
    return gl.load(start + keys * stride, keys.to(gl.uint32) < kv_len.to(gl.uint32))


@gluon.jit
def alters(mask: gl.tensor) -> gl.tensor:
    if mask.dtype.is_int():
        return mask == 0
    else:
        return mask.to(gl.float32) != 0


@gluon.jit
def apply(s: gl.tensor, mask: gl.tensor, block: gl.tensor, kv_len: gl.tensor, inverse_scale: gl.tensor) -> gl.tensor:
    """Add a block of a key mask to the unscaled scores, and drop the keys past the end."""
    if mask.dtype.is_int():
        bias = gl.where(mask != 0, 0.0, -float("inf"))
    else:
        # Dividing `finfo.min` by the scale would give -inf, which drops a key outright. Values that large swamp
        # every score, so that only their order counts, and a logarithm keeps it.
        bias = mask.to(gl.float32)
        squeezed = gl.log2(gl.abs(bias)) * gl.where(bias < 0, -(2.0**74), 2.0**74)
        bias = gl.where(gl.abs(bias) > 2.0**80, squeezed, bias) * inverse_scale
    bias = gl.where(_keys(block, s.shape[1]) < kv_len, bias, -float("inf"))
    return s + gl.convert_layout(bias, gl.SliceLayout(0, s.type.layout))[None, :]


@gluon.jit
def hide_from(s: gl.tensor, end: gl.tensor) -> gl.tensor:
    """Drop the columns from `end` on."""
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    # Bits 1 and 2 of a column come from the lane. The rest are constants, which need no registers.
    return gl.where((columns & ~6) < end - (columns & 6), s, -float("inf"))


@gluon.jit
def hide_future(s: gl.tensor, block: gl.tensor, row: gl.tensor, kv_len: gl.tensor) -> gl.tensor:
    """Drop the keys past the diagonal or past the end."""
    rows = row + gl.arange(0, s.shape[0], gl.SliceLayout(1, s.type.layout))
    return hide_from(s, gl.minimum(kv_len, rows + 1)[:, None] - block * s.shape[1])
