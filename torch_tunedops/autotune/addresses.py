"""Find the tensors that a call reaches through addresses which it passes as integers."""

from __future__ import annotations

import bisect
import contextlib
import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_tunedops.autotune.access import Access
from torch_tunedops.autotune.arguments import BEHIND, leaves, tensors_in, whole
from torch_tunedops.tuning.contract import Unsupported

_WIDE = (torch.int64, torch.uint64)
_FEW = 1 << 16
_PADDING = (-1, -100)  # The second is PyTorch's `ignore_index`.


@dataclass
class Addressed:
    """What was found.

    Attributes:
        tensors: the whole storages that the addresses point into.
        tables: the tensors that hold addresses, among the arguments and `tensors`.
        scalars: the arguments that hold addresses as plain integers.
        complete: whether every integer that is large enough for an address was placed.
    """

    tensors: list[torch.Tensor] = field(default_factory=list)
    tables: list[torch.Tensor] = field(default_factory=list)
    scalars: set[str] = field(default_factory=set)
    complete: bool = True


def find(arguments: Mapping[str, Any], access: Access, device: torch.device) -> Addressed:
    """Follow the integers that may decide an address of the kernel's, through any number of tables.

    Raises `Unsupported` for offsets that lead from one argument to other memory, since copies lie elsewhere.
    """
    lowest = 1 << (20 if device.type == "cpu" else 32)
    found, heap = Addressed(), _Heap(arguments)
    reached: set[int] = set()
    casts = BEHIND in access.reads | access.writes
    tables = [x for name in sorted(access.steers) for x in tensors_in(arguments.get(name)) if x.dtype in _WIDE]

    def place(numbers: list[int]) -> bool:
        owners = [heap.owner(number) for number in numbers]
        for owner in owners:
            if owner is None:
                found.complete = False
            elif id(owner) not in reached:
                reached.add(id(owner))
                found.tensors.append(tensor := whole(owner))
                tables.extend([tensor] if tensor.dtype in _WIDE else [])
        return any(owner is not None for owner in owners)

    for name in sorted(access.guides):
        if place([x for x in leaves(arguments.get(name)) if type(x) is int and x >= lowest]):
            found.scalars.add(name)
    for table in tables:
        entries = table.view(torch.int64)
        large = entries[entries >= lowest]
        # Hashes are large too. Only a kernel that makes pointers is worth asking about millions.
        if len(large) and (casts or len(large) <= _FEW) and place(large.unique().tolist()):
            found.tables.append(table)
    for base, name in sorted(access.offsets):
        for table in tensors_in(arguments.get(name)):
            placed = found.complete and any(table is other for other in found.tables)
            if not placed and _strays(table, list(tensors_in(arguments.get(base))), heap):
                raise Unsupported(f"{name} holds offsets that lead outside {base}, where a search has no copy")
    return found


def _strays(table: torch.Tensor, bases: list[torch.Tensor], heap: _Heap) -> bool:
    """Say whether some entries of `table`, as offsets from the largest of `bases`, leave its storage."""
    base = max(bases, key=lambda tensor: tensor.untyped_storage().nbytes(), default=None)
    if base is None or not base.numel() or table.dtype not in (torch.int32, *_WIDE):
        return False
    entries, first = table.long(), -int(base.storage_offset())
    outside = (entries < first) | (entries > first + whole(base).numel())
    strays = entries[outside & ~torch.isin(entries, entries.new_tensor(_PADDING))]
    if table.dtype in _WIDE or not len(strays):
        return bool(len(strays))
    # 32 bits seldom span two allocations. Such entries are more often unused ones, which lead nowhere.
    return all(heap.owner(base.data_ptr() + x * base.element_size()) is not None for x in strays[:_FEW].tolist())


class _Heap:
    """The process's tensors by address. Listing them takes a tenth of a second, so it waits for the first question."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._spans: list[tuple[int, int, torch.Tensor]] | None = None

    def owner(self, address: int) -> torch.Tensor | None:
        if self._spans is None:
            self._spans = []
            for span in sorted(self._list(), key=lambda span: (span[0], -span[1], -span[2].numel())):
                if not self._spans or span[1] > self._spans[-1][1]:  # Or it lies inside the one before.
                    self._spans.append(span)
        index = bisect.bisect_right(self._spans, address, key=lambda span: span[0]) - 1
        return self._spans[index][2] if index >= 0 and address < self._spans[index][1] else None

    def _list(self) -> Iterator[tuple[int, int, torch.Tensor]]:
        plain = (torch.Tensor, torch.nn.Parameter)
        for tensor in (*tensors_in(list(self._arguments.values())), *(x for x in gc.get_objects() if type(x) in plain)):
            with contextlib.suppress(RuntimeError, NotImplementedError):  # It has no memory of its own.
                storage = tensor.untyped_storage()
                if not tensor.is_meta and not tensor.is_quantized and storage.data_ptr():
                    yield storage.data_ptr(), storage.data_ptr() + storage.nbytes(), tensor
