"""A warpgroup's finished rows: how they are held in registers, and how a subtile of them is written out.

`terms` holds the output, the saved pre-activation and the residual, each as its descriptor and buffers, then the bias
and the gate, each as its pointer and strides, and the pointer for partial sums. The next is for 8-bit factors: their
scales and steps, their bias, and the scales of an 8-bit result. The last has the scales and steps instead, if they are
applied before the sums are held. A missing one is an empty tuple.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from torch_tunedops.ops.matmul.addressing import addresses
from torch_tunedops.ops.matmul.epilogue import row_scales, subtiles
from torch_tunedops.ops.matmul.hopper.pipeline import ROWS, matrix, tma_load, tma_store
from torch_tunedops.primitives.activations import activate
from torch_tunedops.primitives.warpgroups import accumulator_layout, pack, unpack


@gluon.jit
def _one_each(COUNT: gl.constexpr) -> gl.tensor:
    """Index a vector so that a thread loads one element at a time, which it need not wait for until `spread`."""
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def spread(vector: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(0, accumulator_layout(vector.shape[0])))[None, :]


@gluon.jit
def request_bias(
    bias: gl.tuple, column: gl.tensor, n: gl.tensor, COLUMNS: gl.constexpr, HALVES: gl.constexpr
) -> gl.tensor:
    halves, columns = _one_each(COLUMNS) // (COLUMNS // HALVES), column + _one_each(COLUMNS) % (COLUMNS // HALVES)
    return gl.load(addresses(bias, 0, 1, 0, halves * n + columns), columns < n)


@gluon.jit
def request_scales(
    scales: gl.tuple, at: gl.tuple, sizes: gl.tuple, COLUMNS: gl.constexpr, HALVES: gl.constexpr
) -> gl.tuple:
    """Start to load the scales of a whole tile's rows and columns."""
    of_a, of_b, steps = scales
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(COLUMNS)))
    halves, columns = _one_each(COLUMNS) // (COLUMNS // HALVES), at[2] + _one_each(COLUMNS) % (COLUMNS // HALVES)
    for_columns = gl.load(of_b + (halves * sizes[2] + columns) * steps[1], columns < sizes[2])
    return (row_scales(of_a, steps[0], at, sizes, rows),), (for_columns,)


@gluon.jit
def scale_tile(sums: gl.tensor, scales: gl.tuple) -> gl.tensor:
    sums = gl.convert_layout(sums, accumulator_layout(sums.shape[1]), assert_trivial=True)
    return _scaled(sums, scales[0], scales[1])


@gluon.constexpr_function
def _held(factor: gl.dtype) -> gl.dtype:
    return gl.float16 if factor == gl.float16 else gl.bfloat16


@gluon.jit
def hold(x: gl.tensor, factor: gl.constexpr, WIDTH: gl.constexpr, HALVES: gl.constexpr) -> gl.tuple:
    """Round sums to 16 bits, in subtiles of `WIDTH` columns. Those of a gated activation's two halves alternate."""
    COUNT: gl.constexpr = x.shape[1] // WIDTH
    pieces = subtiles(x.to(gl.float32), COUNT)
    held: gl.tuple = ()
    for i in gl.static_range(COUNT):
        piece = pieces[i % HALVES * (COUNT // HALVES) + i // HALVES]
        held = held + (pack(gl.convert_layout(piece, accumulator_layout(WIDTH), assert_trivial=True), _held(factor)),)
    return held


@gluon.jit
def request_subtile(
    terms: gl.tuple, at: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr, HALVES: gl.constexpr, when: gl.tensor
) -> gl.tuple:
    """Start to load a subtile's residual and vectors. Returns the place, then the gate's vector, then the scales.

    After a tile's first subtile, `at` ends with the scales of the rows, which take fewer registers than their pointers.
    """
    if len(terms[2]):
        descriptor, buffers, full, batched = terms[2]
        mbarrier.expect(full.index(GROUP), descriptor.block_type.nbytes, when)
        tma_load(descriptor, [at[0] * batched, 0, at[1], at[2]], full.index(GROUP), buffers.index(GROUP), when)
    WIDTH: gl.constexpr = terms[0][1].shape[4]
    columns = at[2] + _one_each(WIDTH)
    gate: gl.tuple = ()
    if len(terms[4]) and len(terms[4][1]) == 2:
        gate = (gl.load(addresses(terms[4], at[0], sizes[0], 0, columns), when & (columns < sizes[2])),)
    scales: gl.tuple = ()
    if len(terms[6]):
        of_a, of_b, steps, bias, of_out = terms[6]
        inside = when & (columns < sizes[2])
        if len(at) == 4:
            for_rows = at[3]
        else:
            rows = gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(WIDTH)))
            for_rows = (row_scales(of_a, steps[0], at, sizes, rows),)
            if len(of_out):
                for_rows = for_rows + (row_scales(of_out[0], 1, at, sizes, rows),)
        scales = (for_rows,)
        for half in gl.static_range(HALVES):
            for_columns: gl.tuple = (gl.load(of_b + (half * sizes[2] + columns) * steps[1], inside),)
            if len(bias):
                for_columns = for_columns + (gl.load(addresses(bias, 0, 1, 0, half * sizes[2] + columns), inside),)
            scales = scales + (for_columns,)
    return at[0], at[1], at[2], gate, scales


