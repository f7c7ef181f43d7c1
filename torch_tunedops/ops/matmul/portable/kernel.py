"""The kernel, and a second one that adds up the parts of a product that was split along K."""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tunedops._compat.triton import dot
from torch_tunedops.ops.matmul.addressing import addresses, stride
from torch_tunedops.ops.matmul.epilogue import finish, subtiles
from torch_tunedops.ops.matmul.tiles import locate


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The tensor cores would cut the low bits off, which shrinks every product and doubles cuBLAS's error."""
    bits = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, acc: tl.tensor, FAST_SUMS: tl.constexpr) -> tl.tensor:
    """`FAST_SUMS` allows TF32 for float32, and for e4m3 leaves the running sum to the matrix units."""
    if a.dtype == tl.int8:
        return tl.dot(a, b, acc, out_dtype=tl.int32)
    elif a.dtype == tl.float8e4nv and not FAST_SUMS:
        return acc + tl.dot(a, b, max_num_imprecise_acc=a.shape[1])  # With no limit, Triton may fold the sum back in.
    elif a.dtype != tl.float32:
        return dot(a, b, acc)
    elif FAST_SUMS:
        return tl.dot(round_to_tf32(a), round_to_tf32(b), acc, input_precision="tf32")
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, HALVES: tl.constexpr, INTEGERS: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros([ROWS, COLUMNS], tl.int32 if INTEGERS else tl.float32)
    return (zeros, zeros) if HALVES == 2 else (zeros,)


