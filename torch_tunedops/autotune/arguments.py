"""Find the tensors among a kernel's arguments, and make copies that the kernel cannot tell from them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

_ALIGNMENT = 256

BEHIND = "the memory behind its addresses"
"""Stands for an argument's name, for the tensors that a call reaches through integers."""


def wraps_tensor(value: Any) -> bool:
    """Recognise tensor descriptors, Gluon's included, and what `triton.reinterpret` returns."""
    return isinstance(getattr(value, "base", None), torch.Tensor)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif wraps_tensor(value):
        yield value.base


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return all of a tensor's storage, flat and in its dtype."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def _substitute(value: Any, replace: Callable[[Any], Any], integers: bool = False) -> Any:
    if isinstance(value, torch.Tensor) or (integers and type(value) is int):
        return replace(value)
    if isinstance(value, tuple | list):
        items = [_substitute(item, replace, integers) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if wraps_tensor(value):
        twin = copy.copy(value)
        for name, attribute in vars(value).items():  # The lists too, since hooks edit `block_shape`.
            vars(twin)[name] = _substitute(attribute, replace)
        return twin
    return value


@dataclass(eq=False)
class Region:
    """A stretch of the caller's memory, the arguments that point into it, and its copy."""

    start: int
    stop: int
    device: torch.device
    names: set[str] = field(default_factory=set)
    storages: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)
    tensors: list[torch.Tensor] = field(default_factory=list)
    patches: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # Tables' copies, and their entries.
    memory: torch.Tensor = field(init=False)

    def allocate(self) -> None:
        size = self.stop - self.start
        pinned = self.device.type == "cpu" and all(storage.is_pinned() for storage in self.storages.values())
        padded = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device=self.device, pin_memory=pinned)
        shift = (self.start - padded.data_ptr()) % _ALIGNMENT
        self.memory = padded[shift : shift + size]

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return each storage's copy and original, as bytes."""
        start = self.start
        return [(self.memory[low - start : high - start], original) for (low, high), original in self.storages.items()]

    def reset(self) -> None:
        for twin, original in self.pairs():
            twin.copy_(original)
        for twin, entries in self.patches:
            twin.copy_(entries)

    def changed(self) -> bool:
        return not all(torch.equal(twin, original) for twin, original in self.pairs())

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        distance = tensor.untyped_storage().data_ptr() - self.start + int(self.memory.storage_offset())
        offset = distance // tensor.element_size() + tensor.storage_offset()
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return twin.set_(self.memory.untyped_storage(), offset, tensor.shape, tensor.stride())


class Copies:
    """Copies of a call's tensors, with their strides, alignment and overlaps.

    Whole storages are copied: a kernel is given an address, and may go anywhere from there. The tensors `behind` the
    addresses in `tables` and in the arguments `scalars` are copied too, and the addresses lead to the copies.
    """

    def __init__(
        self,
        arguments: Mapping[str, Any],
        behind: Sequence[torch.Tensor] = (),
        tables: Sequence[torch.Tensor] = (),
        scalars: Collection[str] = (),
    ) -> None:
        self._arguments, self._scalars = arguments, scalars
        self.regions: list[Region] = []
        found = [(name, tensor) for name, value in arguments.items() for tensor in tensors_in(value)]
        found += [(BEHIND, tensor) for tensor in behind]
        found.sort(key=lambda item: (str(item[1].device), item[1].untyped_storage().data_ptr()))
        # Ordinary tensors, so that a hook may write to them in any thread and any mode.
        with torch.inference_mode(False):
            homes = [self._place(name, tensor) for name, tensor in found]
            for region in self.regions:
                region.allocate()
            self._twins = {id(tensor): home.view(tensor) for (_, tensor), home in zip(found, homes, strict=True)}
            self.behind = [self._twins[id(tensor)] for tensor in behind]
            for (_, tensor), home in zip(found, homes, strict=True):
                if any(tensor is table for table in tables):
                    # An expanded table cannot be written to.
                    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                    twin, entries = (x.view(torch.int64)[once] for x in (self._twins[id(tensor)], tensor))
                    home.patches.append((twin, self._moved(entries)))
        self.reset()

    def _moved(self, addresses: Any) -> Any:
        """Turn an address, or a tensor of them, into the same place in the copies."""
        moved = addresses
        for region in self.regions:
            if BEHIND in region.names:
                inside = (addresses >= region.start) & (addresses < region.stop)
                moved = moved + inside * (region.memory.data_ptr() - region.start)
        return moved

    def _place(self, name: str, tensor: torch.Tensor) -> Region:
        storage = tensor.untyped_storage()
        start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        # By address, since two storages can share memory, as after DLPack.
        if not self.regions or self.regions[-1].device != tensor.device or self.regions[-1].stop <= start:
            self.regions.append(Region(start, stop, tensor.device))
        region = self.regions[-1]
        region.stop = max(region.stop, stop)
        region.names.add(name)
        region.tensors.append(tensor)
        region.storages[start, stop] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        return region

    def reset(self) -> None:
        for region in self.regions:
            region.reset()

    def arguments(self) -> dict[str, Any]:
        """Return the arguments, pointing to the copies. Descriptors are new each time."""

        def twin(value: Any) -> Any:
            return self._moved(value) if type(value) is int else self._twins[id(value)]

        return {name: _substitute(value, twin, name in self._scalars) for name, value in self._arguments.items()}
