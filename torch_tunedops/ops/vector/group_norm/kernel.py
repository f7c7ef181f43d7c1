"""GroupNorm's forward kernels. `tiles` explains the terms.

Statistics are kept as moments: a count, a mean, and the sum of squares around that mean. They are always combined in
the same order, so results repeat bit for bit.
"""

# Triton has no lists, so tuples grow by one item at a time.
# mypy: disable-error-code="assignment, misc, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.group_norm.tiles import (
    load_group_pair,
    load_parameter,
    load_piece,
    locate,
    per_channel,
    per_position,
    store_piece,
    sum_positions,
)
from torch_tunedops.primitives.activations import activate
from torch_tunedops.primitives.pdl import follow_predecessor

_MERGED_AT_ONCE = tl.constexpr(512)


@triton.jit
def tuned_group_norm_moments(
    partials: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    x_step: tl.tensor,
    units: tl.tuple,
    splits: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
    SLAB: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write each channel's moments over every `splits`-th step, so that all programs reach the tensor's end last."""
    follow_predecessor(EARLY)
    unit, split = locate(tl.program_id(0), units, C, SLAB, CHANNELS)
    moments = _channel_moments(x, x_strides, x_step, unit, split, splits, count, 1, LAST, POSITIONS, PIECES)
    sample, slab, channels, width = unit
    entries = (sample * C + slab * SLAB + channels).to(tl.int64) * splits + split
    for i in tl.static_range(3):
        tl.store(partials + 3 * entries + i, moments[i], channels < width)


@triton.jit
def tuned_group_norm_statistics(
    statistics: tl.tensor, partials: tl.tensor, entries: tl.tensor, eps: tl.tensor, EARLY: tl.constexpr
) -> None:
    """Write one group's mean, and the factor that normalises it."""
    follow_predecessor(EARLY)
    group = tl.program_id(0).to(tl.int64)
    mean, factor = _merge(partials, group, entries, eps, _MERGED_AT_ONCE)
    tl.store(statistics + 2 * group, mean)
    tl.store(statistics + 2 * group + 1, factor)


@triton.jit
def tuned_group_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    out_strides: tl.tuple,
    x_strides: tl.tuple,
    out_step: tl.tensor,
    x_step: tl.tensor,
    weight_step: tl.tensor,
    bias_step: tl.tensor,
    units: tl.tuple,
    run: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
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
    """Normalise `run` steps with the given `statistics`, or else from `partials`, or else from the whole slab.

    Programs start from the tensor's end, which is what the pass before has left in the L2 cache.
    """
    follow_predecessor(EARLY)
    unit, part = locate(tl.num_programs(0) - 1 - tl.program_id(0), units, C, SLAB, CHANNELS)
    gain = load_parameter(weight, weight_step, unit, SLAB, 1.0)
    offset = load_parameter(bias, bias_step, unit, SLAB, 0.0)
    if statistics is not None:
        mean, factor = load_group_pair(statistics, unit, C, GROUP, SLAB)
    elif partials is not None:
        tl.static_assert(SLAB == GROUP)
        mean, factor = _merge(partials, (unit[0] * (C // GROUP) + unit[1]).to(tl.int64), entries, eps, 32)
        mean = mean.broadcast_to(gain.shape)
    else:
        mean, factor = _slab_statistics(
            x, x_strides, x_step, unit, count, eps, GROUP, SLAB, LAST, CHANNELS, POSITIONS, PIECES
        )
    mean, gain, offset = per_channel(mean, LAST), per_channel(gain * factor, LAST), per_channel(offset, LAST)

    STEP: tl.constexpr = PIECES * POSITIONS
    for step in range(part * run, tl.minimum(part * run + run, tl.cdiv(count, STEP))):
        positions = step * STEP + tl.arange(0, POSITIONS)
        pieces = ()
        for i in tl.static_range(PIECES):
            pieces = pieces + (load_piece(x, x_strides, x_step, unit, positions + i * POSITIONS, count, LAST),)
        for i in tl.static_range(PIECES):
            y = activate((pieces[i] - mean) * gain + offset, ACTIVATION, FAST_MATH)
            store_piece(out, out_strides, out_step, unit, positions + i * POSITIONS, count, y, LAST)


@triton.jit
def _channel_moments(
    x: tl.tensor,
    strides: tl.tuple,
    x_step: tl.tensor,
    unit: tl.tuple,
    first_step: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    TILES: tl.constexpr,
    LAST: tl.constexpr,
    POSITIONS: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Return the moments of each of the tile's channels, together with those at the same place in further tiles.

    The sums are taken around the mean of the first piece, so that they do not cancel when the mean is large.
    """
    STEP: tl.constexpr = PIECES * POSITIONS
    sample, slab, channels, width = unit
    first = load_piece(x, strides, x_step, unit, first_step * STEP + tl.arange(0, POSITIONS), count, LAST)
    pivot = sum_positions(first, LAST) / tl.minimum(count - first_step * STEP, POSITIONS)
    sums, squares = tl.zeros_like(first), tl.zeros_like(first)
    seen = tl.zeros_like(pivot)
    for step in range(first_step, tl.cdiv(count, STEP), stride):
        for tile in range(TILES):
            here = channels + tile * channels.shape[0]
            for i in tl.static_range(PIECES):
                positions = step * STEP + i * POSITIONS + tl.arange(0, POSITIONS)
                piece = load_piece(x, strides, x_step, (sample, slab, here, width), positions, count, LAST)
                exists = per_position(positions < count, LAST)
                if TILES > 1:
                    exists &= per_channel(here < width, LAST)
                piece = tl.where(exists, piece - per_channel(pivot, LAST), 0.0)
                sums += piece
                squares += piece * piece
            seen += tl.where(here < width, tl.minimum(count - step * STEP, STEP), 0)
    total = sum_positions(sums, LAST)
    excess = total / tl.maximum(seen, 1.0)
    return seen, pivot + excess, sum_positions(squares, LAST) - total * excess


@triton.jit
def _slab_statistics(
    x: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    unit: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    GROUP: tl.constexpr,
    SLAB: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Return the mean and the factor for each of the tile's channels. A slab of several groups is a single tile."""
    channels = tl.arange(0, CHANNELS)
    whole = (unit[0], unit[1], channels, unit[3])
    seen, means, squares = _channel_moments(
        x, strides, step, whole, 0, 1, count, (SLAB + CHANNELS - 1) // CHANNELS, LAST, POSITIONS, PIECES
    )
    size = tl.full(channels.shape, GROUP, tl.float32) * count
    mean = tl.div_rn(_sum_groups(seen * means, GROUP, SLAB), size)
    if x.dtype.element_ty == tl.float32:  # Only in fp32 does the rounding of a large sum show.
        mean += _sum_groups(seen * (means - mean), GROUP, SLAB) / size
    squares = _sum_groups(squares + seen * (means - mean) * (means - mean), GROUP, SLAB)
    return mean, _factor(squares / size, eps)


@triton.jit
def _sum_groups(values: tl.tensor, GROUP: tl.constexpr, SLAB: tl.constexpr) -> tl.tensor:
    """Give each channel the sum over its group."""
    if SLAB == GROUP:
        return tl.sum(values).broadcast_to(values.shape)
    else:
        groups = tl.arange(0, triton.next_power_of_2(SLAB // GROUP))
        member = groups[:, None] == (tl.arange(0, values.shape[0]) // GROUP)[None, :]
        totals = tl.sum(tl.where(member, values[None, :], 0.0), 1)
        return tl.sum(tl.where(member, totals[:, None], 0.0), 0)


@triton.jit
def _merge(partials: tl.tensor, group: tl.tensor, entries: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Return a group's mean and factor from its `entries` moments."""
    partials += 3 * group * entries
    pivot = tl.load(partials + 1)  # Means are merged relative to the first, so that a large one costs no digits.
    seen, mean, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, entries, BLOCK):
        index = start + tl.arange(0, BLOCK)
        more = tl.load(partials + 3 * index, index < entries, 0.0)
        gap = tl.load(partials + 3 * index + 1, index < entries, pivot) - pivot - mean
        share = tl.where(seen == 0, 1.0, more / (seen + more))
        squares += tl.load(partials + 3 * index + 2, index < entries, 0.0) + seen * share * gap * gap
        mean += share * gap
        seen += more
    size = tl.sum(seen)
    overall = tl.sum(seen * mean) / size
    return pivot + overall, _factor(tl.sum(squares + seen * (mean - overall) * (mean - overall)) / size, eps)


@triton.jit
def _factor(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Rounding can leave the variance of a constant group just below zero."""
    return tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
