"""Sorts a call's matrices into those that 8 bits serve well and those that an exact kernel must compute.

Rounding a query gives its score an error with a deviation of the query's scale times the key's norm over sqrt(12), and
rounding a key likewise, whatever made them large. One sharp row can outweigh all the others in the output, so a matrix
is judged by its largest scales and norms.

fp8 also drops the weights that are far below the largest in their block. That shows only if the largest belongs to a
value that is far smaller than the others, as a sink's may be. Anything that is not finite fails one of the two tests.
"""

import triton
import triton.language as tl

from torch_tunedops.ops.attention.portable import blocks
from torch_tunedops.ops.attention.quantised.quantise_kernel import REPORT, first_blocks
from torch_tunedops.primitives.pdl import follow_predecessor

_MATRICES, _REPORTS = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def _read(reports: tl.tensor, first: tl.tensor, count: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Read one number from some of each matrix's `count` reports."""
    columns = start + tl.arange(0, _REPORTS)[None, :]
    return tl.load(reports + (first[:, None] + columns) * REPORT, columns < count[:, None], 0.0)


@triton.jit
def _judge(
    reports: tl.tuple, first: tl.tuple, counts: tl.tuple, most: tl.tensor, most_variance: tl.tensor, FP8: tl.constexpr
) -> tl.tensor:
    """Say which matrices 8 bits serve well. `first` and `counts` are for their queries' reports, and their keys'."""
    of_queries, of_keys, of_values = reports
    v = tl.zeros([_MATRICES, _REPORTS], tl.float32)
    q_scale, q_norm, k_scale, k_norm = v, v, v, v
    for start in tl.range(0, most, _REPORTS, num_stages=1):
        q_scale = tl.maximum(q_scale, _read(of_queries, first[0], counts[0], start))
        q_norm = tl.maximum(q_norm, _read(of_queries + 1, first[0], counts[0], start))
        k_scale = tl.maximum(k_scale, _read(of_keys, first[1], counts[1], start))
        k_norm = tl.maximum(k_norm, _read(of_keys + 1, first[1], counts[1], start))
        if FP8:
            v = tl.maximum(v, _read(of_values, first[1], counts[1], start))
    by_query, by_key = tl.max(q_scale, 1) * tl.max(k_norm, 1), tl.max(k_scale, 1) * tl.max(q_norm, 1)
    return ((by_query * by_query + by_key * by_key) / 12 <= most_variance) & (tl.max(v, 1) == 0)


@triton.jit
def _list_tiles(
    subset: tl.tensor, listed: tl.tensor, place: tl.tuple, queries: tl.tuple, sizes: tl.tuple, rows: tl.tensor
) -> tl.tensor:
    """Append the tiles of some packed matrices to the `listed` ones, and return the new count.

    Sequences whose offsets are out of order may overlap, and have more tiles than there is room for.
    """
    room = sizes[1] * (sizes[2] // rows + sizes[0])
    first, counts = blocks.first_tile(place, queries[0], sizes, rows, True), tl.cdiv(queries[1], rows)
    before = listed + tl.cumsum(counts, 0) - counts
    for start in range(0, tl.max(counts, 0), _REPORTS):
        tiles = start + tl.arange(0, _REPORTS)[None, :]
        at = before[:, None] + tiles
        tl.store(subset + 1 + at, first[:, None] + tiles, (tiles < counts[:, None]) & (at < room))
    return tl.minimum(listed + tl.sum(counts, 0), room)


@triton.jit
def tuned_attention_triage(
    reports: tl.tensor,
    rounded: tl.tensor,
    exact: tl.tensor,
    q_starts: tl.tensor,
    k_starts: tl.tensor,
    sizes: tl.tuple,
    head_groups: tl.tuple,
    runs: tl.tuple,
    run_rows: tl.tensor,
    tile_rows: tl.tuple,
    most_variance: tl.tensor,
    FP8: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program writes both subsets, in order, as `blocks.within` reads them.

    `runs` counts all the reports on queries, and on keys or values. Each is on `run_rows` rows. `tile_rows` are the
    8-bit kernel's and the exact one's. A packed sequence without keys is in neither subset, and its output stays zero.
    """
    batches, heads, tokens, key_tokens = sizes
    by_tensor = (reports, reports + runs[0] * REPORT, reports + (runs[0] + runs[1]) * REPORT)
    follow_predecessor(EARLY)
    count, others = 0, 0
    for first in range(0, batches * heads, _MATRICES):
        own = first + tl.arange(0, _MATRICES)
        valid = own < batches * heads
        place = (0, tl.where(valid, own // heads, 0), own % heads)
        if q_starts is None:
            queries, keys = (0, tokens), (0, key_tokens)
        else:
            queries, keys = blocks.extent(q_starts, place[1], tokens), blocks.extent(k_starts, place[1], key_tokens)
            valid &= (queries[1] > 0) & (keys[1] > 0)
        before = first_blocks(place, (queries[0], keys[0]), sizes, head_groups[0], run_rows, q_starts is not None)
        counts = tl.where(valid, tl.cdiv(queries[1], run_rows), 0), tl.where(valid, tl.cdiv(keys[1], run_rows), 0)
        if q_starts is None:
            most = tl.cdiv(tl.maximum(tokens, key_tokens), run_rows)
            fine = valid & _judge(by_tensor, before, counts, most, most_variance, FP8)
            so_far = count + tl.cumsum(fine.to(tl.int32), 0)
            tl.store(tl.where(fine, rounded + so_far, exact + own + 1 - so_far), own, valid)
            count = tl.max(so_far, 0)
        else:
            fine = _judge(by_tensor, before, counts, tl.max(tl.maximum(counts[0], counts[1]), 0), most_variance, FP8)
            rows = tl.where(valid & fine, queries[1], 0), tl.where(valid & ~fine, queries[1], 0)
            count = _list_tiles(rounded, count, place, (queries[0], rows[0]), sizes, tile_rows[0])
            others = _list_tiles(exact, others, place, (queries[0], rows[1]), sizes, tile_rows[1])
    tl.store(rounded, count)
    tl.store(exact, batches * heads - count if q_starts is None else others)
