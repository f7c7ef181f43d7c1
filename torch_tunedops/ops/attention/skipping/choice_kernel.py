"""Chooses each matrix's blocks among its sorted tokens. Scores are in base 2.

Every block of scores gets a level, which is higher the more a stand-in for it is likely to err. Keeping the blocks from
some level up is then a choice of one number for each matrix. Sampled rows are computed exactly, block by block, which
gives their errors at every level at once.
"""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import dot, narrow
from torch_tunedops.ops.attention.portable import blocks
from torch_tunedops.ops.attention.skipping.order_kernel import DENSE, product
from torch_tunedops.primitives.pdl import follow_predecessor

BLOCK = tl.constexpr(128)
LEVELS = tl.constexpr(64)
"""Four to a factor of two."""
STEP = tl.constexpr(64)
"""The samples, or the blocks, that a loop takes at a time."""
_DEVIATIONS, _MARGIN = tl.constexpr(3.0), tl.constexpr(0.9)
"""The estimate plus so many standard errors must be within this share of the tolerance."""
_LEAST_NORM = tl.constexpr(2.0**-50)
"""For a smaller squared norm, the errors' squares underflow and would seem to pass."""


@triton.jit
def read(
    tensor: tl.tensor, matrix: tl.tensor, rows: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Read rows of a dense (matrix, length, dim) tensor."""
    return blocks.load(tensor + (matrix.to(tl.int64) * length + rows) * DIM, rows < length, 1, 0, WIDTH, DIM)


@triton.jit
def tokens_in(block: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(length - block * BLOCK, 1), BLOCK).to(tl.float32)


@triton.jit
def save_mean(means: tl.tensor, x: tl.tensor, matrix: tl.tensor, block: tl.tensor, length: tl.tensor) -> tl.tensor:
    mean = narrow(tl.sum(x.to(tl.float32), 0) / tokens_in(block, length), x.dtype)
    tl.store(
        means + (matrix.to(tl.int64) * tl.cdiv(length, BLOCK) + block) * x.shape[1] + tl.arange(0, x.shape[1]), mean
    )
    return mean.to(tl.float32)


@triton.jit
def _weigh(q: tl.tensor, keys: tl.tuple, exponent: tl.tensor) -> tl.tuple:
    """Return the weights within a block, and the logarithms of the block's whole weight and of its stand-in's."""
    k, mean, count = keys
    s = tl.where(tl.arange(0, BLOCK)[None, :] < count, product(q, k.T) * exponent, -float("inf"))
    top = tl.max(s, 1)
    e = tl.exp2(s - top[:, None])
    total = tl.sum(e, 1)
    return e, total, top + tl.log2(total), tl.sum(q.to(tl.float32) * mean[None, :], 1) * exponent + tl.log2(count)


@triton.jit
def tuned_attention_probe_blocks(
    tokens: tl.tensor,
    modes: tl.tensor,
    means: tl.tensor,
    samples: tl.tensor,
    gaps: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    matrices: tl.tensor,
    length: tl.tensor,
    exponent: tl.tensor,
    SAMPLES: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one block of keys, and saves its means.

    For each sample it writes the output over this block alone, and both `weights`. For each block of queries it writes
    the gap between the two at the mean query, which is 0 if the keys are all the same.
    """
    count = tl.cdiv(length, BLOCK)
    matrix, block = (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count
    follow_predecessor(EARLY)
    if tl.load(modes + matrix) == DENSE:
        return
    k = read(tokens, matrices + matrix, block * BLOCK + tl.arange(0, BLOCK), length, WIDTH, DIM)
    keys = (k, save_mean(means, k, matrices + matrix, block, length), tokens_in(block, length))
    for first in range(0, count, STEP):
        rows = first + tl.arange(0, STEP)
        _e, _total, weight, stand_in = _weigh(read(means, matrix, rows, count, WIDTH, WIDTH), keys, exponent)
        tl.store(gaps + (matrix * count + rows) * count + block, weight - stand_in, rows < count)
    v = read(tokens, 2 * matrices + matrix, block * BLOCK + tl.arange(0, BLOCK), length, WIDTH, DIM)
    save_mean(means, v, 2 * matrices + matrix, block, length)
    for first in range(0, SAMPLES, STEP):
        own = matrix * SAMPLES + first + tl.arange(0, STEP)
        q = read(tokens, matrix, tl.load(samples + own), length, WIDTH, DIM)
        e, total, weight, stand_in = _weigh(q, keys, exponent)
        at = own * count + block
        tl.store(weights + 2 * at, weight)
        tl.store(weights + 2 * at + 1, stand_in)
        blocks.store(outputs + at * WIDTH, own >= 0, product(narrow(e, v.dtype), v) / total[:, None], 0, WIDTH)


@triton.jit
def _guess(q: tl.tensor, keys: tl.tuple, columns: tl.tensor, length: tl.tensor, exponent: tl.tensor) -> tl.tuple:
    """Return the logarithm of each row's likely weight in some blocks, and their gaps."""
    means, matrix, gaps = keys
    count = tl.cdiv(length, BLOCK)
    gap = tl.load(gaps + columns, columns < count, -float("inf"))
    s = product(q, read(means, matrix, columns, count, q.shape[1], q.shape[1]).T) * exponent
    return s + (gap + tl.log2(tokens_in(columns, length)))[None, :], gap


@triton.jit
def tuned_attention_rank_blocks(
    tokens: tl.tensor,
    modes: tl.tensor,
    means: tl.tensor,
    gaps: tl.tensor,
    levels: tl.tensor,
    matrices: tl.tensor,
    length: tl.tensor,
    exponent: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A stand-in's squared error goes with its rows' squared weights, and with its gap. NaN gets the top level."""
    count = tl.cdiv(length, BLOCK)
    matrix, rows = tl.program_id(0) // count, tl.program_id(0) % count * BLOCK + tl.arange(0, BLOCK)
    follow_predecessor(EARLY)
    if tl.load(modes + matrix) == DENSE:
        return
    own = tl.program_id(0).to(tl.int64) * count
    q, keys = read(tokens, matrix, rows, length, WIDTH, DIM), (means, matrices + matrix, gaps + own)
    top, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, STEP):
        s = _guess(q, keys, first + tl.arange(0, STEP), length, exponent)[0]
        raised = tl.maximum(top, tl.max(s, 1))
        top, total = raised, total * tl.exp2(top - raised) + tl.sum(tl.exp2(s - raised[:, None]), 1)
    even = top + tl.log2(total / count)  # A block's weight if all were the same.
    for first in range(0, count, STEP):
        columns = first + tl.arange(0, STEP)
        s, gap = _guess(q, keys, columns, length, exponent)
        squares = tl.sum(tl.where(rows[:, None] < length, tl.exp2(2 * (s - even[:, None])), 0.0), 0)
        risk = squares / tokens_in(tl.program_id(0) % count, length) * tl.abs(gap)
        level = tl.where(risk < 2.0**8, 2 * tl.log2(tl.maximum(risk, 2.0**-23)) + (LEVELS - 17), LEVELS - 1)
        tl.store(levels + own + columns, level.to(tl.int8), columns < count)


@triton.jit
def tuned_attention_try_levels(
    modes: tl.tensor,
    means: tl.tensor,
    samples: tl.tensor,
    shares: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    levels: tl.tensor,
    errors: tl.tensor,
    matrices: tl.tensor,
    length: tl.tensor,
    SAMPLES: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write a sample's share of the squared error at each level. Level 0 has none, and gets the squared norm's."""
    count, sample = tl.cdiv(length, BLOCK), tl.program_id(0).to(tl.int64)
    matrix, lowest = sample // SAMPLES, tl.arange(0, LEVELS)
    follow_predecessor(EARLY)
    if tl.load(modes + matrix) == DENSE:
        return
    weights += 2 * sample * count
    levels += (matrix * count + tl.load(samples + sample) // BLOCK) * count
    tops = tl.full([4 * STEP], -float("inf"), tl.float32)
    for first in range(0, count, 4 * STEP):
        ahead = first + tl.arange(0, 4 * STEP)
        tops = tl.maximum(tops, tl.load(weights + 2 * ahead, ahead < count, -float("inf")))
    top, o, total = tl.max(tops), tl.zeros([LEVELS, WIDTH], tl.float32), tl.zeros([LEVELS, STEP], tl.float32)
    for first in range(0, count, STEP):
        columns = first + tl.arange(0, STEP)
        kept = tl.load(levels + columns, columns < count, 0)[None, :] >= lowest[:, None]
        for skipped in tl.static_range(2):
            weight = tl.exp2(tl.load(weights + 2 * columns + skipped, columns < count, -float("inf")) - top)
            p = narrow(tl.where(~kept if skipped else kept, weight[None, :], 0.0), means.dtype.element_ty)
            if skipped:
                o = dot(p, read(means, 2 * matrices + matrix, columns, count, WIDTH, WIDTH), o)
            else:
                o = dot(p, read(outputs, sample, columns, count, WIDTH, WIDTH), o)
            total += p.to(tl.float32)
    o /= tl.sum(total, 1)[:, None]
    exact = tl.sum(tl.where(lowest[:, None] == 0, o, 0.0), 0)
    difference = tl.where(lowest[:, None] == 0, o, o - exact[None, :])
    tl.store(errors + sample * LEVELS + lowest, tl.sum(difference * difference, 1) * tl.load(shares + sample))


@triton.jit
def tuned_attention_choose_blocks(
    modes: tl.tensor,
    levels: tl.tensor,
    errors: tl.tensor,
    kept: tl.tensor,
    findings: tl.tensor,
    length: tl.tensor,
    tolerance: tl.tensor,
    SAMPLES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write a matrix's block mask, for the level before the first that fails, and then its density and its error."""
    matrix, lowest = tl.program_id(0).to(tl.int64), tl.arange(0, LEVELS)
    follow_predecessor(EARLY)
    chosen, error = 0, 0.0
    if tl.load(modes + matrix) != DENSE:
        sums, squares = tl.zeros([STEP, LEVELS], tl.float32), tl.zeros([STEP, LEVELS], tl.float32)
        for first in range(0, SAMPLES, STEP):
            x = read(errors, matrix, first + tl.arange(0, STEP), SAMPLES, LEVELS, LEVELS)
            sums, squares = sums + x, squares + x * x
        mean = tl.sum(sums, 0) / SAMPLES
        deviation = tl.sqrt(tl.abs(tl.sum(squares, 0) / SAMPLES - mean * mean) / SAMPLES)
        norm = tl.sum(tl.where(lowest == 0, mean, 0.0))
        allowed = tl.where(norm > _LEAST_NORM, _MARGIN * tolerance, -1.0)
        passes = tl.sqrt((mean + _DEVIATIONS * deviation) / norm) <= allowed
        chosen = tl.min(tl.where(passes | (lowest == 0), LEVELS, lowest)) - 1
        error = tl.sum(tl.where((lowest == chosen) & (lowest > 0), tl.sqrt(mean / norm), 0.0))
    size = tl.cdiv(length, BLOCK) * tl.cdiv(length, BLOCK)
    counts = tl.zeros([STEP * STEP], tl.int32)
    for first in range(0, size, STEP * STEP):
        at = first + tl.arange(0, STEP * STEP)
        keeps = (at < size) & (tl.load(levels + matrix * size + at, at < tl.where(chosen > 0, size, 0), 0) >= chosen)
        tl.store(kept + matrix * size + at, keeps, at < size)
        counts += keeps.to(tl.int32)
    tl.store(findings + 2 * matrix, 1 - (size - tl.sum(counts)).to(tl.float32) / size)
    tl.store(findings + 2 * matrix + 1, error)
