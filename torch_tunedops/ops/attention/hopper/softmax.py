"""The softmax of one warpgroup's 64 rows, a block of keys at a time, in the accumulator's register layout.

A row's exponentials are `exp2(score * scale - reference)`. Any reference gives the same softmax as long as nothing
overflows and the largest term does not underflow, so it need not follow the running maximum.

In both dtypes a lazy step may pass the maximum by a factor of 2**16. bf16's values have the range of the float32 sums,
so a weight above 1 could overflow those. Its reference therefore starts that far above the maximum. Any further, and
the smallest values would underflow.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

NO_KEY_YET = gl.constexpr(-(2.0**126))
"""The first reference. It is finite, so that a row of -inf gives zeros and not NaN."""


@gluon.constexpr_function
def headroom(dtype: gl.dtype) -> float:
    """How far the reference starts above the maximum."""
    return 16.0 if dtype == gl.bfloat16 else 0.0


@gluon.jit
def scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def by_thread(x: gl.tensor) -> gl.tensor:
    """Dim 2 of the result counts the four threads that share a row."""
    return x.reshape([x.shape[0], x.shape[1] // 8, 4, 2])


@gluon.jit
def _unbind(x: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    if x.shape[1] == 1:
        return (gl.convert_layout(x.reshape([x.shape[0], 4]), layout, assert_trivial=True),)
    else:
        first, second = x.reshape([x.shape[0], 2, x.shape[1] // 2, 4]).permute((0, 2, 3, 1)).split()
        return _unbind(first, layout) + _unbind(second, layout)


@gluon.jit
def _fold(x: gl.tensor, combine: gl.constexpr) -> gl.tensor:
    """Reduce dim 1 of (rows, n, 4 threads) in one chain. Triton 3.8 would make a tree, which ptxas schedules worse."""
    parts = _unbind(x, gl.SliceLayout(1, x.type.layout))
    result = parts[0]
    for i in gl.static_range(1, len(parts)):
        result = combine(result, parts[i])
    return result


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def thread_sums(e: gl.tensor) -> gl.tensor:
    """Each of four threads' share of a row's sum. They are only added up at the end of the tile."""
    return _fold(gl.sum(by_thread(e), 3), _add)


@gluon.jit
def _integer_maximum(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Opaque to LLVM, which would regroup the chain that ptxas fuses in threes."""
    return gl.inline_asm_elementwise("max.s32 $0, $1, $2;", "=r,r,r", [a, b], a.dtype, is_pure=True, pack=1)


@gluon.jit
def thread_tops(s: gl.tensor) -> gl.tensor:
    """Each of four threads' largest score in a row, with their bits compared as integers."""
    return _fold(by_thread(s).permute((0, 1, 3, 2)).reshape([s.shape[0], s.shape[1] // 4, 4]), _integer_maximum)


@gluon.jit
def follow_maximum(
    s: gl.tensor, reference: gl.tensor, positive: gl.tensor, scales: gl.tuple, dtype: gl.constexpr
) -> gl.tuple:
    """Raise the reference to this block's maximum. Returns the exponentials, it, and a factor for earlier terms.

    `positive` promises that no row's maximum is negative.
    """
    scale, exact_scale = scales
    if positive:
        # Negative scores cannot matter, and the rest order as integers, whose maximum takes three inputs at a time.
        top = gl.reduce(thread_tops(s), 1, _integer_maximum)
        top = gl.convert_layout(top, gl.SliceLayout(1, s.type.layout), assert_trivial=True)
    else:
        top = gl.max(s, 1)
    # Past 2**24 the product's rounding error could overflow the exponential. Neighbouring fp32 scores are then a
    # factor of two apart in weight anyway, so such rows use the next power of two, whose products are exact.
    huge = gl.abs(top * scale + headroom(dtype)) > 2.0**24
    raised = gl.maximum(reference, top * gl.where(huge, exact_scale, scale) + headroom(dtype))
    row_scale = gl.where(gl.abs(raised) > 2.0**24, exact_scale, scale)
    return gl.exp2(s * row_scale[:, None] - raised[:, None]), raised, gl.exp2(reference - raised)


@gluon.jit
def true_reference(reference: gl.tensor, scales: gl.tuple, dtype: gl.constexpr) -> gl.tensor:
    """Undo the power of two by which `follow_maximum` scales a huge score."""
    rescaled = (reference - headroom(dtype)) / scales[1] * scales[0] + headroom(dtype)
    return gl.where(gl.abs(reference) > 2.0**24, rescaled, reference)


@gluon.jit
def thread_maximum(x: gl.tensor) -> gl.tensor:
    """The larger of each thread's two rows."""
    return gl.max(x.reshape([4, 2, 8, 4]), 1)


@gluon.jit
def overflowed(sums: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """For each thread, whether its exponentials are too large."""
    return thread_maximum(sums) > (65504.0 if dtype == gl.float16 else 1.0)


@gluon.jit
def negative(reference: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """For each thread, whether either of its rows has seen only negative scores."""
    return gl.min(reference.reshape([4, 2, 8]), 1) < headroom(dtype)


@gluon.jit
def wild(reference: gl.tensor, sums: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """For each thread, whether its rows' scores are so large that lazy steps would soon overflow.

    No sum is negative. They are read so that the vote on this flag has to wait for the exponentials.
    """
    size = gl.maximum(scale_rows(gl.full_like(sums, 1.0), gl.abs(reference - headroom(dtype))), -sums)
    return thread_maximum(size) > 29.0
