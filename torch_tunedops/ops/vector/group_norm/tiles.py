"""How the kernels of `group_norm` find their part of a tensor.

A slab is some whole groups of one sample, and is the middle dim of `addressing`. A program keeps to one tile of a
slab's channels, and steps along the positions. `LAST` says that the channels are a tile's columns, and not its rows.
A unit is a tuple: the sample, the slab, the tile's channels within it, and how many channels the slab has.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.addressing import divide, load, store


@triton.jit
def locate(index: tl.tensor, units: tl.tuple, C: tl.constexpr, SLAB: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return a program's unit, and its number among those that share the unit."""
    TILES: tl.constexpr = (SLAB + CHANNELS - 1) // CHANNELS
    SLABS: tl.constexpr = (C + SLAB - 1) // SLAB
    part, unit = divide(index, units)
    slab = unit // TILES % SLABS
    if C % SLAB == 0:
        width = SLAB
    elif C % 8 == 0 and SLAB % 8 == 0:
        width = tl.minimum(SLAB // 8, C // 8 - slab * (SLAB // 8)) * 8  # So that accesses stay 16 bytes wide.
    else:
        width = tl.minimum(SLAB, C - slab * SLAB)
    return (unit // (TILES * SLABS), slab, unit % TILES * CHANNELS + tl.arange(0, CHANNELS), width), part


@triton.jit
def load_piece(
    base: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    unit: tl.tuple,
    positions: tl.tensor,
    count: tl.tensor,
    LAST: tl.constexpr,
) -> tl.tensor:
    sample, slab, channels, width = unit
    if LAST:
        place = (sample, slab, positions[:, None], positions[:, None] < count)
        return load(base, strides, step, place, channels[None, :], width)
    else:
        place = (sample, slab, channels[:, None], channels[:, None] < width)
        return load(base, strides, step, place, positions[None, :], count)


@triton.jit
def store_piece(
    base: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    unit: tl.tuple,
    positions: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    LAST: tl.constexpr,
) -> None:
    sample, slab, channels, width = unit
    if LAST:
        place = (sample, slab, positions[:, None], positions[:, None] < count)
        store(base, strides, step, place, channels[None, :], width, values)
    else:
        place = (sample, slab, channels[:, None], channels[:, None] < width)
        store(base, strides, step, place, positions[None, :], count, values)


@triton.jit
def load_parameter(
    base: tl.tensor, step: tl.tensor, unit: tl.tuple, SLAB: tl.constexpr, ABSENT: tl.constexpr
) -> tl.tensor:
    """Return the weight or the bias of each of the tile's channels."""
    _, slab, channels, width = unit
    if base is None:
        return tl.full(channels.shape, ABSENT, tl.float32)
    else:
        return tl.load(base + (slab * SLAB + channels) * step, channels < width, 0.0).to(tl.float32)


@triton.jit
def load_group_pair(
    base: tl.tensor, unit: tl.tuple, C: tl.constexpr, GROUP: tl.constexpr, SLAB: tl.constexpr
) -> tl.tuple:
    """Return, for each of the tile's channels, the two numbers that `base` holds for its group."""
    sample, slab, channels, width = unit
    base += 2 * (sample * (C // GROUP) + slab * (SLAB // GROUP)).to(tl.int64)
    if SLAB == GROUP:
        return tl.load(base).broadcast_to(channels.shape), tl.load(base + 1).broadcast_to(channels.shape)
    else:
        pointers = base + 2 * (channels // GROUP)
        return tl.load(pointers, channels < width, 0.0), tl.load(pointers + 1, channels < width, 0.0)


@triton.jit
def per_channel(values: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Shape a vector over the channels to broadcast against a piece."""
    return tl.expand_dims(values, 0 if LAST else 1)


@triton.jit
def per_position(values: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 1 if LAST else 0)


@triton.jit
def sum_positions(piece: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    return tl.sum(piece, 0 if LAST else 1)
