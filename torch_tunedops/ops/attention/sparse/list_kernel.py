"""Turns a table that says which blocks of scores are visible into a list for each tile of rows.

A list is a count, and then so many blocks of keys in rising order. None is empty: a tile that sees nothing gets the
block after the last, in which every key lies past the end.
"""

import triton
import triton.language as tl

from torch_tunedops.primitives.pdl import follow_predecessor

_AT_ONCE = tl.constexpr(256)


@triton.jit
def tuned_attention_list_blocks(
    table: tl.tensor,
    lists: tl.tensor,
    queue: tl.tensor,
    table_strides: tl.tuple,
    table_sizes: tl.tuple,
    blocks: tl.tensor,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
    TABLE_KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile has `SPAN` of the table's rows. A listed block has `KEYS` keys, and a column of the table `TABLE_KEYS`.

    The table is (batch, heads, rows, columns), and hides a block with False or with -inf.
    """
    heads, rows, columns = table_sizes
    program, tiles = tl.program_id(0), tl.cdiv(rows, SPAN)
    matrix, first_row = program // tiles, program % tiles * SPAN
    table += matrix // heads * table_strides[0] + matrix % heads * table_strides[1]
    own = lists + program.to(tl.int64) * (1 + blocks)
    follow_predecessor(EARLY)
    count = 0
    for start in range(0, blocks, _AT_ONCE):
        block = start + tl.arange(0, _AT_ONCE)
        visible = tl.zeros([_AT_ONCE], tl.int1)
        for i in tl.static_range(SPAN):
            for j in tl.static_range(0, KEYS, TABLE_KEYS):
                row, column = tl.minimum(first_row + i, rows - 1), (block * KEYS + j) // TABLE_KEYS
                entry = tl.load(table + row * table_strides[2] + tl.minimum(column, columns - 1) * table_strides[3])
                visible |= (block < blocks) & (entry != (0 if entry.dtype.is_int() else -float("inf")))
        so_far = count + tl.cumsum(visible.to(tl.int32), 0)
        tl.store(own + so_far, block, visible)
        count = tl.max(so_far, 0)
    tl.store(own, tl.maximum(count, 1))
    tl.store(own + 1, blocks, count == 0)
    if queue is not None:
        tl.store(queue, 0, program == 0)
