"""What the plain Triton kernels do with a finished tile: bias, activation, gate, residual, and the stores.

`at` is a tile's place: the number of its matrix, its first row and its first column. `sizes` is (batch, m, n).
`scales` has those of 8-bit rows, columns and results, and then the steps of the first two. Any may be None.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops._compat.triton import narrow
from torch_tunedops.ops.matmul.addressing import addresses
from torch_tunedops.primitives.activations import activate


@triton.jit
def finish(
    halves: tl.tuple,
    at: tl.tuple,
    sizes: tl.tuple,
    out: tl.tensor,
    saved: tl.tensor,
    bias: tl.tuple,
    gate: tl.tuple,
    residual: tl.tuple,
    scales: tl.tuple,
    ACTIVATION: tl.constexpr,
    FAST_MATH: tl.constexpr,
    FLOAT16: tl.constexpr,
    SUBTILES: tl.constexpr = 1,
    SAVED_SUBTILES: tl.constexpr = 1,
) -> None:
    """Write a tile, given its sums: two sets of them for a gated activation.

    Each store goes a subtile at a time, which takes less shared memory than the whole tile would.
    """
    biased: tl.tuple = ()
    for half in tl.static_range(len(halves)):
        x = halves[half].to(tl.float32)
        columns = at[2] + tl.arange(0, x.shape[1])[None, :]
        if scales[0] is not None:
            x *= tl.load(scales[1] + (half * sizes[2] + columns) * scales[3][1], columns < sizes[2], 0.0)
            x *= row_scales(scales[0], scales[3][0], at, sizes, tl.arange(0, x.shape[0]))[:, None]
        if bias[0] is not None:
            x += tl.load(addresses(bias, 0, 1, 0, half * sizes[2] + columns), columns < sizes[2], 0.0).to(tl.float32)
        if FLOAT16:  # The pre-activation has the range that cuBLAS and the Hopper kernel give it.
            x = x.to(tl.float16).to(tl.float32)
        if saved is not None:
            pieces = subtiles(x, SAVED_SUBTILES)
            for i in tl.static_range(SAVED_SUBTILES):
                _store(saved, pieces[i], (at[0], at[1], at[2] + i * pieces[i].shape[1]), sizes, half, len(halves))
        biased = biased + (subtiles(x, SUBTILES),)

    for i in tl.static_range(SUBTILES):
        y = activate(biased[len(halves) - 1][i], ACTIVATION, FAST_MATH)
        place = (at[0], at[1], at[2] + i * y.shape[1])
        if len(halves) == 2:
            y *= biased[0][i]
        if gate[0] is not None:
            y *= _load(gate, place, sizes, y.shape[0], y.shape[1])
        if residual[0] is not None:
            y += _load(residual, place, sizes, y.shape[0], y.shape[1])
        if scales[2] is not None:
            y *= (1 / row_scales(scales[2], 1, at, sizes, tl.arange(0, y.shape[0])))[:, None]
        _store(out, y, place, sizes, 0, 1)


@triton.jit
def row_scales(scales: tl.tensor, step: tl.tensor, at: tl.tuple, sizes: tl.tuple, rows: tl.tensor) -> tl.tensor:
    return tl.load(scales + (at[0] * sizes[1] + at[1] + rows) * step, at[1] + rows < sizes[1], 1.0)


@triton.jit
def subtiles(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Cut a tile into a power of two of strips, from left to right."""
    if COUNT == 1:
        return (x,)
    else:
        left, right = x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]).split()
        return subtiles(left, COUNT // 2) + subtiles(right, COUNT // 2)


@triton.jit
def _load(operand: tl.tuple, at: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    batch, m, n = sizes
    rows, columns = at[1] + tl.arange(0, ROWS)[:, None], at[2] + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < m) & (columns < n) if len(operand[1]) > 2 else columns < n
    return tl.load(addresses(operand, at[0], batch, rows, columns), inside, 0.0).to(tl.float32)


@triton.jit
def _store(
    target: tl.tensor, x: tl.tensor, at: tl.tuple, sizes: tl.tuple, HALF: tl.constexpr, HALVES: tl.constexpr
) -> None:
    _batch, m, n = sizes
    if isinstance(target, tl.tensor):
        rows, columns = at[1] + tl.arange(0, x.shape[0])[:, None], at[2] + tl.arange(0, x.shape[1])[None, :]
        pointers = target + ((at[0] * m + rows).to(tl.int64) * HALVES + HALF) * n + columns
        tl.store(pointers, narrow(x, target.dtype.element_ty), (rows < m) & (columns < n))
    else:
        target.store([at[0], HALF, at[1], at[2]], narrow(x, target.dtype).reshape([1, 1, x.shape[0], x.shape[1]]))
