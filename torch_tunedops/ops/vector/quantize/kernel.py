"""Round each row to 8 bits, by a scale that takes its largest entry to the dtype's. A norm may come first."""

# Triton has no lists, so tuples grow by one item at a time.
# mypy: disable-error-code="assignment, misc, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.addressing import load, place_of, split_index, starts, store
from torch_tunedops.ops.vector.norm.kernel import centred
from torch_tunedops.primitives.pdl import follow_predecessor

SMALLEST_SCALE = tl.constexpr(2.0**-120)
"""A row of zeros gets it, and so stays zeros. Its inverse is finite."""


@triton.jit
def tuned_quantize(
    out: tl.tensor,
    out_scale: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out_strides: tl.tuple,
    out_scale_strides: tl.tuple,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_strides: tl.tuple,
    scale_strides: tl.tuple,
    shift_strides: tl.tuple,
    x_step: tl.tensor,
    weight_step: tl.tensor,
    bias_step: tl.tensor,
    scale_step: tl.tensor,
    shift_step: tl.tensor,
    middles: tl.tuple,
    tiles: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow_predecessor(EARLY)
    outer, middle, tile = split_index(tl.program_id(0), middles, tiles)
    place = place_of(outer, middle, tile, count, ROWS)
    if NORM is not None:
        pieces, factor = centred(x, x_strides, x_step, place, eps, NORM == "layer_norm", WIDTH, BLOCK, PIECES)
    values, sizes = (), tl.zeros([ROWS, BLOCK], tl.int32)
    for i in tl.static_range(PIECES):
        columns = i * BLOCK + tl.arange(0, BLOCK)[None, :]
        y = load(x, x_strides, x_step, place, columns, WIDTH) if NORM is None else pieces[i] * factor
        if weight is not None:
            y *= load(weight, weight_strides, weight_step, place, columns, WIDTH)
        if bias is not None:
            y += load(bias, bias_strides, bias_step, place, columns, WIDTH)
        if scale is not None:
            y *= 1 + load(scale, scale_strides, scale_step, place, columns, WIDTH)
        if shift is not None:
            y += load(shift, shift_strides, shift_step, place, columns, WIDTH)
        # As integers, sizes keep their order and NaN is the largest. So it reaches the scale, since int8 has none.
        values, sizes = values + (y,), tl.maximum(sizes, y.to(tl.int32, bitcast=True) & 0x7FFFFFFF)

    largest = tl.max(sizes, 1, keep_dims=True).to(tl.float32, bitcast=True)
    unit = tl.maximum(largest * (1 / LARGEST), SMALLEST_SCALE, propagate_nan=tl.PropagateNan.ALL)
    tl.store(starts(out_scale, out_scale_strides, place), unit, place[3])
    for i in tl.static_range(PIECES):
        y = values[i] * (1 / unit)
        if out.dtype.element_ty == tl.int8:  # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
            y = (y + 12582912.0).to(tl.int32, bitcast=True)
        store(out, out_strides, 1, place, i * BLOCK + tl.arange(0, BLOCK)[None, :], WIDTH, y)
