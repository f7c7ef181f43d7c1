"""Sorts a call's matrices into those that 8 bits serve well and those that an exact kernel must compute.

Rounding a query gives its score an error with a deviation of the query's scale times the key's norm over sqrt(12), and
rounding a key likewise, whatever made them large. One sharp row can outweigh all the others in the output, so a matrix
is judged by its largest scales and norms.

fp8 also drops the weights that are far below the largest in their block. That shows only if the largest belongs to a
value that is far smaller than the others, as a sink's may be. Anything that is not finite fails one of the two tests.
"""

import triton
import triton.language as tl

from torch_tunedops.ops.attention.quantised.quantise_kernel import REPORT
from torch_tunedops.ops.launching import follow_predecessor

_MATRICES, _REPORTS = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def _read(reports: tl.tensor, owners: tl.tensor, valid: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Read one number from some of the `count` reports of each owner."""
    columns = start + tl.arange(0, _REPORTS)[None, :]
    return tl.load(reports + (owners[:, None] * count + columns) * REPORT, valid[:, None] & (columns < count), 0.0)


@triton.jit
def tuned_attention_triage(
    reports: tl.tensor,
    rounded: tl.tensor,
    exact: tl.tensor,
    matrices: tl.tensor,
    group: tl.tensor,
    runs: tl.tuple,
    most_variance: tl.tensor,
    FP8: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program writes both subsets: a count, and then the matrices' numbers in order.

    `runs` counts the reports on a matrix of queries, and on one of keys or values.
    """
    of_keys = reports + matrices * runs[0] * REPORT
    of_values = of_keys + matrices // group * runs[1] * REPORT
    follow_predecessor(EARLY)
    count = 0
    for first in range(0, matrices, _MATRICES):
        own = first + tl.arange(0, _MATRICES)
        valid = own < matrices
        v = tl.zeros([_MATRICES, _REPORTS], tl.float32)
        q_scale, q_norm, k_scale, k_norm = v, v, v, v
        for start in tl.range(0, tl.maximum(runs[0], runs[1]), _REPORTS, num_stages=1):
            q_scale = tl.maximum(q_scale, _read(reports, own, valid, start, runs[0]))
            q_norm = tl.maximum(q_norm, _read(reports + 1, own, valid, start, runs[0]))
            k_scale = tl.maximum(k_scale, _read(of_keys, own // group, valid, start, runs[1]))
            k_norm = tl.maximum(k_norm, _read(of_keys + 1, own // group, valid, start, runs[1]))
            if FP8:
                v = tl.maximum(v, _read(of_values, own // group, valid, start, runs[1]))
        by_query, by_key = tl.max(q_scale, 1) * tl.max(k_norm, 1), tl.max(k_scale, 1) * tl.max(q_norm, 1)
        fine = valid & ((by_query * by_query + by_key * by_key) / 12 <= most_variance) & (tl.max(v, 1) == 0)
        so_far = count + tl.cumsum(fine.to(tl.int32), 0)
        tl.store(tl.where(fine, rounded + so_far, exact + own + 1 - so_far), own, valid)
        count = tl.max(so_far, 0)
    tl.store(rounded, count)
    tl.store(exact, matrices - count)
