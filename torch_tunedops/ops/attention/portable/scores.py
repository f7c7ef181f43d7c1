"""What happens to a block of scores before and after the softmax, in the forward and in the backward kernels.

`rows` and `keys` count from the start of their sequences, and broadcast to the block, which may be transposed.
The Hopper kernels call these functions too, so none may make a tensor of its own.
`F` is the call's `Features`. `numbers` and `factors` are as `arguments.shared` lists them.
"""

import triton
import triton.language as tl

from torch_tunedops.ops.attention import problem

_LOWEST_LSE = tl.constexpr(problem.LOWEST_LSE)


@triton.jit
def band(lengths: tl.tuple, numbers: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Return the least and the most that `key - row` may be."""
    diagonal = lengths[1] - lengths[0] if F.bottom_right else 0
    return diagonal - numbers[0], diagonal if F.causal else diagonal + numbers[1]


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
    """Return one matrix's band, its modifiers and its dropout."""
    diagonal = lengths[1] - lengths[0] if F.bottom_right else 0
    slope = tl.load(slopes + place[1] * numbers[2] + place[2]) if F.alibi else 0.0
    dropout = salts(tl.load(seed), place[1], place[2], numbers) if F.dropout else (0, 0, 0)
    return band(lengths, numbers, F), (factors[0], factors[1], slope, diagonal), dropout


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
        s = tl.where(keys - band[1] <= rows, s, -float("inf"))
    if F.has_low:
        s = tl.where(keys - band[0] >= rows, s, -float("inf"))
    return s


@triton.jit
def usable_lse(lse: tl.tensor) -> tl.tensor:
    """Leave a row no weights in the backward pass if it has no key, or none but those that a huge bias hides."""
    return tl.where(lse < _LOWEST_LSE, float("inf"), lse)


@triton.jit
def _scramble(index: tl.tensor, salt: tl.tensor) -> tl.tensor:
    x = tl.cast(index, tl.uint32) * 0x9E3779B1 + salt
    x = (x ^ (x >> 16)) * 0x7FEB352D
    return x ^ (x >> 15)


@triton.jit
def salts(seed: tl.tensor, batch: tl.tensor, head: tl.tensor, numbers: tl.tuple) -> tl.tuple:
    """Return one matrix's dropout: a word for its rows, one for its keys, and the threshold."""
    low, high = _scramble(batch, seed.to(tl.uint32)), _scramble(head, (seed >> 32).to(tl.uint32))
    return _scramble(head, low), _scramble(batch, high), numbers[3]


@triton.jit
def kept(rows: tl.tensor, keys: tl.tensor, dropout: tl.tuple) -> tl.tensor:
    """Say which weights dropout keeps. That depends on the seed and the position alone, so every config agrees.

    A weight's random word is the product of its row's and its key's, both odd. It costs one instruction in any layout.
    """
    words = (_scramble(rows, dropout[0]) | 1) * (_scramble(keys, dropout[1]) | 1)
    return words.to(tl.int32, bitcast=True) >= dropout[2]