@triton.jit
def _block(
    descriptor: tl.tensor, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    shape: tl.constexpr = descriptor.block_shape[2], descriptor.block_shape[3]
    if TRANSPOSED:
        return descriptor.load([matrix, 0, column, row]).reshape(shape).T
    else:
        return descriptor.load([matrix, 0, row, column]).reshape(shape)


@triton.jit
def _sum_by_descriptor(
    a: tl.tuple,
    b: tl.tuple,
    acc: tl.tuple,
    at: tl.tuple,
    sizes: tl.tuple,
    span: tl.tuple,
    DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    FAST_SUMS: tl.constexpr,
) -> tl.tuple:
    a_matrix, b_matrix = tl.where(a[1][1] == 0, 0, at[0]), tl.where(b[1][1] == 0, 0, at[0])
    for depth in range(0, span[1], DEPTH):
        left = _block(a[0], a_matrix, at[1], span[0] + depth, A_TRANSPOSED)
        sums: tl.tuple = ()
        for half in tl.static_range(len(acc)):
            right = _block(b[0], b_matrix, span[0] + depth, half * sizes[2] + at[2], B_TRANSPOSED)
            sums = sums + (_multiply(left, right, acc[half], FAST_SUMS),)
        acc = sums
    return acc


@triton.jit
def _sum_by_pointer(
    a: tl.tuple,
    b: tl.tuple,
    acc: tl.tuple,
    at: tl.tuple,
    sizes: tl.tuple,
    span: tl.tuple,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    FAST_SUMS: tl.constexpr,
) -> tl.tuple:
    """Both halves of a gated activation go through one product, which takes far fewer registers than two."""
    batch, m, n = sizes
    WIDTH: tl.constexpr = acc[0].shape[1]
    rows, index = at[1] + tl.arange(0, acc[0].shape[0])[:, None], tl.arange(0, len(acc) * WIDTH)[None, :]
    inside, columns = at[2] + index % WIDTH < n, at[2] + index % WIDTH + index // WIDTH * n
    across, down = span[0] + tl.arange(0, DEPTH)[None, :], span[0] + tl.arange(0, DEPTH)[:, None]
    lefts = addresses(a, at[0], batch, across, rows) if A_TRANSPOSED else addresses(a, at[0], batch, rows, across)
    rights = addresses(b, at[0], batch, columns, down) if B_TRANSPOSED else addresses(b, at[0], batch, down, columns)
    total = tl.zeros([acc[0].shape[0], len(acc) * WIDTH], acc[0].dtype)
    for depth in range(0, span[1], DEPTH):
        left = tl.load(lefts, (rows < m) & (across < k - depth), 0.0)
        total = _multiply(left, tl.load(rights, (down < k - depth) & inside, 0.0), total, FAST_SUMS)
        lefts += DEPTH * stride(a[1], A_TRANSPOSED)
        rights += DEPTH * stride(b[1], not B_TRANSPOSED)
    return subtiles(total, len(acc))


@triton.jit
def _part(partial: tl.tensor, part: tl.tensor, at: tl.tuple, sizes: tl.tuple, like: tl.tensor) -> tl.tuple:
    """Return a tile's addresses in one of the (m, n) matrices of partial sums, and which of them exist."""
    _batch, m, n = sizes
    rows, columns = at[1] + tl.arange(0, like.shape[0])[:, None], at[2] + tl.arange(0, like.shape[1])[None, :]
    return partial + (part.to(tl.int64) * m + rows) * n + columns, (rows < m) & (columns < n)


@triton.jit
def tuned_matmul_portable(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    out_scale: tl.tensor,
    partial: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    bias_strides: tl.tuple,
    gate_strides: tl.tuple,
    residual_strides: tl.tuple,
    scale_steps: tl.tuple,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    walk: tl.tuple,
    work: tl.tuple,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    FAST_MATH: tl.constexpr,
    FLOAT16: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    FAST_SUMS: tl.constexpr,
    INTEGERS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    SUBTILES: tl.constexpr,
    SAVED_SUBTILES: tl.constexpr,
) -> None:
    """`work` is the number of tiles, the parts into which K is split, and the steps of `DEPTH` in each part."""
    tiles, splits, steps = work
    # With two accumulators in a flattened loop, ptxas waits for every product.
    FLATTEN: tl.constexpr = PERSISTENT and HALVES == 1
    # A flat grid's loop has one trip, and the compiler removes it.
    for trip in tl.range(
        0, tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1, flatten=FLATTEN
    ):
        part, row, column = locate(tl.program_id(0) + trip * tl.num_programs(0), walk)
        matrix, first = (part, 0) if partial is None else (part // splits, part % splits * steps * DEPTH)
        at, sizes, span = (matrix, row * ROWS, column * COLUMNS), (batch, m, n), (first, steps * DEPTH)
        acc = _zeros(ROWS, COLUMNS, HALVES, INTEGERS)
        if isinstance(a, tl.tensor):
            acc = _sum_by_pointer(
                (a, a_strides), (b, b_strides), acc, at, sizes, span, k, DEPTH, A_TRANSPOSED, B_TRANSPOSED, FAST_SUMS
            )
        else:
            acc = _sum_by_descriptor(
                (a, a_strides), (b, b_strides), acc, at, sizes, span, DEPTH, A_TRANSPOSED, B_TRANSPOSED, FAST_SUMS
            )
        if partial is None:
            terms = (bias, bias_strides), (gate, gate_strides), (residual, residual_strides)
            scales = a_scale, b_scale, out_scale, scale_steps
            finish(acc, at, sizes, out, saved, *terms, scales, ACTIVATION, FAST_MATH, FLOAT16, SUBTILES, SAVED_SUBTILES)
        else:
            for half in tl.static_range(HALVES):
                pointers, inside = _part(partial, part * HALVES + half, at, sizes, acc[half])
                tl.store(pointers, acc[half].to(tl.float32), inside)


@triton.jit
def tuned_matmul_add_parts(
    partial: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    out_scale: tl.tensor,
    bias_strides: tl.tuple,
    gate_strides: tl.tuple,
    residual_strides: tl.tuple,
    scale_steps: tl.tuple,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    walk: tl.tuple,
    splits: tl.tensor,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    FAST_MATH: tl.constexpr,
    FLOAT16: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds in a fixed order. Atomic additions would save this launch, but no two runs would agree."""
    matrix, row, column = locate(tl.program_id(0), walk)
    at, sizes = (matrix, row * ROWS, column * COLUMNS), (batch, m, n)
    acc: tl.tuple = ()
    for half in tl.static_range(HALVES):
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for split in tl.range(splits, loop_unroll_factor=4):
            pointers, inside = _part(partial, (matrix * splits + split) * HALVES + half, at, sizes, total)
            total += tl.load(pointers, inside, 0.0)
        acc = acc + (total,)
    terms = (bias, bias_strides), (gate, gate_strides), (residual, residual_strides)
    scales = a_scale, b_scale, out_scale, scale_steps
    finish(acc, at, sizes, out, saved, *terms, scales, ACTIVATION, FAST_MATH, FLOAT16)
