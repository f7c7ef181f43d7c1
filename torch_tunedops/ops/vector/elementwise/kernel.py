"""One kernel for the ops that combine two or three tensors element by element."""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.addressing import divide, load, place_of, split_index, store
from torch_tunedops.primitives.activations import activate
from torch_tunedops.primitives.pdl import follow_predecessor


@triton.jit
def tuned_elementwise(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out_strides: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    c_strides: tl.tuple,
    out_step: tl.tensor,
    a_step: tl.tensor,
    b_step: tl.tensor,
    c_step: tl.tensor,
    middles: tl.tuple,
    row_tiles: tl.tuple,
    column_tiles: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    ACTIVATION: tl.constexpr,
    FAST_MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write `a * activation(b)` if there is an activation, `a + b * c` if there is a `c`, or else `a + b * alpha`."""
    follow_predecessor(EARLY)
    index, column_tile = divide(tl.program_id(0), column_tiles)
    outer, middle, tile = split_index(index, middles, row_tiles)
    place = place_of(outer, middle, tile, count, ROWS)
    columns = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    first = load(a, a_strides, a_step, place, columns, width)
    second = load(b, b_strides, b_step, place, columns, width)
    if ACTIVATION is not None:
        result = first * activate(second, ACTIVATION, FAST_MATH)
    elif c is not None:
        result = first + second * load(c, c_strides, c_step, place, columns, width)
    else:
        result = first + second * alpha
    store(out, out_strides, out_step, place, columns, width, result)
