"""How the Hopper kernels describe a tensor to TMA."""

from __future__ import annotations

from torch_tunedops.ops.attention.problem import PLAIN, Problem, Strides
from torch_tunedops.runtime.launch import Descriptor

LONGEST_SEQUENCE = 2**30
WIDEST_ROW = 2**34
"""In elements. Its product with `LONGEST_SEQUENCE` is 0 in a 64-bit address."""


def blocks(
    p: Problem, tensor: str, strides: Strides, shape: tuple[int, int, int], block: tuple[int, int]
) -> Descriptor:
    """Describe blocks of rows and columns. `shape` is (heads, length, dim).

    TMA clips only at the end of a dim, and a packed sequence must neither read nor write its neighbour. So there every
    sequence ends at row `LONGEST_SEQUENCE`. One dim in front steps back by that many rows, as the address wraps, and
    the next steps on to the token after the sequence's last. A base that lay before the tensor would fault.
    """
    from triton.experimental.gluon.language import NVMMASharedLayout

    heads, length, dim = shape
    sizes: tuple[int, ...] = (p.batch, *shape)
    steps: tuple[int, ...] = (*strides[1:4], 1)
    if (p.variant or PLAIN).sequences:
        sizes = (LONGEST_SEQUENCE + 1, length + 1, heads, LONGEST_SEQUENCE, dim)
        steps = (WIDEST_ROW - strides.row, strides.row, strides.head, strides.row, 1)
    layout = NVMMASharedLayout(min(128, p.dtype.itemsize * block[1]), 8 * p.dtype.itemsize, rank=len(sizes))
    return Descriptor(tensor, p.dtype, sizes, steps, (*(1 for _ in sizes[2:]), *block), layout)
