"""What runs before a Hopper kernel that walks lists of blocks."""

from __future__ import annotations

import math

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.hopper.schedule import ROWS
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.problem import Problem, Strides
from torch_tunedops.ops.attention.sparse.lists import Listing, Table, listed
from torch_tunedops.runtime.launch import Launch, Pointer, Scalar
from torch_tunedops.runtime.layout import Layout, dense

LARGEST_COPY = 2**30
"""In bytes. PyTorch needs no copy of an additive mask. It makes a far larger one of a bool mask that varies by key."""


def has_room(p: Problem) -> bool:
    is_smaller = p.mask_dtype == torch.bool and p.mask.column != 0
    return p.mask_kind != "dense" or is_smaller or 4 * _mixed(p, 128).extent <= LARGEST_COPY


def of(p: Problem, arch: Arch, groups: int, keys: int) -> Listing:
    if p.mask_kind not in ("dense", "block"):
        return Listing()
    table, before = (Table.of_block_mask(p), Listing()) if p.block_size else _classified(p, arch, keys)
    tiles = p.slices * p.value_parts * -(-p.q_len // (groups * ROWS))
    lists = listed(table, arch, p.kv_len, (groups * ROWS, keys), queue=tiles)
    values = before.arguments | lists.arguments
    if table.block[0] == ROWS:  # A listed block may be hidden from some of the warpgroups.
        values |= {"table": table.pointer, "table_strides": Scalar(table.strides, "i64")}
    return Listing(before.launches + lists.launches, before.scratch | lists.scratch, values)


def _mixed(p: Problem, keys: int) -> Layout:
    """Room for every block of a dense mask, in 32-bit words."""
    assert p.mask_dtype is not None
    words = ROWS * (4 if p.mask_dtype == torch.bool else keys * p.mask_dtype.itemsize // 4)
    return dense((*p.mask_matrices, -(-p.q_len // ROWS), -(-p.kv_len // keys), words), torch.int32)


def _classified(p: Problem, arch: Arch, keys: int) -> tuple[Table, Listing]:
    from torch_tunedops.ops.attention.hopper.dense_mask import tuned_attention_classify_blocks

    assert p.mask_dtype is not None
    mixed = _mixed(p, keys)
    entries = dense(mixed.shape[:-1], torch.float32)
    strides = Strides.of(entries.shape, entries.strides)[1:]
    table = Table(Pointer("table", torch.float32, True), entries.shape, strides, (ROWS, keys))
    shared = arguments.shared(p, p.scale, arguments.features(p, arch))
    passed_on = {"mask": shared["mask"], "mixed": Pointer("mixed", torch.int32, True)}
    values = shared | passed_on | {"table": table.pointer, "KEYS": keys}
    values["VECTOR"] = 16 // p.mask_dtype.itemsize if p.mask_aligned else 1
    values["sizes"] = Scalar((*p.mask_matrices, p.q_len, p.kv_len))
    if p.mask.column == 1:
        values["mask_step"] = 1
    launch = Launch(
        tuned_attention_classify_blocks, math.prod(entries.shape), values, {"num_warps": 4, "launch_pdl": True}
    )
    return table, Listing([launch], {"table": entries, "mixed": mixed}, passed_on)
