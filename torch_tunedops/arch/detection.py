"""Ask the driver what a device is."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_tunedops._compat import toolchain
from torch_tunedops.arch import tables
from torch_tunedops.arch.description import Arch

# `triton.jit` reads this when it decorates a kernel, so a later change would not reach ours.
_INTERPRETING = bool(triton.knobs.runtime.interpret)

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
    index: int | None = device.index
    if kind == "npu" and (npu := getattr(torch, "npu", None)) is not None:  # torch_npu adds the module.
        return _npu(npu, npu.current_device() if index is None else index)
    if kind != "cuda":
        return _without_kernels(kind)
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
        # AMD has no opt-in, and not every ROCm build of PyTorch reports the size. No part has less than 64 KiB.
        shared_memory = getattr(properties, "shared_memory_per_block", 0) or _listed_memory(name, 64 * 1024)
    else:
        capability = properties.major * 10 + properties.minor
        name = f"sm{capability}"
        target = GPUTarget("cuda", capability, 32)
        shared_memory = properties.shared_memory_per_block_optin
    fault = toolchain.gpu_fault()
    return Arch(
        name, properties.name, properties.multi_processor_count, shared_memory, None if fault else target, fault
    )


@functools.cache
def _npu(npu: Any, index: int) -> Arch:
    properties = npu.get_device_properties(index)
    # What follows the series, as in "Ascend910B3" or "Ascend910B4-1", tells its products apart.
    series = re.match(r"ascend\d+[a-z]*", properties.name.lower())
    name = series[0] if series else "npu"
    cores = getattr(properties, "cube_core_num", 0)
    target = None if toolchain.TRITON_FAULT else GPUTarget("npu", properties.name, 0)
    return Arch(name, properties.name, cores, _listed_memory(name, 0), target)


def _listed_memory(name: str, otherwise: int) -> int:
    try:
        table = tables.load(name)
    except (OSError, ValueError):  # `lookup` reports it.
        return otherwise
    return otherwise if table is None or table.facts is None else table.facts.shared_memory
