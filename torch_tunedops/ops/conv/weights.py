"""The pass that lays a weight out as the blocks that the kernel loads. It runs in each call, so no copy can be stale."""

import triton
import triton.language as tl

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
    EARLY: tl.constexpr,
) -> None:
    """`packed` is (tile, tap in time, tap along a line, chunk, tap across lines, COLUMNS, DEPTH).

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
    blocks = ()
    for i in tl.static_range(9):
        at = source + i % 3 * strides[3] + i // 3 * strides[4]
        blocks = blocks + (tl.load(at, (output < outputs) & (channel < channels), 0),)
    for i in tl.static_range(9):
        step = ((column // COLUMNS * taps + tap) * 3 + i // 3) * chunks + chunk
        x = round_to_tf32(blocks[i]) if blocks[i].dtype == tl.float32 else blocks[i]
        tl.store(packed + ((step * 3 + i % 3) * COLUMNS + column % COLUMNS) * DEPTH + depth, x)
