"""A tile's walk over the blocks in its list, for a dense mask or a block mask.

Steps count down, and step i takes the list's block i. The warpgroups share the list, and a table may say what a block
is to each of them: see `dense_mask`. A `view` is a step's block, its entry in that table, and the next step's
block. It is read a step ahead. For a kernel without lists, it is empty and step i takes block i.

Lists differ in length, so a program takes its next tile from a queue. That holds how many have been taken, and then
the tile that follows each, which the loading warp writes before it loads the tile's last block.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops.attention.hopper import masks, tiles
from torch_tunedops.ops.attention.hopper.tiles import ROWS


@gluon.jit
def steps(
    corner: gl.tuple, lengths: gl.tuple, geometry: gl.tuple, GROUPS: gl.constexpr, KEYS: gl.constexpr, F: gl.constexpr
) -> gl.tuple:
    """Return the lowest and the highest step of the tile at a (batch, head, row), and its list, if any, in a tuple."""
    if F.listed:
        lists, strides = geometry[3], geometry[4]
        own = lists + corner[0] * strides[0] + corner[1] * strides[1] + corner[2] // (GROUPS * ROWS) * strides[2]
        return 0, gl.load(own) - 1, (own,)
    else:
        first, last = tiles.key_blocks(corner[2], lengths, geometry, GROUPS, KEYS, F)
        return first, last, ()


@gluon.jit
def block(own: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Steps after the tile's last take that one's block, if there is a list."""
    if len(own):
        return gl.load(own[0] + 1 + gl.maximum(step, 0))
    else:
        return step


@gluon.jit
def claim(tile: gl.tensor, geometry: gl.tuple) -> gl.tensor:
    """Take the tile to follow this one. The last claim leaves the queue ready for another kernel."""
    queue = geometry[5]
    taken = gl.atomic_add(queue, 1, sem="relaxed")
    gl.store(queue, 0, taken == geometry[0][0] - 1)
    gl.store(queue + 1 + tile, gl.num_programs(0) + taken)
    return gl.num_programs(0) + taken


@gluon.jit
def next_tile(tile: gl.tensor, geometry: gl.tuple, F: gl.constexpr) -> gl.tensor:
    """For a warpgroup that has taken the tile's last step."""
    if F.listed:
        return gl.load(geometry[5] + 1 + tile, volatile=True)
    else:
        return tile + gl.num_programs(0)


@gluon.jit
def table_row(tables: gl.tuple, corner: gl.tuple, lengths: gl.tuple) -> gl.tuple:
    """Return a table, where the entries of the warpgroup at a (batch, head, row) start, their stride and `kv_len`."""
    if len(tables):
        strides, row = tables[1], gl.minimum(corner[2], lengths[0] - 1) // ROWS
        return tables[0], corner[0] * strides[0] + corner[1] * strides[1] + row * strides[2], strides[3], lengths[1]
    else:
        return ()


@gluon.jit
def _entry(entries: gl.tuple, block: gl.tensor, KEYS: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    if F.dense_mask:
        return gl.load(entries[0] + entries[1] + block, block * KEYS < entries[3], 0.0)
    elif len(entries):
        return gl.load(
            entries[0] + entries[1] + block * KEYS // F.block_size * entries[2], block * KEYS < entries[3], 0
        )
    else:
        return block


@gluon.jit
def begin(own: gl.tuple, entries: gl.tuple, step: gl.tensor, KEYS: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """Return the view of a tile's first step."""
    if F.listed:
        return ahead((step, step, block(own, step)), own, entries, step + 1, KEYS, F)
    else:
        return ()


@gluon.jit
def ahead(
    view: gl.tuple, own: gl.tuple, entries: gl.tuple, step: gl.tensor, KEYS: gl.constexpr, F: gl.constexpr
) -> gl.tuple:
    """Start reading the view of the step after this one."""
    if F.listed:
        return view[2], _entry(entries, view[2], KEYS, F), block(own, step - 2)
    else:
        return ()


@gluon.jit
def this_block(view: gl.tuple, step: gl.tensor) -> gl.tensor:
    return view[0] if len(view) else step


@gluon.jit
def next_block(view: gl.tuple, step: gl.tensor) -> gl.tensor:
    return view[2] if len(view) else step - 1


@gluon.jit
def bias(view: gl.tuple) -> gl.tensor:
    """Return what a block that is not mixed adds to the warpgroup's scaled scores."""
    return masks.as_bias(view[1], 1.0) if view[1].dtype.is_int() else view[1]
