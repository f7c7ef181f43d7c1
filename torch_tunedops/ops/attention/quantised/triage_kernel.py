"""Sorts a call's matrices into those that 8 bits serve well and those that an exact kernel must compute.

A score's rounding error is proportional to the product of its query's and its key's scale, whatever made them large.
One sharp row can outweigh all the others in the output, so a matrix is judged by its largest scales.

fp8 also drops the weights that are far below the largest in their block. That shows only if the largest belongs to a
value that is far smaller than the others, as a sink's may be. Anything that is not finite fails one of the two tests.
"""

import triton
import triton.language as tl

from torch_tunedops.ops.launching import follow_predecessor

_MATRICES, _REPORTS = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def _read(reports: tl.tensor, owners: tl.tensor, valid: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Read some of the `count` reports of each owner."""
    columns = start + tl.arange(0, _REPORTS)[None, :]
    return tl.load(reports + owners[:, None] * count + columns, valid[:, None] & (columns < count), 0.0)


@triton.jit
def tuned_attention_triage(
    reports: tl.tensor,
    rounded: tl.tensor,
    exact: tl.tensor,
    matrices: tl.tensor,
    group: tl.tensor,
    runs: tl.tuple,
    coarsest: tl.tensor,
    FP8: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program writes both subsets: a count, and then the matrices' numbers in order.

    `runs` counts the reports on a matrix of queries, and on one of keys or values. `coarsest` limits the product.
    """
    of_keys = reports + matrices * runs[0]
    of_values = of_keys + matrices // group * runs[1]
    follow_predecessor(EARLY)
    count = 0
    for first in range(0, matrices, _MATRICES):
        own = first + tl.arange(0, _MATRICES)
        valid = own < matrices
        q = tl.zeros([_MATRICES, _REPORTS], tl.float32)
        k, v = q, q
        for start in tl.range(0, tl.maximum(runs[0], runs[1]), _REPORTS, num_stages=1):
            q = tl.maximum(q, _read(reports, own, valid, start, runs[0]))
            k = tl.maximum(k, _read(of_keys, own // group, valid, start, runs[1]))
            if FP8:
                v = tl.maximum(v, _read(of_values, own // group, valid, start, runs[1]))
        fine = valid & (tl.max(q, 1) * tl.max(k, 1) <= coarsest) & (tl.max(v, 1) == 0)
        so_far = count + tl.cumsum(fine.to(tl.int32), 0)
        tl.store(tl.where(fine, rounded + so_far, exact + own + 1 - so_far), own, valid)
        count = tl.max(so_far, 0)
    tl.store(rounded, count)
    tl.store(exact, matrices - count)
