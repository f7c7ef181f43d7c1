"""One call of a dispatcher as JSON, with its tensors' layouts but none of their numbers.

Recorded misses and the shipped workloads are lists of these, so either can be tuned with no model at hand.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_tunedops.tuning import documents
from torch_tunedops.tuning.conditions import Readings
from torch_tunedops.tuning.documents import BadDocument, field

KIND = "torch_tunedops calls"
FORMAT = 1
MAX_BYTES = 4 * 1024 * 1024
ALIGNMENT = 16
"""Bytes. Triton specialises a kernel on whether a pointer is a multiple of this."""

_MAX_DIMS = 64
_MAX_ELEMENTS = 2**56  # Beyond any device, and short of overflowing a count of bytes.
_DTYPES = {str(x).removeprefix("torch."): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


@dataclass(frozen=True)
class Layout:
    """A tensor without its numbers. `misalignment` is its address modulo `ALIGNMENT`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Layout:
        if unknown := document.keys() - {"shape", "strides", "dtype", "misalignment"}:
            raise BadDocument(f"a tensor has no field {reprlib.repr(min(unknown))}")
        shape = field(document, "shape", "a list of sizes", _are_sizes)
        strides = field(document, "strides", "one size for each dim", lambda x: _are_sizes(x) and len(x) == len(shape))
        dtype = _DTYPES[field(document, "dtype", "a dtype's name", lambda x: isinstance(x, str) and x in _DTYPES)]
        misalignment = field(
            {"misalignment": 0} | document,
            "misalignment",
            f"a multiple of {dtype.itemsize} below {ALIGNMENT}",
            lambda x: type(x) is int and x in range(0, ALIGNMENT, dtype.itemsize),
        )
        layout = cls(tuple(shape), tuple(strides), dtype, misalignment)
        if max(math.prod(shape), layout.extent) > _MAX_ELEMENTS:
            raise BadDocument("the tensor is too large for any device")
        return layout

    def as_json(self) -> dict[str, Any]:
        document = {"shape": list(self.shape), "strides": list(self.strides), "dtype": self._dtype_name}
        return {**document, "misalignment": self.misalignment} if self.misalignment else document

    @property
    def offset(self) -> int:
        return self.misalignment // self.dtype.itemsize

    @property
    def extent(self) -> int:
        """How many elements the storage needs."""
        steps = (max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(steps) + 1

    def stand_in(self, device: torch.device) -> torch.Tensor:
        """Allocate a tensor of zeros with this layout."""
        storage = torch.zeros(self.extent, dtype=self.dtype, device=device)
        return storage.as_strided(self.shape, self.strides, self.offset)

    def __str__(self) -> str:
        return f"{self._dtype_name}[{','.join(map(str, self.shape))}]"

    @property
    def _dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class _Hollow(torch.Tensor):
    """Has a layout, a device and an alignment, but no memory: a video model's arguments would take gigabytes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, layout: Layout, device: torch.device) -> _Hollow:
        return torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, strides=layout.strides, storage_offset=layout.offset, dtype=layout.dtype, device=device
        )

    def data_ptr(self) -> int:
        return int(self.storage_offset()) * self.element_size()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"hollow {Layout.of(self)}"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(f"describing a call may only read its tensors' layouts, but it ran {func}")


Argument = Layout | bool | int | float | str | None


@dataclass(frozen=True)
class RecordedCall:
    """An op's name and its dispatcher's arguments.

    Attributes:
        key: a digest that calls with one winner share, if known.
        precision: the value of `attention_precision`, if that is part of the key.
        switches: how the switches that concern the call were set, if known.
    """

    op: str
    arguments: tuple[Argument, ...]
    key: str | None = None
    precision: str | None = None
    switches: Readings = ()

    @classmethod
    def of(
        cls, op: str, args: Sequence[Any], key: str | None = None, precision: str | None = None, switches: Readings = ()
    ) -> RecordedCall:
        """Describe real arguments. Raises `BadDocument` for one that could not be read back."""
        arguments = [Layout.of(x).as_json() if isinstance(x, torch.Tensor) else x for x in args]
        return cls.from_json(
            {"op": op, "arguments": arguments, "key": key, "precision": precision, "switches": dict(switches)}
        )

    @classmethod
    def from_json(cls, document: Any) -> RecordedCall:
        op = documents.text_field(document, "op")
        arguments = []
        for number, value in enumerate(field(document, "arguments", "a list", lambda x: isinstance(x, list)), 1):
            with documents.inside(f"argument {number}"):
                arguments.append(_argument(value))
        key, precision = (
            None if document.get(name) is None else documents.text_field(document, name)
            for name in ("key", "precision")
        )
        switches = documents.values_field(document, "switches") if "switches" in document else ()
        return cls(op, tuple(arguments), key, precision, switches)

    def as_json(self) -> dict[str, Any]:
        document = {"op": self.op, "arguments": [x.as_json() if isinstance(x, Layout) else x for x in self.arguments]}
        optional = {"key": self.key, "precision": self.precision, "switches": dict(self.switches) or None}
        return document | {name: value for name, value in optional.items() if value is not None}

    def stand_ins(self, device: torch.device) -> tuple[Any, ...]:
        """Make arguments that the op can run on. The tensors hold zeros."""
        return tuple(x.stand_in(device) if isinstance(x, Layout) else x for x in self.arguments)

    def outlines(self, device: torch.device) -> tuple[Any, ...]:
        """Make arguments that the op can only describe. They take no memory."""
        if device.type == "cuda" and device.index is None:  # A real tensor's device always has an index.
            device = torch.device("cuda", torch.cuda.current_device())
        return tuple(_Hollow(x, device) if isinstance(x, Layout) else x for x in self.arguments)

    def __str__(self) -> str:
        return " ".join([self.op, *(str(x) for x in self.arguments if isinstance(x, Layout))])


def encode(calls: Iterable[RecordedCall]) -> bytes:
    return documents.encode_list(KIND, FORMAT, "calls", (call.as_json() for call in calls))


def decode(data: bytes) -> list[RecordedCall]:
    calls = []
    for number, document in enumerate(documents.decode_list(documents.parse(data), KIND, FORMAT, "calls"), 1):
        with documents.inside(f"call {number}"):
            calls.append(RecordedCall.from_json(document))
    return calls


def load(path: Path) -> list[RecordedCall]:
    """Read a file of calls. Raises `OSError` or `BadDocument`."""
    with documents.inside(path):
        return decode(documents.read(path, MAX_BYTES))


def _argument(value: Any) -> Argument:
    if isinstance(value, dict):
        return Layout.from_json(value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    raise BadDocument(f"expected a tensor, a finite number, text, true, false or null, not {reprlib.repr(value)}")


def _are_sizes(value: Any) -> bool:
    if not isinstance(value, list) or len(value) > _MAX_DIMS:
        return False
    return all(type(size) is int and 0 <= size <= _MAX_ELEMENTS for size in value)
