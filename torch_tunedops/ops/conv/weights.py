"""Lays a weight out as the blocks that the kernel loads. It runs in each call, so no copy can be stale."""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import narrow
from torch_tunedops.ops.matmul.portable.kernel import round_to_tf32
from torch_tunedops.primitives.pdl import follow_predecessor


@triton.jit
def tuned_conv_weights(
    weight: tl.tensor,
    packed: tl.tensor,
    strides: tl.tensor,
    outputs: tl.tensor,
    channels: tl.tensor,
    span: tl.tensor,
    taps: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    UPSAMPLES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`packed` is (tile, parity, tap in time, shift, chunk, tap across lines, COLUMNS, DEPTH).

    A product leaves each thread two columns of every eight. They are ordered here so that these are `RUN` adjacent
    channels, which the thread then reads and writes at once.
    """
    follow_predecessor(EARLY)
    chunks = tl.cdiv(channels, DEPTH)
    chunk, tap, first = tl.program_id(0) % chunks, tl.program_id(0) // chunks % taps, tl.program_id(0) // chunks // taps
    column, depth = first * 8 + tl.arange(0, 8)[:, None], tl.arange(0, DEPTH)[None, :]
    output = column // (4 * RUN) * (4 * RUN) + column % 8 // 2 * RUN + column % (4 * RUN) // 8 * 2 + column % 2
    channel = chunk * DEPTH + depth
    source = weight + output * strides[0] + channel * strides[1] + (span - taps + tap) * strides[2]
    inside = (output < outputs) & (channel < channels)
    dtype: tl.constexpr = weight.dtype.element_ty
    PARITIES: tl.constexpr = 2 if UPSAMPLES else 1
    SHIFTS: tl.constexpr = 2 if UPSAMPLES else 3
    for across in tl.static_range(3):
        row = source + across * strides[3]
        left = tl.load(row, inside, 0).to(tl.float32)
        middle = tl.load(row + strides[4], inside, 0).to(tl.float32)
        right = tl.load(row + 2 * strides[4], inside, 0).to(tl.float32)
        blocks = (left, middle + right, left + middle, right) if UPSAMPLES else (left, middle, right)
        for i in tl.static_range(PARITIES * SHIFTS):
            step = (((column // COLUMNS * PARITIES + i // SHIFTS) * taps + tap) * SHIFTS + i % SHIFTS) * chunks + chunk
            x = round_to_tf32(blocks[i]) if dtype == tl.float32 else narrow(blocks[i], dtype)
            tl.store(packed + ((step * 3 + across) * COLUMNS + column % COLUMNS) * DEPTH + depth, x)
