"""Writing a warpgroup's results.

The `target` is descriptors and their buffers. Where wide heads leave no room for those, it is the output's address, its
strides and its head dim, and the rows go there straight from registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from torch_tunedops._compat.triton import tma_copies
from torch_tunedops.ops.attention.hopper import masks, pipeline, softmax, tiles
from torch_tunedops.ops.attention.hopper.tiles import ROWS

_, _tma_store = tma_copies()


@gluon.jit
def nowhere(target: gl.tuple) -> gl.tuple:
    zero = gl.to_tensor(0)
    if len(target) == 2:
        return zero, zero, zero - 1
    else:
        return zero, zero, zero - 1, zero, zero


@gluon.jit
def place(target: gl.tuple, at: gl.tuple, column: gl.tensor, queries: gl.tuple, F: gl.constexpr) -> gl.tuple:
    """Tell `finish` where the rows from a (batch, head, row) go. Unlike `nowhere`'s, the row is never negative."""
    if len(target) == 2:
        return tiles.coordinates(at, queries, F)
    else:
        return at[0], at[1], queries[0] + at[2], column, queries[1] - at[2]


@gluon.jit
def finish(
    o: gl.tuple, total: gl.tensor, boost: gl.tensor, target: gl.tuple, at: gl.tuple, GROUP: gl.constexpr
) -> None:
    row_total = gl.sum(total, 1)
    inverse = gl.where(row_total == 0, 0.0, boost / row_total)
    pieces = [softmax.scale_rows(piece, inverse) for piece in o]
    if len(target) == 2:
        _through_buffers(pieces, target, at, GROUP)
    else:
        for i in gl.static_range(len(pieces)):
            _from_registers(pieces[i], target, at, i * pieces[0].shape[1])


@gluon.jit
def _through_buffers(pieces: gl.tuple, target: gl.tuple, at: gl.tuple, GROUP: gl.constexpr) -> None:
    """TMA clips the rows to the output's shape."""
    descriptors, buffers = target
    tma.store_wait(0)
    for i in gl.static_range(len(descriptors)):
        pipeline.matrix(buffers[i], GROUP).store(pieces[i].to(descriptors[i].dtype))
    fence_async_shared()
    for i in gl.static_range(len(descriptors)):
        _tma_store(descriptors[i], tiles.indices(descriptors[i], at, i * buffers[0].shape[-1]), buffers[i].index(GROUP))


@gluon.jit
def _from_registers(piece: gl.tensor, target: gl.tuple, at: gl.tuple, START: gl.constexpr) -> None:
    out, strides, dim = target
    batch, head, row, column, count = at
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, piece.type.layout))[:, None]
    columns = gl.arange(0, piece.shape[1], gl.SliceLayout(0, piece.type.layout))[None, :]
    first = gl.multiple_of(column + START, 8)
    address = out + batch * strides[1] + head * strides[2] + first + (row + rows) * strides[3] + columns
    gl.store(address, piece.to(out.dtype.element_ty), (rows < count) & (columns < gl.multiple_of(dim - first, 8)))


@gluon.jit
def save_lse(lse: gl.tensor, count: gl.tensor, reference: gl.tensor, total: gl.tensor, F: gl.constexpr) -> None:
    """Write that of the first `count` rows."""
    rows = gl.arange(0, ROWS, reference.type.layout)
    base_2 = reference + gl.log2(gl.convert_layout(gl.sum(total, 1), reference.type.layout, assert_trivial=True))
    natural = base_2 * 0.6931471805599453
    gl.store(lse + rows, masks.unsqueeze(natural) if F.scaled else natural, rows < count)
