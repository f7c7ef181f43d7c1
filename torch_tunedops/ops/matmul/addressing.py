"""How the plain Triton kernels reach memory through pointers.

An operand's strides are (outer, batch, pitch, step). A step of 1 is left out, so that the compiler sees it, and then
so is the pitch of an operand that is the same for every row.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def addresses(operand: tl.tuple, matrix: tl.tensor, batch: tl.tensor, lines: tl.tensor, along: tl.tensor) -> tl.tensor:
    """`operand` is a pointer and its strides. `lines` and `along` are indices that broadcast together."""
    strides = operand[1]
    pointers = operand[0] + matrix // batch * strides[0] + matrix % batch * strides[1]
    if len(strides) > 2:
        pointers = pointers + lines * strides[2]
    return pointers + (along * strides[3] if len(strides) > 3 else along)


@triton.jit
def stride(strides: tl.tuple, BETWEEN_LINES: tl.constexpr) -> tl.tensor:
    if BETWEEN_LINES:
        return strides[2]
    elif len(strides) > 3:
        return strides[3]
    else:
        return 1
