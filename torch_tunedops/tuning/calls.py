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

from torch_tunedops import _json
from torch_tunedops._compat import pytorch
from torch_tunedops._json import BadDocument, field
from torch_tunedops.runtime.layout import ALIGNMENT, Layout, dtype_name
from torch_tunedops.tuning import documents
from torch_tunedops.tuning.conditions import Readings

KIND = "torch_tunedops calls"
FORMAT = 1
MAX_BYTES = 4 * 1024 * 1024

_MAX_DIMS = 64
_MAX_ELEMENTS = 2**56  # Beyond any device, and short of overflowing a count of bytes.
_DTYPES = {dtype_name(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


class _Hollow(torch.Tensor):
    """Has a layout, a device and an alignment, but no memory: a video model's arguments would take gigabytes."""

    __torch_function__ = pytorch.no_torch_function

    @staticmethod
    def __new__(cls, layout: Layout, device: torch.device) -> _Hollow:
        return pytorch.tensor_without_storage(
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
        arguments = [_layout_as_json(Layout.of(x)) if isinstance(x, torch.Tensor) else x for x in args]
        return cls.from_json(
            {"op": op, "arguments": arguments, "key": key, "precision": precision, "switches": dict(switches)}
        )

    @classmethod
    def from_json(cls, document: Any) -> RecordedCall:
        op = _json.text_field(document, "op")
        arguments = []
        for number, value in enumerate(field(document, "arguments", "a list", lambda x: isinstance(x, list)), 1):
            with _json.inside(f"argument {number}"):
                arguments.append(_argument(value))
        key, precision = (
            None if document.get(name) is None else _json.text_field(document, name) for name in ("key", "precision")
        )
        switches = _json.values_field(document, "switches") if "switches" in document else ()
        return cls(op, tuple(arguments), key, precision, switches)

    def as_json(self) -> dict[str, Any]:
        document = {
            "op": self.op,
            "arguments": [_layout_as_json(x) if isinstance(x, Layout) else x for x in self.arguments],
        }
        optional = {"key": self.key, "precision": self.precision, "switches": dict(self.switches) or None}
        return document | {name: value for name, value in optional.items() if value is not None}

    def zeros(self, device: torch.device) -> tuple[Any, ...]:
        """Make arguments that the op can run on. The tensors hold zeros."""
        return tuple(x.zeros(device) if isinstance(x, Layout) else x for x in self.arguments)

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
    for number, document in enumerate(documents.decode_list(_json.parse(data), KIND, FORMAT, "calls"), 1):
        with _json.inside(f"call {number}"):
            calls.append(RecordedCall.from_json(document))
    return calls


def load(path: Path) -> list[RecordedCall]:
    """Read a file of calls. Raises `OSError` or `BadDocument`."""
    with _json.inside(path):
        return decode(documents.read(path, MAX_BYTES))


def _argument(value: Any) -> Argument:
    if isinstance(value, dict):
        return _layout(value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    raise BadDocument(f"expected a tensor, a finite number, text, true, false or null, not {reprlib.repr(value)}")


def _layout(document: dict[str, Any]) -> Layout:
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
    layout = Layout(tuple(shape), tuple(strides), dtype, misalignment)
    if max(math.prod(shape), layout.extent) > _MAX_ELEMENTS:
        raise BadDocument("the tensor is too large for any device")
    return layout


def _layout_as_json(layout: Layout) -> dict[str, Any]:
    document = {"shape": list(layout.shape), "strides": list(layout.strides), "dtype": dtype_name(layout.dtype)}
    return {**document, "misalignment": layout.misalignment} if layout.misalignment else document


def _are_sizes(value: Any) -> bool:
    if not isinstance(value, list) or len(value) > _MAX_DIMS:
        return False
    return all(type(size) is int and 0 <= size <= _MAX_ELEMENTS for size in value)
