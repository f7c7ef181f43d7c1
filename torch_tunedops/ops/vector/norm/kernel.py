"""RMSNorm, and LayerNorm with modulation, forward and backward.

A row is held in registers as `PIECES` tiles of `BLOCK` columns, so that a width such as 1536 needs no padding. The
variance is summed around the mean, which keeps it right however large that is.
"""

# Triton has no lists, so tuples grow by one item at a time.
# mypy: disable-error-code="assignment, misc, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.addressing import load, place_of, split_index, store
from torch_tunedops.primitives.pdl import follow_predecessor


@triton.jit
def tuned_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out_strides: tl.tuple,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_strides: tl.tuple,
    scale_strides: tl.tuple,
    shift_strides: tl.tuple,
    out_step: tl.tensor,
    x_step: tl.tensor,
    weight_step: tl.tensor,
    bias_step: tl.tensor,
    scale_step: tl.tensor,
    shift_step: tl.tensor,
    middles: tl.tuple,
    tiles: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    LOOPED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row too wide for the registers is `LOOPED` over: once for each statistic, and once to write it."""
    follow_predecessor(EARLY)
    outer, middle, tile = split_index(tl.program_id(0), middles, tiles)
    place = place_of(outer, middle, tile, count, ROWS)
    if LOOPED:
        mean, factor = _looped_statistics(x, x_strides, x_step, place, eps, CENTRE, WIDTH, ROWS, BLOCK)
    else:
        pieces, factor = centred(x, x_strides, x_step, place, eps, CENTRE, WIDTH, BLOCK, PIECES)

    for start in range(0, WIDTH, BLOCK * PIECES):
        for i in tl.static_range(PIECES):
            columns = start + i * BLOCK + tl.arange(0, BLOCK)[None, :]
            if LOOPED:
                y = (load(x, x_strides, x_step, place, columns, WIDTH) - mean) * factor
            else:
                y = pieces[i] * factor
            if weight is not None:
                y *= load(weight, weight_strides, weight_step, place, columns, WIDTH)
            if bias is not None:
                y += load(bias, bias_strides, bias_step, place, columns, WIDTH)
            if scale is not None:
                y *= 1 + load(scale, scale_strides, scale_step, place, columns, WIDTH)
            if shift is not None:
                y += load(shift, shift_strides, shift_step, place, columns, WIDTH)
            store(out, out_strides, out_step, place, columns, WIDTH, y)


@triton.jit
def centred(
    x: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Return the rows' pieces less their mean, with zeros as padding, and the factor that normalises them."""
    columns = tl.arange(0, BLOCK)[None, :]
    pieces = ()
    for i in tl.static_range(PIECES):
        pieces = pieces + (load(x, strides, step, place, i * BLOCK + columns, WIDTH),)
    if CENTRE:
        pieces = _less_mean(pieces, WIDTH)
        if x.dtype.element_ty == tl.float32:  # Only in fp32 does the rounding of a large mean show.
            pieces = _less_mean(pieces, WIDTH)
    squares = pieces[0] * pieces[0]
    for i in tl.static_range(1, PIECES):
        squares += pieces[i] * pieces[i]
    return pieces, tl.rsqrt(_mean(squares, WIDTH) + eps)


