"""Rotate the heads of a few tokens, which share their cosines and sines.

A row is handled as two tiles: the first and the second element of each pair.
"""

# Triton has no lists, so tuples grow by one item at a time.
# mypy: disable-error-code="assignment, misc, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops.ops.vector.addressing import load, place_of, split_index, store
from torch_tunedops.primitives.pdl import follow_predecessor


@triton.jit
def tuned_rope(
    out: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    out_strides: tl.tuple,
    x_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    weight_strides: tl.tuple,
    out_step: tl.tensor,
    x_step: tl.tensor,
    cos_step: tl.tensor,
    sin_step: tl.tensor,
    weight_step: tl.tensor,
    runs: tl.tuple,
    tiles: tl.tuple,
    heads: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The middle dim is the heads. A program takes `HEADS` of them at once, and then the rest if `ALL_HEADS`.

    With no `sin`, `cos` holds the four entries of each pair's matrix, row by row.
    """
    follow_predecessor(EARLY)
    outer, run, tile = split_index(tl.program_id(0), runs, tiles)
    place = place_of(outer, run * HEADS, tile, count, ROWS)

    loaded = _load_heads(x, x_strides, x_step, place, heads, PAIRS, BLOCK, INTERLEAVED, HEADS)
    # The four entries of each pair's matrix, into which the norm's weight is folded once for all heads.
    if sin is None:
        a, b, c, d = _load_matrices(cos, cos_strides, cos_step, place, PAIRS, BLOCK)
    else:
        cosines = _load_table(cos, cos_strides, cos_step, place, PAIRS, BLOCK, INTERLEAVED, HALF_TABLES)
        sines = _load_table(sin, sin_strides, sin_step, place, PAIRS, BLOCK, INTERLEAVED, HALF_TABLES)
        a, b, c, d = cosines[0], -sines[0], sines[1], cosines[1]
    if weight is not None:
        weights = _load_pairs(weight, weight_strides, weight_step, place, PAIRS, BLOCK, INTERLEAVED)
        a, b, c, d = a * weights[0], b * weights[1], c * weights[0], d * weights[1]
    _rotate(out, out_strides, out_step, place, heads, loaded, (a, b, c, d), eps, PAIRS, INTERLEAVED)

    if ALL_HEADS:
        for head in range(HEADS, heads, HEADS):
            here = (outer, head, place[2], place[3])
            more = _load_heads(x, x_strides, x_step, here, heads, PAIRS, BLOCK, INTERLEAVED, HEADS)
            _rotate(out, out_strides, out_step, here, heads, more, (a, b, c, d), eps, PAIRS, INTERLEAVED)


@triton.jit
def _further(place: tl.tuple, offset: tl.constexpr, heads: tl.tensor) -> tl.tuple:
    head = place[1] + offset
    return place[0], head, place[2], place[3] & (tl.zeros_like(place[2]) + head < heads)


@triton.jit
def _load_heads(
    base: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    heads: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tuple:
    loaded = ()
    for i in tl.static_range(HEADS):
        loaded = loaded + (_load_pairs(base, strides, step, _further(place, i, heads), PAIRS, BLOCK, INTERLEAVED),)
    return loaded


@triton.jit
def _rotate(
    out: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    heads: tl.tensor,
    loaded: tl.tuple,
    matrix: tl.tuple,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Write the `loaded` heads, normalised if there is an `eps`."""
    for i in tl.static_range(len(loaded)):
        first, second = loaded[i]
        new_first, new_second = first * matrix[0] + second * matrix[1], first * matrix[2] + second * matrix[3]
        if eps is not None:
            squares = tl.sum(first * first + second * second, 1, keep_dims=True)
            scale = tl.rsqrt(squares * (0.5 / PAIRS) + eps)
            new_first, new_second = new_first * scale, new_second * scale
        _store_pairs(out, strides, step, _further(place, i, heads), new_first, new_second, PAIRS, INTERLEAVED)


@triton.jit
def _load_matrices(
    base: tl.tensor, strides: tl.tuple, step: tl.tensor, place: tl.tuple, PAIRS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    left, right = _load_pairs(base, strides, step, place, 2 * PAIRS, 2 * BLOCK, True)
    a, c = tl.split(tl.reshape(left, (left.shape[0], BLOCK, 2)))
    b, d = tl.split(tl.reshape(right, (right.shape[0], BLOCK, 2)))
    return a, b, c, d


@triton.jit
def _load_table(
    base: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tuple:
    if HALF:
        values = load(base, strides, step, place, tl.arange(0, BLOCK)[None, :], PAIRS)
        return values, values
    else:
        return _load_pairs(base, strides, step, place, PAIRS, BLOCK, INTERLEAVED)


@triton.jit
def _load_pairs(
    base: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    if INTERLEAVED:
        values = load(base, strides, step, place, tl.arange(0, 2 * BLOCK)[None, :], 2 * PAIRS)
        return tl.split(tl.reshape(values, (values.shape[0], BLOCK, 2)))
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        first = load(base, strides, step, place, columns, PAIRS)
        return first, load(base, strides, step, place, columns + PAIRS, 2 * PAIRS)


@triton.jit
def _store_pairs(
    base: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    place: tl.tuple,
    first: tl.tensor,
    second: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = first.shape[1]
    if INTERLEAVED:
        values = tl.reshape(tl.join(first, second), (first.shape[0], 2 * BLOCK))
        store(base, strides, step, place, tl.arange(0, 2 * BLOCK)[None, :], 2 * PAIRS, values)
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        store(base, strides, step, place, columns, PAIRS, first)
        store(base, strides, step, place, columns + PAIRS, 2 * PAIRS, second)
