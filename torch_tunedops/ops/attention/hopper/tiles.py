"""Which rows a tile has, which blocks of keys it visits, and where TMA finds them.

`geometry` is the kernel's `tiling`, `sizes` and `numbers` and, for packed sequences, their offsets. With lists of
blocks, it ends in those, their strides and the queue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops.attention.hopper import descriptors, schedule
from torch_tunedops.ops.attention.portable import blocks, scores

ROWS = gl.constexpr(schedule.ROWS)
_LONGEST = gl.constexpr(descriptors.LONGEST_SEQUENCE)


@gluon.jit
def _divide(a: gl.tensor, b: gl.tensor) -> gl.tuple:
    quotient = (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def restrict(tiling: gl.tuple, subset: gl.tensor) -> gl.tuple:
    """Return the tiling of some matrices alone. `blocks.within` describes `subset`."""
    count, tall, short = gl.load(subset), tiling[2], tiling[3]
    return count * (tall + short), count * tall, tall, short, subset


@gluon.jit
def locate(tile: gl.tensor, geometry: gl.tuple, GROUPS: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """Return a tile's (batch, head, first row), its first column, and the (start, length) of its queries and its keys.

    See `schedule` for the order of tiles. It counts each part of a wide value as a head.
    """
    tall_tiles, tall, short = geometry[0][1], geometry[0][2], geometry[0][3]
    batches, heads, tokens, key_tokens = geometry[1]
    PARTS: gl.constexpr = 2 if F.value_shift else 1
    if F.packed:
        if len(geometry[0]) == 5:
            tile = gl.load(geometry[0][4] + 1 + tile)
        sizes = (batches, heads * PARTS, tokens, key_tokens)
        matrix, row, queries, keys = blocks.locate(tile, geometry[3], geometry[4], sizes, GROUPS * ROWS, F.has_high)
        _, batch, head = matrix
    else:
        is_tall = tile < tall_tiles
        index, place = _divide(gl.where(is_tall, tile, tile - tall_tiles), gl.where(is_tall, tall, short))
        if len(geometry[0]) == 5:
            index = gl.load(geometry[0][4] + 1 + index)
        batch, head = _divide(index, heads * PARTS)
        if F.has_high:
            place = tall - 1 - place  # the longest first
        row = gl.where(is_tall, place * GROUPS, tall * GROUPS + place * (GROUPS - 1)) * ROWS
        queries, keys = (0, tokens), (0, key_tokens)
    return (batch, head // PARTS, row), head % PARTS * F.value_shift, queries, keys


@gluon.jit
def key_blocks(
    row: gl.tensor, lengths: gl.tuple, geometry: gl.tuple, GROUPS: gl.constexpr, KEYS: gl.constexpr, F: gl.constexpr
) -> gl.tuple:
    """Return a tile's first and last block. One that sees no key still takes a step, in which all are hidden."""
    start, end = blocks.reach(
        row, lengths[1], scores.band(lengths, geometry[2], F), GROUPS * ROWS, F.has_low, F.has_high
    )
    if F.packed:
        end = gl.where(row < lengths[0], end, 0)
    if F.packed or F.has_high:
        end = gl.maximum(end, 1)
    last = (end - 1) // KEYS
    return gl.minimum(start // KEYS, last) if F.has_low else 0, last


@gluon.jit
def coordinates(at: gl.tuple, extent: gl.tuple, F: gl.constexpr) -> gl.tuple:
    """Turn a (batch, head, row) into the coordinates of `descriptors.blocks`."""
    if F.packed:
        return extent[0] + extent[1], at[1], _LONGEST - extent[1] + at[2]
    else:
        return at


@gluon.jit
def origin(
    descriptor: gl.tensor, at: gl.tuple, extent: gl.tuple, KEYS: gl.constexpr, PITCH: gl.constexpr, F: gl.constexpr
) -> gl.tuple:
    """`coordinates` for a load. Packed 8-bit operands lie in whole blocks, of `PITCH` rows for `KEYS` tokens."""
    if F.packed and len(descriptor.block_type.shape) == 4:
        return gl.to_tensor(0), at[1], (extent[0] // KEYS + at[0]) * PITCH + at[2]
    else:
        return coordinates(at, extent, F)


@gluon.jit
def indices(descriptor: gl.tensor, at: gl.tuple, column: gl.tensor) -> gl.tuple:
    """Complete `coordinates` for a copy."""
    if len(descriptor.block_type.shape) == 5:
        return gl.to_tensor(_LONGEST), at[0], at[1], at[2], gl.to_tensor(column)
    else:
        return at[0], at[1], at[2], gl.to_tensor(column)
