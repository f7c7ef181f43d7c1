"""Programmatic dependent launch: from sm90 on, a kernel may set itself up while the one before it is ending."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from torch_tunedops.arch import Arch
from torch_tunedops.runtime.launch import Launch


def with_pdl(
    arch: Arch, kernel: Any, programs: int, arguments: Mapping[str, Any], options: Mapping[str, Any]
) -> Launch:
    """Launch a kernel that passes its parameter `EARLY` to `follow_predecessor` before it touches global memory."""
    possible = arch.has_tma
    return Launch(
        kernel, programs, {**arguments, "EARLY": possible}, {**options, "launch_pdl": True} if possible else options
    )


@triton.jit
def follow_predecessor(EARLY: tl.constexpr) -> None:
    """Wait until the stream's earlier work is done and visible, and let the next kernel start as early as this one."""
    if EARLY:
        code: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)
