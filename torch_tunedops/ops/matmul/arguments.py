"""A problem's tensors and sizes as kernel arguments."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.matmul.problem import Operand, Problem
from torch_tunedops.runtime.launch import Descriptor, Pointer, Scalar
from torch_tunedops.runtime.layout import ALIGNMENT


def factors(p: Problem) -> dict[str, Any]:
    """Give `a` and `b` by pointer, with the strides along and between their lines."""
    return {
        **_by_pointer("a", "a", p.a, (p.a.pitch,) if p.a.step == 1 else (p.a.pitch, p.a.step)),
        **_by_pointer("b", "b", p.b, (p.b.pitch,) if p.b.step == 1 else (p.b.pitch, p.b.step)),
    }


def _term(name: str, tensor: str, x: Operand | None) -> dict[str, Any]:
    if x is None:
        return {name: None, f"{name}_strides": None}
    return _by_pointer(name, tensor, x, (x.row, x.column) if x.column != 1 else (x.row,) if x.row else ())


def _by_pointer(name: str, tensor: str, x: Operand, strides: tuple[int, ...]) -> dict[str, Any]:
    """See `addressing` for the strides that are left out."""
    divisor = ALIGNMENT // x.dtype.itemsize if x.aligned and len(strides) < 2 else 1
    pointer = Pointer(tensor, x.dtype, divisor > 1)
    return {name: pointer, f"{name}_strides": Scalar((x.outer, x.batch, *strides), "i64", divisor)}


def sizes(p: Problem) -> dict[str, Scalar]:
    """A masked access can be 16 bytes wide only if its bound is known to fall between two of them."""
    unit = ALIGNMENT // p.dtype.itemsize
    whole = {
        "m": p.a.aligned and p.a.transposed,
        "n": p.out_aligned,
        "k": (p.a.aligned and not p.a.transposed) or (p.b.aligned and p.b.transposed),
    }
    return {"batch": Scalar(p.batch)} | {x: Scalar(getattr(p, x), "i32", unit if whole[x] else 1) for x in whole}


def epilogue(p: Problem, arch: Arch) -> dict[str, Any]:
    return {
        "out": Pointer("out", p.out_dtype, True),
        "saved": Pointer("saved", p.dtype, True) if p.saves else None,
        **_term("bias", "bias", p.bias),
        **_term("gate", "gate", p.gate),
        **_term("residual", "residual", p.residual),
        **{name: p.scaling and Pointer(name, torch.float32) for name in ("a_scale", "b_scale")},
        "out_scale": Pointer("out_scale", torch.float32) if p.quantizes else None,
        "scale_steps": p.scaling and Scalar(p.scaling.steps),
        **sizes(p),
        "ACTIVATION": p.function,
        "HALVES": p.halves,
        "FLOAT16": p.dtype == torch.float16 and bool(p.activation or p.gate or p.residual),
        "FAST_MATH": arch.vendor == "nvidia" and not p.is_float32,
    }


def by_descriptor(p: Problem, tensor: str, x: Operand, size: tuple[int, int], block: tuple[int, int]) -> Descriptor:
    """Describe matrices of `size` as (batch, 1, lines, length). One that the batch shares is a batch of one."""
    (lines, length), box = (size[::-1], block[::-1]) if x.transposed else (size, block)
    pitch = x.pitch or length
    shape, strides = (p.batch if x.batch else 1, 1, lines, length), (x.batch or pitch, pitch, pitch, 1)
    return Descriptor(tensor, x.dtype, shape, strides, (1, 1, *box))


def out_by_descriptor(p: Problem, block: tuple[int, int]) -> Descriptor:
    return _dense(p, "out", p.out_dtype, 1, block)


def saved_by_descriptor(p: Problem, block: tuple[int, int]) -> Descriptor | None:
    return _dense(p, "saved", p.dtype, p.halves, block) if p.saves else None


def _dense(p: Problem, tensor: str, dtype: torch.dtype, halves: int, block: tuple[int, int]) -> Descriptor:
    """The halves are a dim of their own, so that a store is clipped where the first one ends."""
    strides = (p.m * halves * p.n, p.n, halves * p.n, 1)
    return Descriptor(tensor, dtype, (p.batch, halves, p.m, p.n), strides, (1, 1, *block))
