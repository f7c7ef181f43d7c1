"""Sorts each matrix's queries, and its keys with their values, so that the tokens of a block are alike.

Few blocks then hold a query's weight, and a block's mean is a fair stand-in for the rest. Two keys are as far apart as
their scores with some sampled queries, and two queries likewise. Sampled tokens serve as centres, and are put in an
order in which neighbours are alike. All tokens are then sorted by their nearest centre.

A `side` is 0 for the queries, 1 for the keys and 2 for the values.
"""

import triton
import triton.language as tl

from torch_tunedops._compat.triton import dot, narrow
from torch_tunedops.ops.attention.portable import blocks
from torch_tunedops.primitives.pdl import follow_predecessor

CENTRES = tl.constexpr(128)
DENSE, IN_ORDER, SORTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""A matrix's modes. In the first, which is for keys like noise, nothing is tried."""
_ROWS = tl.constexpr(64)


@triton.jit
def _spread_rows(length: tl.tensor) -> tl.tensor:
    """Take one row from each of `CENTRES` equal parts. A fixed step might meet the same column of every frame."""
    index = tl.arange(0, CENTRES).to(tl.int64)
    return ((index * length + (index * 40503 & 65535) * length // 65536) // CENTRES).to(tl.int32)


@triton.jit
def _source(tensors: tl.tuple, strides: tl.tuple, side: tl.tensor, matrix: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """Return the address of a matrix of the call's own tensors, and its rows' stride."""
    place = (0, matrix // heads, matrix % heads)
    first, step = blocks.matrix(tensors[0], strides[0], place, 1, 0), strides[0][3]
    for i in tl.static_range(1, len(tensors)):
        first = tl.where(side == i, blocks.matrix(tensors[i], strides[i], place, 1, 0), first)
        step = tl.where(side == i, strides[i][3], step)
    return first, step


@triton.jit
def _read(source: tl.tuple, rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return blocks.load(source[0] + rows * source[1], valid, 1, 0, WIDTH, DIM)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return dot(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32))


@triton.jit
def _arrange(gram: tl.tensor) -> tl.tensor:
    """Give each centre a place: halve them along their principal direction, then halve each half, and so on."""
    index = tl.arange(0, CENTRES)
    group, size = tl.zeros([CENTRES], tl.int32), CENTRES + 0
    while size > 1:
        together = group[:, None] == group[None, :]
        means = tl.sum(tl.where(together, gram, 0.0), 1) / size
        spread = tl.where(together, gram - means[None, :], 0.0)
        spread = tl.where(together, spread - tl.sum(spread, 1)[:, None] / size, 0.0)
        along = tl.sum(tl.where(index[:, None] == index[None, :], spread, 0.0), 1)
        for _ in range(3):  # Power iteration.
            along = tl.sum(spread * along[None, :], 1)
        tied = (along[None, :] == along[:, None]) & (index[None, :] < index[:, None])
        rank = tl.sum((together & ((along[None, :] < along[:, None]) | tied)).to(tl.int32), 1)
        size //= 2
        group = 2 * group + (rank >= size).to(tl.int32)
    return group


@triton.jit
def tuned_attention_find_centres(
    q: tl.tensor,
    k: tl.tensor,
    directions: tl.tensor,
    biases: tl.tensor,
    places: tl.tensor,
    modes: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    heads: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token's nearest centre is that with the largest `token @ direction + bias`. A program takes one side."""
    dtype: tl.constexpr = q.dtype.element_ty
    matrix, side, index = tl.program_id(0) // 2, tl.program_id(0) % 2, tl.arange(0, CENTRES)
    own, rows = _source((q, k), (q_strides, k_strides), side, matrix, heads), _spread_rows(length)
    follow_predecessor(EARLY)
    others = _read(_source((q, k), (q_strides, k_strides), 1 - side, matrix, heads), rows, None, WIDTH, DIM)
    others = others.to(tl.float32)
    others -= tl.where(side == 0, tl.sum(others, 0) / CENTRES, 0.0)[None, :]  # The keys' mean changes no weight.
    others = narrow(others / tl.max(tl.abs(others)), dtype)
    x = _read(own, rows, None, WIDTH, DIM).to(tl.float32)
    mean = tl.sum(x, 0)[None, :] / CENTRES
    size = tl.max(tl.abs(x - mean))
    steps = narrow((_read(own, (rows + 1) % length, None, WIDTH, DIM).to(tl.float32) - x) / size, dtype)
    moves = product(steps, others.T)
    to_next = tl.sum(moves * moves)
    centres = narrow((x - mean) / size, dtype)
    direction = narrow(product(narrow(product(centres, others.T), dtype), others), dtype)
    gram, diagonal = product(centres, direction.T), index[:, None] == index[None, :]
    squares = tl.sum(tl.where(diagonal, gram, 0.0), 1)

    at = tl.program_id(0).to(tl.int64) * CENTRES + index
    blocks.store(directions + at * WIDTH, index >= 0, direction.to(tl.float32), 0, WIDTH)
    tl.store(biases + at, -tl.sum(mean * direction.to(tl.float32), 1) - size * squares / 2)
    # These are sums of squared distances. If one is NaN, the matrix stays dense.
    to_mean = tl.sum(squares)
    to_nearest = tl.sum(tl.min(tl.where(diagonal, float("inf"), squares[:, None] + squares[None, :] - 2 * gram), 1))
    mode = tl.where(to_next < to_mean, IN_ORDER, DENSE)
    tl.store(modes + matrix, tl.where((to_nearest < to_mean) & (to_nearest < 2 * to_next), SORTED, mode), side == 1)
    if to_nearest < to_mean:
        index = _arrange(gram / tl.max(squares))
    tl.store(places + at, index)


@triton.jit
def _chunk(length: tl.tensor, CHUNKS: tl.constexpr) -> tl.tuple:
    size = tl.cdiv(length, CHUNKS * _ROWS) * _ROWS
    start = tl.program_id(0) % CHUNKS * size
    return start, tl.minimum(start + size, length)


@triton.jit
def tuned_attention_label_tokens(
    q: tl.tensor,
    k: tl.tensor,
    directions: tl.tensor,
    biases: tl.tensor,
    places: tl.tensor,
    modes: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    heads: tl.tensor,
    length: tl.tensor,
    CHUNKS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A label is the place of a token's centre, plus `CENTRES` for each token of that centre before it in its chunk."""
    owner, index, offsets = tl.program_id(0) // CHUNKS, tl.arange(0, CENTRES), tl.arange(0, _ROWS)
    follow_predecessor(EARLY)
    if tl.load(modes + owner // 2) != SORTED:
        return
    source = _source((q, k), (q_strides, k_strides), owner % 2, owner // 2, heads)
    at = owner.to(tl.int64) * CENTRES + index
    direction = blocks.load(directions + at * WIDTH, None, 1, 0, WIDTH, WIDTH)
    bias, place = tl.load(biases + at)[None, :], tl.load(places + at)[None, :]
    earlier, count = (offsets[None, :] < offsets[:, None]).to(tl.float16), tl.zeros([CENTRES], tl.float32)
    start, end = _chunk(length, CHUNKS)
    for first in range(start, end, _ROWS):
        rows = first + offsets
        nearness = product(_read(source, rows, rows < end, WIDTH, DIM), direction.T) + bias
        label = tl.min(tl.where(nearness == tl.max(nearness, 1)[:, None], place, CENTRES - 1), 1)
        member = tl.where(rows < end, label, -1)[:, None] == index[None, :]
        rank = tl.sum(tl.where(member, product(earlier, member.to(tl.float16)) + count[None, :], 0.0), 1)
        tl.store(labels + owner.to(tl.int64) * length + rows, rank.to(tl.int32) * CENTRES + label, rows < end)
        count += tl.sum(member.to(tl.float32), 0)
    tl.store(counts + tl.program_id(0).to(tl.int64) * CENTRES + index, count.to(tl.int32))


@triton.jit
def tuned_attention_sort_tokens(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    modes: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    origins: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    matrices: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    CHUNKS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A stable counting sort into `tokens`, which is (side, matrix, length, dim). `origins` undoes the queries'."""
    own = tl.program_id(0) // CHUNKS
    side, matrix, chunks = own // matrices, own % matrices, tl.arange(0, CHUNKS)[:, None]
    source = _source((q, k, v), (q_strides, k_strides, v_strides), side, matrix, heads)
    owner = (2 * matrix + tl.minimum(side, 1)).to(tl.int64)
    follow_predecessor(EARLY)
    moves = tl.load(modes + matrix) == SORTED
    count = tl.load(counts + (owner * CHUNKS + chunks) * CENTRES + tl.arange(0, CENTRES)[None, :])
    starts = tl.cumsum(tl.sum(count, 0), 0) - tl.sum(tl.where(chunks < tl.program_id(0) % CHUNKS, 0, count), 0)
    start, end = _chunk(length, CHUNKS)
    for first in range(start, end, _ROWS):
        rows = first + tl.arange(0, _ROWS)
        label = tl.load(labels + owner * length + rows, rows < tl.where(moves, end, 0), 0)
        targets = own.to(tl.int64) * length + tl.where(
            moves, tl.gather(starts, label % CENTRES, 0) + label // CENTRES, rows
        )
        columns = tl.arange(0, WIDTH)[None, :]
        x = _read(source, rows, rows < end, WIDTH, DIM)
        tl.store(tokens + targets[:, None] * DIM + columns, x, (rows < end)[:, None] & (columns < DIM))
        tl.store(origins + targets, rows, rows < tl.where(side == 0, end, 0))
