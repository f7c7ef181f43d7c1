"""Describe a device by its features, so that ops never test an architecture's name."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

# Those with MFMA or WMMA units that Triton emits code for.
_AMD_WITH_MATRIX_UNITS = frozenset(
    {"gfx908", "gfx90a", "gfx942", "gfx950"}
    | {"gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201"}
)

# `triton.jit` reads this when it decorates a kernel, so a later change would not reach ours.
_INTERPRETING = bool(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Arch:
    """A kind of device.

    Attributes:
        name: "sm90", "gfx942", "interpreter", or the device type where there are no kernels ("cpu").
        gpu: the product's name.
        processors: the number of SMs or compute units.
        shared_memory: the bytes that one block may opt in to.
        target: what Triton compiles for, if it compiles.
    """

    name: str
    gpu: str
    processors: int
    shared_memory: int
    target: GPUTarget | None

    @property
    def is_interpreter(self) -> bool:
        return self.name == "interpreter"

    @property
    def has_tma(self) -> bool:
        return self._capability >= 90

    @property
    def has_wgmma(self) -> bool:
        return self._capability == 90

    @property
    def has_matrix_units(self) -> bool:
        """Whether `tl.dot` is worth running. The interpreter stands in for a GPU where it is."""
        return self._capability >= 80 or self.name in _AMD_WITH_MATRIX_UNITS or self.is_interpreter

    @property
    def _capability(self) -> int:
        return int(self.target.arch) if self.target is not None and self.target.backend == "cuda" else 0


# A few processors, so that persistent loops wrap around on small inputs, and the shared memory of sm90.
_INTERPRETER = Arch("interpreter", "Triton interpreter", 4, 227 * 1024, None)


def interpreting() -> bool:
    """Say whether kernels run in Triton's interpreter (`TRITON_INTERPRET=1` at import)."""
    return _INTERPRETING


def detect(device: torch.device) -> Arch:
    """Describe `device`. The driver is asked once for each GPU."""
    kind = device.type
    if _INTERPRETING and kind in ("cpu", "cuda"):
        return _INTERPRETER
    if kind != "cuda":
        return _without_kernels(kind)
    index: int | None = device.index
    return _gpu(torch.cuda.current_device() if index is None else index)


@functools.cache
def _without_kernels(kind: str) -> Arch:
    return Arch(kind, kind, 0, 0, None)


@functools.cache
def _gpu(index: int) -> Arch:
    properties: Any = torch.cuda.get_device_properties(index)  # Its stub lacks some fields.
    if torch.version.hip:
        name = properties.gcnArchName.partition(":")[0]
        target = GPUTarget("hip", name, properties.warp_size)
        # AMD has no opt-in, and not every ROCm build of PyTorch reports the size. No part has less than this.
        shared_memory = getattr(properties, "shared_memory_per_block", 64 * 1024)
    else:
        capability = properties.major * 10 + properties.minor
        name = f"sm{capability}"
        target = GPUTarget("cuda", capability, 32)
        shared_memory = properties.shared_memory_per_block_optin
    return Arch(name, properties.name, properties.multi_processor_count, shared_memory, target)