@gluon.jit
def _scaled(sums: gl.tensor, for_rows: gl.tuple, for_columns: gl.tuple) -> gl.tensor:
    """Apply the scales of 8-bit factors, and then their bias."""
    y = sums.to(gl.float32) * spread(for_columns[0]) * for_rows[0][:, None]
    return y + spread(for_columns[1]).to(gl.float32) if len(for_columns) == 2 else y


@gluon.jit
def write_subtile(
    held: gl.tuple,
    at: gl.tuple,
    more: gl.tensor,
    phase: gl.tensor,
    terms: gl.tuple,
    sizes: gl.tuple,
    operand: gl.constexpr,
    GROUP: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALVES: gl.constexpr,
) -> gl.tuple:
    """Write the first of `held`, and return the rest with their place. `more` says whether any is left."""
    out, saved, residual, _bias, gate, _partial, scaling, _early = terms
    dtype: gl.constexpr = _held(operand)
    WIDTH: gl.constexpr = 2 * held[0].shape[1]
    layout: gl.constexpr = accumulator_layout(WIDTH)
    if len(at[3]):
        factor = spread(at[3][0])
    elif len(gate):
        rows = at[1] + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        columns = at[2] + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
        factor = gl.load(addresses(gate, at[0], sizes[0], rows, columns), (rows < sizes[1]) & (columns < sizes[2]))
    if len(saved):
        PIECE: gl.constexpr = saved[1].shape[4]
        for half in gl.static_range(HALVES):
            pieces = subtiles(unpack(held[half], dtype, layout), WIDTH // PIECE)
            for i in gl.static_range(WIDTH // PIECE):
                _store(saved, [at[0], half, at[1], at[2] + i * PIECE], pieces[i], GROUP)

    y = unpack(held[HALVES - 1], dtype, layout)
    if len(scaling):
        y = _scaled(y, at[4][0], at[4][HALVES])
    if ACTIVATION is not None or len(gate) or len(residual):
        y = activate(y.to(gl.float32), ACTIVATION, True)
    if HALVES == 2:
        value = unpack(held[0], dtype, layout)
        y *= _scaled(value, at[4][0], at[4][1]) if len(scaling) else value.to(gl.float32)
    if len(gate):
        y *= factor.to(gl.float32)
    if len(residual):
        mbarrier.wait(residual[2].index(GROUP), phase)
        y += matrix(residual[1].index(GROUP)).load(layout).to(gl.float32)
    if len(scaling) and len(scaling[4]):
        y *= (1 / at[4][0][1])[:, None]
    _store(out, [at[0], 0, at[1], at[2]], y.to(out[0].dtype), GROUP)
    # Every thread has passed the store's barrier, and so has read the residual's buffer.
    place: gl.tuple = (at[0], at[1], at[2] + WIDTH)
    if len(scaling):
        place = place + (at[4][0],)
    following = request_subtile(terms, place, sizes, GROUP, HALVES, more)

    rest: gl.tuple = ()
    for i in gl.static_range(len(held)):
        rest = rest + (held[min(i + HALVES, len(held) - 1)],)
    return rest, following, phase ^ 1


@gluon.jit
def write_part(partial: gl.tensor, number: gl.tensor, sums: gl.tensor) -> None:
    layout: gl.constexpr = sums.type.layout
    rows, columns = (
        gl.arange(0, ROWS, gl.SliceLayout(1, layout)),
        gl.arange(0, sums.shape[1], gl.SliceLayout(0, layout)),
    )
    gl.store(partial + (number * ROWS + rows[:, None]) * sums.shape[1] + columns[None, :], sums.to(gl.float32))


@gluon.jit
def _store(target: gl.tuple, corner: gl.tuple, x: gl.tensor, GROUP: gl.constexpr) -> None:
    """TMA clips the rows and columns to the tensor's shape."""
    descriptor, buffers = target
    tma.store_wait(0)
    matrix(buffers.index(GROUP)).store(x)
    fence_async_shared()
    tma_store(descriptor, corner, buffers.index(GROUP))
