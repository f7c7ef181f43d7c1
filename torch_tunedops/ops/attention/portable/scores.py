"""What happens to a block of scores before and after the softmax, in the forward and in the backward kernels.

`rows` and `keys` count from the start of their sequences, and broadcast to the block, which may be transposed.
`F` is the call's `Features`. `numbers` and `factors` are as `arguments.shared` lists them.
"""

import triton
import triton.language as tl

PHILOX_ROUNDS = tl.constexpr(7)


@triton.jit
def prepare(
    slopes: tl.tensor,
    seed: tl.tensor,
    place: tl.tuple,
    lengths: tl.tuple,
    numbers: tl.tuple,
    factors: tl.tuple,
    F: tl.constexpr,
) -> tl.tuple:
    """Return one matrix's band, as the least and the most that `key - row` may be, its modifiers and its dropout."""
    left, right, slope_stride, threshold = numbers
    diagonal = lengths[1] - lengths[0] if F.bottom_right else 0
    band = (diagonal - left, diagonal if F.causal else diagonal + right)
    slope = tl.load(slopes + place[1] * slope_stride + place[2]) if F.alibi else 0.0
    dropout = (tl.load(seed) if F.dropout else 0, place[1], place[2], threshold)
    return band, (factors[0], factors[1], slope, diagonal), dropout


@triton.jit
def modify(
    s: tl.tensor, rows: tl.tensor, keys: tl.tensor, mask: tl.tensor, modifiers: tl.tuple, F: tl.constexpr
) -> tl.tuple:
    """Return the scores, which are scaled only if `F.scaled`, and the derivative of the cap. `mask` is its block."""
    scale, cap, slope, diagonal = modifiers
    derivative = 1.0
    if F.softcap:
        squashed = _tanh(s * (scale / cap))
        s, derivative = squashed * cap, 1 - squashed * squashed
    elif F.scaled:
        s *= scale
    if F.alibi:
        s -= slope * tl.abs(rows + diagonal - keys).to(tl.float32)
    if F.mask:
        if mask.dtype.is_int():
            s = tl.where(mask != 0, s, -float("inf"))
        else:
            s += mask.to(tl.float32)
    return s, derivative


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential's form cancels, which a large cap would magnify."""
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 0.01, series, 1 - 2 / (tl.exp2(tl.minimum(x * 2.8853900817779268, 64.0)) + 1))


@triton.jit
def confine(
    s: tl.tensor, rows: tl.tensor, keys: tl.tensor, valid: tl.tensor, band: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """Drop what lies past the end or outside the band. Only an edge block needs this."""
    s = tl.where(valid, s, -float("inf"))
    if F.has_high:
        s = tl.where(keys <= rows + band[1], s, -float("inf"))
    if F.has_low:
        s = tl.where(keys >= rows + band[0], s, -float("inf"))
    return s


@triton.jit
def kept(rows: tl.tensor, first_key: tl.tensor, dropout: tl.tuple, KEYS: tl.constexpr) -> tl.tensor:
    """Say which weights of a block dropout keeps. `rows` has one dim, and the result is never transposed.

    The 128 bits of one Philox call serve eight neighbouring keys, and depend on nothing but the seed and the position.
    So every config, forward and backward, draws the same mask.
    """
    seed, batch, head, threshold = dropout
    zero = tl.zeros([rows.shape[0], KEYS // 8], tl.int32)
    eighths = first_key // 8 + tl.arange(0, KEYS // 8)[None, :]
    a, b, c, d = tl.philox(seed, zero + eighths, zero + rows[:, None], zero + head, zero + batch, PHILOX_ROUNDS)
    words = tl.join(tl.join(a, c), tl.join(b, d))
    return tl.join(words & 0xFFFF, words >> 16).to(tl.int32).reshape([rows.shape[0], KEYS]) >= threshold
