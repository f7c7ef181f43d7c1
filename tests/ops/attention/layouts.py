"""Ways to store the same (B, H, S, D) numbers. Whatever lies between them is NaN, so a stray read shows."""

import math

import torch


def _inside(x, shape, index):
    return x.new_full(shape, True if x.dtype == torch.bool else math.nan)[index].copy_(x)


def stored_as(*order):
    return lambda x: x.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def cut_from_wider(x):
    """Rows start on multiples of 16 bytes, with NaN on both sides and after the last."""
    *lead, rows, dim = x.shape
    shape = (*lead, rows + 3, -(-dim // 8) * 8 + 16)
    return _inside(x, shape, (..., slice(rows), slice(8, 8 + dim)))


def every_other_row(x):
    return _inside(x, (*x.shape[:-2], 2 * x.shape[-2], x.shape[-1]), (..., slice(None, None, 2), slice(None)))


def every_other_column(x):
    return _inside(x, (*x.shape[:-1], 2 * x.shape[-1]), (..., slice(None, None, 2)))


def odd_row_stride(x):
    return _inside(x, (*x.shape[:-1], x.shape[-1] + 1), (..., slice(x.shape[-1])))


def one_element_in(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


ALIGNED = {
    "BHSD": stored_as(0, 1, 2, 3),
    "BSHD": stored_as(0, 2, 1, 3),
    "SBHD": stored_as(2, 0, 1, 3),
    "HBSD": stored_as(1, 0, 2, 3),
    "wider": cut_from_wider,
    "every other row": every_other_row,
}
UNALIGNED = {
    "BHDS": stored_as(0, 1, 3, 2),
    "every other column": every_other_column,
    "odd row stride": odd_row_stride,
    "one element in": one_element_in,
}
ALL = ALIGNED | UNALIGNED
