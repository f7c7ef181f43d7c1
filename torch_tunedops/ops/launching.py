"""Programmatic dependent launch: from sm90 on, a kernel may set itself up while the one before it is ending."""

from __future__ import annotations

import triton
import triton.language as tl

EARLY = {"launch_pdl": True}
"""The compiler option of a kernel that calls `follow_predecessor` before it touches global memory."""


@triton.jit
def follow_predecessor() -> None:
    """Wait until the stream's earlier work is done and visible, and let the next kernel start as early as this one."""
    code: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
    tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)
