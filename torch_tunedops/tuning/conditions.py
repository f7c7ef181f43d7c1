"""What changes who wins, beside the call and our own code: PyTorch's switches, and the libraries under it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_tunedops.tuning.contract import Key, Value

Readings = tuple[tuple[str, Value], ...]
"""Conditions' names and values, sorted by name."""


@dataclass(frozen=True)
class Condition:
    """One thing that an op's winners depend on.

    Attributes:
        read: gives its value for calls on a device. Only a call that has no plan yet asks.
        impose: gives it a value for the length of a block. None if no program can, as for a library's release.
        when: it concerns only the keys that have these fields.
    """

    name: str
    read: Callable[[torch.device], Value]
    impose: Callable[[Value], contextlib.AbstractContextManager[object]] | None = None
    when: Key = field(default_factory=dict)


def switch(name: str, get: Callable[[], Value], write: Callable[[Any], object], **when: Value) -> Condition:
    """Make the condition for a setting of the whole process."""

    @contextlib.contextmanager
    def impose(value: Value) -> Iterator[None]:
        before = get()
        write(value)
        try:
            yield
        finally:
            write(before)

    return Condition(name, lambda device: get(), impose, when)


def read(conditions: Sequence[Condition], key: Key, device: torch.device) -> Readings:
    """Read those of `conditions` that concern `key`."""
    return tuple(sorted((one.name, one.read(device)) for one in conditions if one.when.items() <= key.items()))


def switches(conditions: Sequence[Condition], readings: Readings) -> Readings:
    """Keep the readings that a program can bring about."""
    names = {one.name for one in conditions if one.impose is not None}
    return tuple((name, value) for name, value in readings if name in names)


@contextlib.contextmanager
def imposed(conditions: Sequence[Condition], readings: Readings, device: torch.device) -> Iterator[None]:
    """Set switches for the length of the block. Raises `ValueError` for one that cannot be set so."""
    by_name = {one.name: one for one in conditions}
    with contextlib.ExitStack() as stack:
        for name, value in readings:
            one = by_name.get(name)
            if one is None or one.impose is None:
                raise ValueError(f"this op has no switch named {name!r}")
            if one.read(device) != value:
                try:
                    stack.enter_context(one.impose(value))
                except (AttributeError, LookupError, RuntimeError, TypeError) as error:
                    raise ValueError(f"cannot set {name} to {value!r}: {error}") from None
        yield
