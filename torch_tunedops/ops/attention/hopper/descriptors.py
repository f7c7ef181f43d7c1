"""How the Hopper kernels describe a tensor to TMA."""

from __future__ import annotations

from torch_tunedops.ops.attention.problem import PLAIN, Problem, Strides
from torch_tunedops.tuning.launch import Descriptor


def blocks(
    p: Problem, tensor: int, strides: Strides, shape: tuple[int, int, int], block: tuple[int, int]
) -> Descriptor:
    """Describe blocks of rows and columns. `shape` is (heads, length, dim).

    TMA clips only at the end of a dim, and a packed sequence must neither read nor write its neighbour. So there the
    first coordinate slides the rows along the tensor: at n they end with token n - 1. See `tiles.coordinates`.
    """
    from triton.experimental.gluon.language import NVMMASharedLayout

    layout, length = NVMMASharedLayout(min(128, 2 * block[1]), 16, rank=4), shape[1]
    if not (p.variant or PLAIN).sequences:
        return Descriptor(tensor, p.dtype, (p.batch, *shape), (*strides[1:4], 1), (1, 1, *block), layout)
    sliding = (strides.row, strides.head, strides.row, 1)
    return Descriptor(tensor, p.dtype, (length + 1, *shape), sliding, (1, 1, *block), layout, -length * strides.row)
