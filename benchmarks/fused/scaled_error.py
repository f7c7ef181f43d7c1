"""The error of `scaled_linear` beside that of torchao's linear, on data that is hard for 8 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from benchmarks.fused import contenders
from benchmarks.results import Json
from benchmarks.runner import Options, measure_row
from torch_tunedops.cli.accuracy import error_between
from torch_tunedops.ops.vector.quantize.op import quantized
from torch_tunedops.runtime.layout import PRECISIONS

Tensor = torch.Tensor

METHOD = (
    "relative L2 error of the finite outputs, against float64 on the bf16 input and weight before any quantising; "
    "torchao's linear is its dynamic one, eager, with a scale for each token and each output channel"
)
_M, _N = 2048, 3072
_SMOKE_DIVISOR = 64


def _as_drawn(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return input, weight


def _outliers(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    input[:, ::512] *= 100
    return input, weight


def _zero_rows(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    input[::7], weight[::11] = 0, 0
    return input, weight


_DATA: dict[str, tuple[int, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]] = {
    "Normal data": (3072, _as_drawn),
    "One channel in 512 is 100 times as large": (3072, _outliers),
    "All-zero rows in input and weight": (3072, _zero_rows),
    "Values far past 448": (3072, lambda input, weight: (input * 3000, weight)),
    "Long sums": (15360, _as_drawn),
    "Long sums of one sign": (15360, lambda input, weight: (input.abs(), weight.abs())),
}


def rows(options: Options) -> Iterator[Json]:
    for precision in PRECISIONS:
        for title, (k, alter) in _DATA.items():
            if options.keeps(name := f"{title}, {precision}"):
                shape = [size // _SMOKE_DIVISOR if options.smoke else size for size in (_M, _N, k)]
                measure = functools.partial(_measure, shape, alter, precision, options.device)
                yield measure_row({"name": name, "shape": shape}, measure)


def _measure(shape: list[int], alter: Callable[..., tuple[Tensor, Tensor]], precision: str, device: str) -> Json:
    from benchmarks import torchao_linears  # No other section needs torchao.

    (m, n, k), generator = shape, torch.Generator(device).manual_seed(0)
    input, weight = (torch.randn(count, k, device=device, generator=generator) for count in (m, n))
    input, weight = (x.bfloat16() for x in alter(input, weight * k**-0.5))
    exact = input.double() @ weight.double().t()

    def judged(result: Tensor, kernels: list[Json]) -> Json:
        finite = result.isfinite()
        error = error_between(result[finite], exact[finite])
        return {"error": error._asdict(), "not_finite": int((~finite).sum()), "kernels": kernels}

    theirs = torch.nn.Sequential(torch.nn.Linear(k, n, bias=False, device="meta"))
    theirs[0].weight = torch.nn.Parameter(weight, requires_grad=False)
    torchao_linears.quantize(theirs, precision)
    ours = functools.partial(torch.ops.tuned.scaled_linear, input, *quantized(weight, PRECISIONS[precision]))
    # Triton's interpreter rounds to e4m3 wrongly, so a smoke run has to let PyTorch's ops step in.
    with contenders.context("ours" if device == "cuda" else "default")():
        return {"contenders": {"torchao": judged(theirs(input), []), "ours": judged(*contenders.traced(ours))}}
