"""Packed sequences through `flash_attn_varlen_func` in each precision, beside SDPA on one sequence after another."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F

import torch_tunedops as tt
from benchmarks.attention import speed
from benchmarks.attention.contenders import CONTENDERS
from benchmarks.attention.reference import Reference
from benchmarks.attention.sparse_cases import SparseCase
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable

METHOD = "SDPA makes one call for each sequence, and its results are not joined. The error is the last sequence's"


def measure(case: SparseCase, device: str, *, effort: Effort) -> Json:
    arguments, names = case.arguments(device), ("query", "key", "value")
    pieces = zip(*(arguments[name].split(case.lengths, 2) for name in names), strict=True)
    sequences = [arguments | dict(zip(names, tensors, strict=True)) for tensors in pieces]
    tensors = [arguments[name][0].transpose(0, 1) for name in names]
    starts = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)
    attend: Any = functools.partial(tt.flash_attn_varlen_func, *tensors, starts, starts, *2 * [max(case.lengths)])

    def theirs() -> torch.Tensor:
        return [F.scaled_dot_product_attention(**sequence) for sequence in sequences][-1]

    def ours() -> torch.Tensor:
        return attend()[None, -case.lengths[-1] :].transpose(1, 2)

    runnables = {"sdpa": Runnable(theirs, contextlib.nullcontext)}
    runnables |= {name: Runnable(ours, CONTENDERS[name].context) for name in ("default", "int8", "fp8")}
    reference = Reference(**sequences[-1])
    entrants = {name: (runnable, reference) for name, runnable in runnables.items()}
    return {"lengths": list(case.lengths), "contenders": speed.compare(entrants, case.flops, effort, device)}