@triton.jit
def _less_mean(pieces: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    BLOCK: tl.constexpr = pieces[0].shape[1]
    total = pieces[0]
    for i in tl.static_range(1, len(pieces)):
        total += pieces[i]
    mean = _exact_mean(total, WIDTH)
    found = ()
    for i in tl.static_range(len(pieces)):
        piece = pieces[i] - mean
        if (i + 1) * BLOCK > WIDTH:
            piece = tl.where(tl.arange(0, BLOCK)[None, :] + i * BLOCK < WIDTH, piece, 0.0)
        found = found + (piece,)
    return found


@triton.jit
def _looped_statistics(
    x: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    columns = tl.arange(0, BLOCK)[None, :]
    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTRE:
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            total += load(x, strides, step, place, start + columns, WIDTH)
        mean = _exact_mean(total, WIDTH)
    residues, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        piece = tl.where(start + columns < WIDTH, load(x, strides, step, place, start + columns, WIDTH) - mean, 0.0)
        residues += piece
        squares += piece * piece
    if CENTRE:
        mean += _mean(residues, WIDTH)  # What the long sum lost to rounding.
    return mean, tl.rsqrt(_mean(squares, WIDTH) + eps)


@triton.jit
def _mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) * (1 / WIDTH)


@triton.jit
def _exact_mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Correct the quotient by its remainder, which gives a constant row exactly its value, and so no variance."""
    total = tl.sum(x, 1, keep_dims=True)
    mean = total * (1 / WIDTH)
    return mean + (total - mean * WIDTH) * (1 / WIDTH)


@triton.jit
def tuned_norm_backward(
    to_x: tl.tensor,
    to_weight: tl.tensor,
    to_bias: tl.tensor,
    to_scale: tl.tensor,
    to_shift: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    to_x_strides: tl.tuple,
    to_weight_strides: tl.tuple,
    to_bias_strides: tl.tuple,
    to_scale_strides: tl.tuple,
    to_shift_strides: tl.tuple,
    grad_strides: tl.tuple,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_strides: tl.tuple,
    scale_strides: tl.tuple,
    grad_step: tl.tensor,
    x_step: tl.tensor,
    weight_step: tl.tensor,
    bias_step: tl.tensor,
    scale_step: tl.tensor,
    middles: tl.tuple,
    splits: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SUM_SCALE: tl.constexpr,
    SUM_SHIFT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes every `splits`-th tile of a slice, and writes one row of partial sums for each parameter.

    The gradient of a modulation that differs from row to row is not summed, and is written for each row.
    """
    follow_predecessor(EARLY)
    outer, middle, split = split_index(tl.program_id(0), middles, splits)
    columns = tl.arange(0, BLOCK)[None, :]
    zeros = ()
    for _ in tl.static_range(PIECES):
        zeros = zeros + (tl.zeros((ROWS, BLOCK), tl.float32),)
    # The compiler drops the sums that are never stored.
    weight_sums, bias_sums, scale_sums, shift_sums = zeros, zeros, zeros, zeros

    for tile in range(split, tl.cdiv(count, ROWS), splits[0].to(tl.int32)):
        place = place_of(outer, middle, tile, count, ROWS)
        grads = ()
        for i in tl.static_range(PIECES):
            grads = grads + (load(grad, grad_strides, grad_step, place, i * BLOCK + columns, WIDTH),)
        pieces, factor = centred(x, x_strides, x_step, place, eps, CENTRE, WIDTH, BLOCK, PIECES)
        factor = tl.where(place[3], factor, 0.0)  # With no eps, a row that does not exist would spread NaN.

        weights, biases, scales, shifts, to_normed = (), (), (), (), ()
        along, mean = zeros[0], zeros[0]
        for i in tl.static_range(PIECES):
            here = i * BLOCK + columns
            g, normed = grads[i], pieces[i] * factor
            y = normed
            if weight is not None:
                w = load(weight, weight_strides, weight_step, place, here, WIDTH)
                y *= w
            if bias is not None and to_scale is not None:
                y += load(bias, bias_strides, bias_step, place, here, WIDTH)
            scales, shifts = scales + (scale_sums[i] + g * y,), shifts + (shift_sums[i] + g,)
            if to_scale is not None and not SUM_SCALE:
                store(to_scale, to_scale_strides, 1, place, here, WIDTH, g * y)
            if to_shift is not None and not SUM_SHIFT:
                store(to_shift, to_shift_strides, 1, place, here, WIDTH, g)
            if scale is not None:
                g *= 1 + load(scale, scale_strides, scale_step, place, here, WIDTH)
            weights, biases = weights + (weight_sums[i] + g * normed,), biases + (bias_sums[i] + g,)
            if weight is not None:
                g *= w
            to_normed = to_normed + (g,)
            along += g * normed
            mean += g
        weight_sums, bias_sums, scale_sums, shift_sums = weights, biases, scales, shifts

        if to_x is not None:
            slope = _mean(along, WIDTH) * factor
            offset = _mean(mean, WIDTH) if CENTRE else 0.0
            for i in tl.static_range(PIECES):
                result = (to_normed[i] - offset - pieces[i] * slope) * factor
                store(to_x, to_x_strides, 1, place, i * BLOCK + columns, WIDTH, result)

    row = place_of(outer, middle, split, splits[0], 1)
    _store_sums(to_weight, to_weight_strides, row, weight_sums, WIDTH)
    _store_sums(to_bias, to_bias_strides, row, bias_sums, WIDTH)
    if SUM_SCALE:
        _store_sums(to_scale, to_scale_strides, row, scale_sums, WIDTH)
    if SUM_SHIFT:
        _store_sums(to_shift, to_shift_strides, row, shift_sums, WIDTH)


@triton.jit
def _store_sums(base: tl.tensor, strides: tl.tuple, row: tl.tuple, sums: tl.tuple, WIDTH: tl.constexpr) -> None:
    if base is not None:
        BLOCK: tl.constexpr = sums[0].shape[1]
        for i in tl.static_range(len(sums)):
            columns = tl.arange(0, BLOCK)[None, :] + i * BLOCK
            store(base, strides, 1, row, columns, WIDTH, tl.sum(sums[i], 0, keep_dims=True))
