"""GroupNorm's backward kernels, which run once the forward ones have worked out the statistics again.

With `g` the gradient before the activation and `n` the normalised input, all results follow from each channel's sums
of `g * n` and of `g`.
"""

# Triton has no lists, so tuples grow by one item at a time.
# mypy: disable-error-code="assignment, misc, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops._compat.triton import narrow
from torch_tunedops.ops.vector.group_norm.tiles import (
    load_group_pair,
    load_parameter,
    load_piece,
    locate,
    per_channel,
    store_piece,
    sum_positions,
)
from torch_tunedops.primitives.activations import slope
from torch_tunedops.primitives.pdl import follow_predecessor

_PARTS = tl.constexpr(32)


@triton.jit
def tuned_group_norm_backward(
    sums: tl.tensor,
    to_x: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    means: tl.tensor,
    to_x_strides: tl.tuple,
    grad_strides: tl.tuple,
    x_strides: tl.tuple,
    to_x_step: tl.tensor,
    grad_step: tl.tensor,
    x_step: tl.tensor,
    weight_step: tl.tensor,
    bias_step: tl.tensor,
    units: tl.tuple,
    splits: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    SLAB: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    PIECES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FAST_MATH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Go over every `splits`-th step, and write either each channel's `sums` or, given the groups' `means`, `to_x`."""
    follow_predecessor(EARLY)
    unit, split = locate(tl.program_id(0), units, C, SLAB, CHANNELS)
    gain = per_channel(load_parameter(weight, weight_step, unit, SLAB, 1.0), LAST)
    offset = per_channel(load_parameter(bias, bias_step, unit, SLAB, 0.0), LAST)
    mean, factor = load_group_pair(statistics, unit, C, GROUP, SLAB)
    mean, factor = per_channel(mean, LAST), per_channel(factor, LAST)
    if to_x is not None:
        mean_product, mean_grad = load_group_pair(means, unit, C, GROUP, SLAB)
        mean_product, mean_grad = per_channel(mean_product, LAST), per_channel(mean_grad, LAST)
    products = tl.zeros((POSITIONS, CHANNELS) if LAST else (CHANNELS, POSITIONS), tl.float32)
    grads = tl.zeros_like(products)

    STEP: tl.constexpr = PIECES * POSITIONS
    for step in range(split, tl.cdiv(count, STEP), splits):
        positions = step * STEP + tl.arange(0, POSITIONS)
        xs, gs = (), ()
        for i in tl.static_range(PIECES):
            xs = xs + (load_piece(x, x_strides, x_step, unit, positions + i * POSITIONS, count, LAST),)
            gs = gs + (load_piece(grad, grad_strides, grad_step, unit, positions + i * POSITIONS, count, LAST),)
        for i in tl.static_range(PIECES):
            normed, g = (xs[i] - mean) * factor, gs[i]
            if ACTIVATION is not None:
                g *= slope(normed * gain + offset, ACTIVATION, FAST_MATH)
            if to_x is None:
                products += g * normed
                grads += g
            else:
                result = (g * gain - mean_grad - normed * mean_product) * factor
                store_piece(to_x, to_x_strides, to_x_step, unit, positions + i * POSITIONS, count, result, LAST)

    if to_x is None:
        sample, slab, channels, width = unit
        entries = (sample.to(tl.int64) * splits + split) * C + slab * SLAB + channels
        tl.store(sums + 2 * entries, sum_positions(products, LAST), channels < width)
        tl.store(sums + 2 * entries + 1, sum_positions(grads, LAST), channels < width)


@triton.jit
def tuned_group_norm_backward_totals(
    means: tl.tensor,
    to_weight: tl.tensor,
    to_bias: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    weight_step: tl.tensor,
    samples: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    CHANNELS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add up one group's `sums`: of all samples for the parameters in the first programs, and then of one sample."""
    follow_predecessor(EARLY)
    group, sample = tl.program_id(0) % (C // GROUP), tl.program_id(0) // (C // GROUP) - 1
    parts = tl.where(sample < 0, samples * splits, splits)
    sums += 2 * (tl.maximum(sample, 0).to(tl.int64) * splits * C + group * GROUP)
    weighted_products, weighted_grads = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    for first in range(0, GROUP, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        products, grads = tl.zeros((_PARTS, CHANNELS), tl.float32), tl.zeros((_PARTS, CHANNELS), tl.float32)
        for start in range(0, parts, _PARTS):
            part = start + tl.arange(0, _PARTS)[:, None]
            pointers = sums + 2 * (part.to(tl.int64) * C + channels[None, :])
            exists = (part < parts) & (channels[None, :] < GROUP)
            products += tl.load(pointers, exists, 0.0)
            grads += tl.load(pointers + 1, exists, 0.0)
        product, grad = tl.sum(products, 0), tl.sum(grads, 0)
        wanted = channels < tl.where(sample < 0, GROUP, 0)
        if to_weight is not None:
            tl.store(to_weight + group * GROUP + channels, narrow(product, to_weight.dtype.element_ty), wanted)
        if to_bias is not None:
            tl.store(to_bias + group * GROUP + channels, narrow(grad, to_bias.dtype.element_ty), wanted)
        gain = load_parameter(weight, weight_step, (sample, group, channels, GROUP), GROUP, 1.0)
        weighted_products += gain * product
        weighted_grads += gain * grad
    means += 2 * (tl.program_id(0) - C // GROUP).to(tl.int64)
    tl.store(means, tl.sum(weighted_products) / GROUP / count, sample >= 0)
    tl.store(means + 1, tl.sum(weighted_grads) / GROUP / count, sample >= 0)
