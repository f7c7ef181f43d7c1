"""The names of the tensors in a product's launches, and the buffers that every implementation has."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from torch_tunedops.ops.matmul.problem import Problem
from torch_tunedops.runtime.launch import Launch
from torch_tunedops.runtime.layout import dense
from torch_tunedops.runtime.program import FIRST, Program, Tensors

_AFTER_A = ("b", "bias", "activation", "gate", "residual", "saves", "rest")
_SCALED = ("a", "a_scale", "b", "b_scale", "bias", "activation", "gate", "residual")


def program(p: Problem, launches: Sequence[Launch], partial_sums: int = 0, reads_apart: bool = False) -> Program:
    """`partial_sums` counts the floats of scratch space. Unless the launches `reads_apart`, a seam is closed first."""
    buffers = {"out": dense(p.shape, p.out_dtype)}
    if p.quantizes:
        buffers["out_scale"] = dense((*p.shape[:-1], 1), torch.float32)
    if p.saves:
        buffers["saved"] = dense((*p.shape[:-1], p.halves * p.n), p.dtype)
    if partial_sums:
        buffers["partial"] = dense((partial_sums,), torch.float32)
    if p.scaling:
        return Program(_SCALED, buffers, launches, lambda found: found[: 1 + p.quantizes])
    results = operator.itemgetter(0, 1) if p.saves else FIRST
    if reads_apart or not p.seam:
        return Program(("a", *_AFTER_A), buffers, launches, results)
    buffers["a"] = dense((*p.shape[:-1], p.k), p.dtype)
    return Program(("first", *_AFTER_A), buffers, launches, results, _join)


def _join(tensors: Tensors) -> None:
    torch.cat([tensors["first"], tensors["rest"]], -1, out=tensors["a"])
