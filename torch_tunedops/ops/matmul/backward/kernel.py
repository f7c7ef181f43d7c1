"""The kernel."""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.addressing import divide, load, place_of, split_index, store
from torch_tunedops.primitives.activations import activate, slope
from torch_tunedops.primitives.pdl import follow_predecessor


@triton.jit
def tuned_linear_backward(
    inner: tl.tensor,
    product: tl.tensor,
    grad: tl.tensor,
    saved: tl.tensor,
    gate: tl.tensor,
    inner_strides: tl.tuple,
    product_strides: tl.tuple,
    grad_strides: tl.tuple,
    saved_strides: tl.tuple,
    gate_strides: tl.tuple,
    inner_step: tl.tensor,
    product_step: tl.tensor,
    grad_step: tl.tensor,
    saved_step: tl.tensor,
    gate_step: tl.tensor,
    middles: tl.tuple,
    row_tiles: tl.tuple,
    column_tiles: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    FAST_MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write the pre-activation's gradient to `inner`, and the gate's, not yet summed, to `product`."""
    follow_predecessor(EARLY)
    index, column_tile = divide(tl.program_id(0), column_tiles)
    outer, middle, tile = split_index(index, middles, row_tiles)
    place = place_of(outer, middle, tile, count, ROWS)
    columns = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    last = (HALVES - 1) * width

    upstream = load(grad, grad_strides, grad_step, place, columns, width)
    x = load(saved, saved_strides, saved_step, place, last + columns, last + width)
    value = load(saved, saved_strides, saved_step, place, columns, width) if HALVES == 2 else 1.0
    activated = activate(x, ACTIVATION, FAST_MATH)
    if product is not None:
        store(product, product_strides, product_step, place, columns, width, upstream * value * activated)
    if gate is not None:
        upstream *= load(gate, gate_strides, gate_step, place, columns, width)
    if HALVES == 2:
        store(inner, inner_strides, inner_step, place, columns, width, upstream * activated)
    if ACTIVATION == "relu":  # As in PyTorch, an infinite gradient stops at an inactive unit too.
        upstream = tl.where(x <= 0, 0.0, upstream)
    elif ACTIVATION is not None:
        upstream *= value * slope(x, ACTIVATION, FAST_MATH)
    store(inner, inner_strides, inner_step, place, last + columns, last + width, upstream)
