"""How kernels find their rows. `rows` describes the arguments.

A place is a tuple: the outer and the middle index, the rows as a column, and which of those exist.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops._compat.triton import narrow


@triton.jit
def divide(index: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """Return the quotient and the remainder. `rows.divisor` describes the argument."""
    quotient = ((index.to(tl.uint32).to(tl.int64) * divisor[1]) >> divisor[2]).to(tl.int32)
    return quotient, index - quotient * divisor[0].to(tl.int32)


@triton.jit
def split_index(index: tl.tensor, middles: tl.tuple, tiles: tl.tuple) -> tl.tuple:
    """Return the outer index, the middle one and the tile. Where slices interleave, neighbours read neighbours."""
    if middles is None:  # There is one slice, and the compiler can drop most of the work on addresses.
        return 0, 0, index
    else:
        rest, middle = divide(index, middles)
        outer, tile = divide(rest, tiles)
        return outer, middle, tile


@triton.jit
def place_of(outer: tl.tensor, middle: tl.tensor, tile: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return outer, middle, rows, rows < count


@triton.jit
def load(
    base: tl.tensor, strides: tl.tuple, step: tl.tensor, place: tl.tuple, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Return a tile in fp32, with zeros in the columns beyond `width` and in the rows that do not exist.

    A shared operand is read for every row, which lets the compiler load it once. So its slice has to exist.
    """
    rows = starts(base, strides, place)
    if step is None:
        return tl.where(columns < width, tl.load(rows, place[3], 0.0).to(tl.float32), 0.0)
    elif len(strides) == 2:
        # With the tile's shape, the load gets the tile's layout, and so does not pass through shared memory.
        return tl.load(rows + columns * step, columns < width, 0.0).to(tl.float32)
    else:
        return tl.load(rows + columns * step, place[3] & (columns < width), 0.0).to(tl.float32)


@triton.jit
def store(
    base: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    columns: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
) -> None:
    pointers = starts(base, strides, place) + columns * step
    tl.store(pointers, narrow(values, base.dtype.element_ty), place[3] & (columns < width))


@triton.jit
def starts(base: tl.tensor, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    base += place[0] * strides[0] + place[1] * strides[1]
    if len(strides) == 2:
        return base + tl.zeros_like(place[2])
    else:
        return base + place[2] * strides[2]
