"""Which block a program owns, which blocks it has to visit, and how a block is read and written.

A program owns rows and visits keys, or the other way round. Strides are (outer, batch, head, row).
The Hopper kernels find their blocks here too.
"""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import narrow


@triton.jit
def locate(
    program: tl.tensor,
    starts: tl.tensor,
    other_starts: tl.tensor,
    sizes: tl.tuple,
    OWNED: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> tl.tuple:
    """Return a program's (outer, batch, head), its first index, and the (start, length) of both its sequences.

    `sizes` are the batches, the heads, and the owned and the visited length. With `starts`, the batch is a sequence's
    number, and the first index may lie past the sequence's end.
    """
    batches, heads, length, other_length = sizes
    # The grid has one dim, because the others end at 65535.
    if starts is None:
        tiles = tl.cdiv(length, OWNED)
        matrix, tile = program // tiles, program % tiles
        if LAST_FIRST:
            tile = tiles - 1 - tile
        place = (matrix // heads // batches, matrix // heads % batches, matrix % heads)
        return place, tile * OWNED, (0, length), (0, other_length)
    else:
        # Sequence i has the tiles from starts[i] // OWNED + i on. That is enough whatever the lengths are.
        tiles = length // OWNED + batches
        head, tile = program // tiles, program % tiles
        if LAST_FIRST:
            tile = tiles - 1 - tile
        sequence, beyond = 0 * tile, batches + 0 * tile
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = _start(starts, middle, length) // OWNED + middle <= tile
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
        own = extent(starts, sequence, length)
        tile -= own[0] // OWNED + sequence
        first = tl.where(tile < 0, own[1], tile * OWNED)
        return (0, sequence, head), first, own, extent(other_starts, sequence, other_length)


@triton.jit
def within(subset: tl.tensor, program: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Renumber a program so that only some matrices are computed, or return -1 if it has no work.

    `subset` holds their count, and then their numbers. Each has `tiles` programs. For packed sequences, whose matrices
    differ in size, it lists single tiles.
    """
    listed = program // tiles < tl.load(subset)
    return tl.where(listed, tl.load(subset + 1 + program // tiles, listed, 0) * tiles + program % tiles, -1)


@triton.jit
def first_tile(place: tl.tuple, start: tl.tensor, sizes: tl.tuple, rows: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    """Return the number by which `locate` knows a matrix's first tile of so many rows. `outer` must be 1."""
    batches, heads, length = sizes[0], sizes[1], sizes[2]
    if PACKED:
        return place[2] * (length // rows + batches) + start // rows + place[1]
    else:
        return (place[1] * heads + place[2]) * tl.cdiv(length, rows)


@triton.jit
def _start(starts: tl.tensor, sequence: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The offsets come from the caller and are never checked, so they are kept inside the tensor here."""
    return tl.minimum(tl.maximum(tl.load(starts + sequence), 0), length)


@triton.jit
def extent(starts: tl.tensor, sequence: tl.tensor, length: tl.tensor) -> tl.tuple:
    start = _start(starts, sequence, length)
    return start, tl.maximum(_start(starts, sequence + 1, length) - start, 0)


@triton.jit
def reach(
    first: tl.tensor,
    length: tl.tensor,
    band: tl.tuple,
    OWNED: tl.constexpr,
    HAS_LOW: tl.constexpr,
    HAS_HIGH: tl.constexpr,
) -> tl.tuple:
    """Return the start and end of the indices to visit, where one of them less an owned one must lie within `band`."""
    start = tl.maximum(first + band[0], 0) if HAS_LOW else 0
    return start, tl.minimum(length, first + OWNED + band[1]) if HAS_HIGH else length


@triton.jit
def spans(
    first: tl.tensor,
    length: tl.tensor,
    band: tl.tuple,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
    HAS_LOW: tl.constexpr,
    HAS_HIGH: tl.constexpr,
) -> tl.tuple:
    """Cut the `reach` into blocks.

    Returns the start and end of the inner blocks, which lie wholly within the band and the length, and then of the
    edge blocks. Those are counted as if the inner ones were not there: see `visited`.
    """
    low, high = band
    start, end = reach(first, length, band, OWNED, HAS_LOW, HAS_HIGH)
    inner_end = (tl.maximum(tl.minimum(length, first + high + 1), 0) if HAS_HIGH else length) // STEP * STEP
    if HAS_LOW:
        inner_start = tl.cdiv(tl.maximum(first + OWNED - 1 + low, 0), STEP) * STEP
        inner_end = tl.maximum(inner_end, inner_start)
        return (inner_start, inner_end), (start // STEP * STEP, end - (inner_end - inner_start))
    else:
        return (0, inner_end), (inner_end, end)


@triton.jit
def listed_spans(
    lists: tl.tensor,
    strides: tl.tuple,
    place: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    STEP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Return the `spans` of a block mask's row, counted as if its listed blocks lay side by side, and then the list."""
    own = lists + place[1] * strides[0] + place[2] * strides[1] + first // SIZE * strides[2]
    count = tl.load(own)
    end = (count - 1) * SIZE + tl.minimum(tl.maximum(length - tl.load(own + count) * SIZE, 0), SIZE)
    return (0, end // STEP * STEP), (end // STEP * STEP, end), own


@triton.jit
def visited(counted: tl.tensor, spans: tl.tuple, JUMPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Return where a block of the spans starts. `SIZE` is a block mask's, or 0.

    One loop takes the edges on both sides, and `JUMPS` over the inner blocks.
    """
    if SIZE:
        counted = tl.load(spans[2] + 1 + counted // SIZE) * SIZE + counted % SIZE
    elif JUMPS:
        counted += tl.where(counted < spans[0][0], 0, spans[0][1] - spans[0][0])
    return counted


@triton.jit
def matrix(base: tl.tensor, strides: tl.tuple, place: tl.tuple, group: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Address a sequence in a tensor that has one head for every `group` of the query's."""
    return base + place[0] * strides[0] + place[1] * strides[1] + place[2] // group * strides[2] + start * strides[3]


@triton.jit
def load(
    rows: tl.tensor, valid: tl.tensor, step: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Read WIDTH columns from START of the rows at these addresses. What lies outside the tensor reads as zero."""
    columns = START + tl.arange(0, WIDTH)[None, :]
    if valid is None and START + WIDTH <= DIM:
        return tl.load(rows[:, None] + columns * step)
    elif valid is None:
        return tl.load(rows[:, None] + columns * step, columns < DIM, 0.0)
    else:
        return tl.load(rows[:, None] + columns * step, valid[:, None] & (columns < DIM), 0.0)


@triton.jit
def store(rows: tl.tensor, valid: tl.tensor, block: tl.tensor, START: tl.constexpr, DIM: tl.constexpr) -> None:
    columns = START + tl.arange(0, block.shape[1])[None, :]
    tl.store(rows[:, None] + columns, narrow(block, rows.dtype.element_ty), valid[:, None] & (columns < DIM))
