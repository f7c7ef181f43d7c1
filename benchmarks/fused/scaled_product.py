"""Our plain product of two 8-bit factors, beside PyTorch's."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace

import torch

from benchmarks.fused import cases, contenders, speed
from benchmarks.fused.case import Case
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable
from torch_tunedops.cli.accuracy import SAMPLED_ROWS, Error, error_between, evenly_spaced
from torch_tunedops.ops.vector.quantize.op import quantized
from torch_tunedops.runtime.layout import PRECISIONS

Tensor = torch.Tensor

METHOD = (
    "in fp8, PyTorch's is _scaled_mm with rowwise scales, a bias and fast accumulation; in int8 it is _int_mm, which "
    "writes int32 and has no scales or bias; the error is against the exact product of the same 8-bit factors"
)


def calls(precision: str) -> list[Case]:
    return [replace(case, name=f"{case.name}, {precision}") for case in cases.eight_bit()]


def measure(case: Case, device: str, *, precision: str, effort: Effort) -> Json:
    input, weight, bias = case.arguments(device)[:3]
    a, a_scale = quantized(input.flatten(0, -2), PRECISIONS[precision])
    b, b_scale = quantized(weight, PRECISIONS[precision])

    def ours() -> Tensor:
        return torch.ops.tuned._scaled_product(a, a_scale, b, b_scale, bias, None, None, None, "bfloat16", True)[0]

    if precision == "int8":
        theirs = functools.partial(torch._int_mm, a, b.t())
    elif device == "cuda":
        factors = a, b.t(), a_scale, b_scale.view(1, -1)
        theirs = functools.partial(torch._scaled_mm, *factors, bias, out_dtype=torch.bfloat16, use_fast_accum=True)
    else:  # For a smoke run: on the CPU, `_scaled_mm` has no rowwise scales.
        theirs = functools.partial(torch.addmm, bias.float(), a.float() * a_scale, (b.float() * b_scale).t())
    runnables = {"eager": Runnable(theirs, contextlib.nullcontext), "ours": Runnable(ours, contenders.context("ours"))}
    entries = speed.compare(runnables, _Reference(a, a_scale, b, b_scale, bias), effort, device)
    return {"dtype": precision, "contenders": speed.with_speedups(entries, "eager")}


class _Reference:
    def __init__(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor) -> None:
        self._rows = evenly_spaced(len(a), SAMPLED_ROWS)
        self._sums = a.float()[self._rows].double() @ b.double().t()
        self._scaled = self._sums * a_scale[self._rows] * b_scale.t() + bias

    def error(self, result: Tensor) -> Error:
        if not result.isfinite().all():
            return Error(math.inf, math.inf)
        return error_between(result[self._rows], self._scaled if result.is_floating_point() else self._sums)
