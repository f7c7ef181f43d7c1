"""The launch that lists the blocks which each tile visits, and the arguments by which a kernel finds its list."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.problem import Problem, Strides
from torch_tunedops.ops.attention.sparse.list_kernel import tuned_attention_list_blocks
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Launch, Pointer, Scalar
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.runtime.program import Program


class Table(NamedTuple):
    """An entry for each block of scores. The shape is (batch, heads, rows, columns), with 1 where it is broadcast."""

    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, int]

    @classmethod
    def of_block_mask(cls, p: Problem) -> Table:
        size = p.block_size
        shape = (*p.mask_matrices, -(-p.q_len // size), -(-p.kv_len // size))
        return cls(Pointer("mask", torch.bool), shape, p.mask[1:], (size, size))

    def transposed(self) -> Table:
        (batch, heads, rows, columns), (*outer, row, column) = self.shape, self.strides
        return Table(self.pointer, (batch, heads, columns, rows), (*outer, column, row), self.block[::-1])


@dataclass(frozen=True)
class Listing:
    """What has to run before a kernel, the buffers that this fills, and what it adds to the kernel's arguments."""

    launches: list[Launch] = field(default_factory=list)
    scratch: dict[str, Layout] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)

    def before(self, program: Program) -> Program:
        """Put the listing in front of a forward program, unless that has it already."""
        if self.scratch.keys() <= program.buffers.keys():
            return program
        out, *others = program.buffers.items()  # The results stay first and last.
        buffers = dict([out, *self.scratch.items(), *others])
        return replace(program, buffers=buffers, launches=[*self.launches, *program.launches])


def of_block_mask(p: Problem, arch: Arch, transposed: bool = False) -> Listing:
    """List the blocks in each row of the call's block mask, if it has one, or else in each column."""
    if not p.block_size:
        return Listing()
    table = Table.of_block_mask(p)
    if transposed:
        return listed(table.transposed(), arch, p.q_len, table.block, name="transposed_lists")
    return listed(table, arch, p.kv_len, table.block)


def listed(
    table: Table, arch: Arch, length: int, tile: tuple[int, int], queue: int = 0, name: str = "lists"
) -> Listing:
    """List the visible blocks among `length` keys. `tile` has the rows that share a list, and the keys in a block.

    A `queue` has room for so many tiles, and starts with none taken.
    """
    (batch, heads, rows, columns), span, blocks = table.shape, tile[0] // table.block[0], -(-length // tile[1])
    lists = dense((batch, heads, -(-rows // span), 1 + blocks), torch.int32)
    name = f"{name}_of_{tile[1]}"
    arguments = {
        "lists": Pointer(name, torch.int32, True),
        "list_strides": Scalar(Strides.of(lists.shape, lists.strides)[1:4], "i64"),
        "queue": Pointer("queue", torch.int32, True) if queue else None,
    }
    values = arguments | {
        "table": table.pointer,
        "table_strides": Scalar(table.strides, "i64"),
        "table_sizes": Scalar((heads, rows, columns)),
        "blocks": Scalar(blocks),
        "SPAN": span,
        "KEYS": tile[1],
        "TABLE_KEYS": table.block[1],
    }
    launch = with_pdl(arch, tuned_attention_list_blocks, batch * heads * lists.shape[2], values, {"num_warps": 1})
    scratch = {name: lists} | ({"queue": dense((1 + queue,), torch.int32)} if queue else {})
    return Listing([launch], scratch, arguments)
