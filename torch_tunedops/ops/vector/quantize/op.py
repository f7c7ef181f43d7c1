"""The private op `_quantize`, which prepares the input of an 8-bit linear."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops.library import registry
from torch_tunedops.library.trial import Expected
from torch_tunedops.ops.vector.norm.op import LAYER_NORM, RMS_NORM
from torch_tunedops.ops.vector.quantize.implementation import QuantizeKernel
from torch_tunedops.ops.vector.quantize.kernel import SMALLEST_SCALE
from torch_tunedops.ops.vector.tunable import Entry, VectorOp
from torch_tunedops.runtime.layout import LARGEST, PRECISIONS, Layout, dense
from torch_tunedops.tuning.tabulate import meta

Tensor = torch.Tensor

NO_NORM = (None, None, None, 0.0, None, None)
"""The arguments after `precision`, for rows that are rounded as they are."""


class Quantize(VectorOp):
    """It returns the rows in 8 bits and their scales. `norm` names the op that comes first, and takes the rest."""

    schema = (
        "_quantize(Tensor input, str precision, str? norm, Tensor? weight, Tensor? bias, float eps, Tensor? scale,"
        " Tensor? shift) -> (Tensor, Tensor)"
    )
    implementations = (QuantizeKernel,)

    def outputs(self, input: Tensor, precision: str, norm: str | None, *rest: Any) -> list[Layout]:
        if precision not in PRECISIONS or norm not in (None, LAYER_NORM.name, RMS_NORM.name):
            raise RuntimeError(f"there is no precision {precision!r} with a norm {norm!r}")
        LAYER_NORM.outputs(input, *rest)
        return [dense(input.shape, PRECISIONS[precision]), dense((*input.shape[:-1], 1), torch.float32)]

    def reference(self, input: Tensor, precision: str, *norm: Any) -> tuple[Tensor, Tensor]:
        return quantized(input if norm[0] is None else _normed(input.float(), *norm), PRECISIONS[precision])

    def expected(self, input: Tensor, precision: str, *norm: Any) -> list[Expected]:
        """An entry may be off by half a step: in int8 that is 0.5, and in e4m3 about 2.7% on average."""
        x = _normed(input.double(), *norm)
        scales = x.abs().amax(-1, keepdim=True) / LARGEST[PRECISIONS[precision]]
        x /= scales
        entries = (
            Expected(x, 0.51, order=torch.inf) if precision == "int8" else Expected(x, 0.03 * float(x.norm()) + 16)
        )
        return [entries, Expected(scales, 1e-4 * float(scales.norm()), 1)]

    def table_entries(self) -> list[Entry]:
        x, vector = meta(1, 4608, 3072), meta(1, 1, 3072)
        plain = [(x, "fp8", *NO_NORM), (meta(1, 4608, 12288), "int8", *NO_NORM)]
        return [({}, [*plain, (x, "fp8", LAYER_NORM.name, None, None, 1e-6, vector, vector)])]


def quantized(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Round each row to `dtype` with PyTorch's ops. Return the rows, and the float32 scales that restore them."""
    scales = (x.abs().amax(-1, keepdim=True).float() / LARGEST[dtype]).clamp(min=SMALLEST_SCALE.value)
    rows = (x / scales).clamp_(-LARGEST[dtype], LARGEST[dtype])  # PyTorch would turn 470 into NaN.
    return (rows.round_() if dtype == torch.int8 else rows).to(dtype), scales


def _normed(x: Tensor, norm: str | None, weight: Any, bias: Any, eps: float, scale: Any, shift: Any) -> Tensor:
    weight, bias, scale, shift = (y if y is None else y.to(x.dtype) for y in (weight, bias, scale, shift))
    if norm is not None:
        x = (
            LAYER_NORM.reference(x, None, None, eps, None, None)
            if norm == LAYER_NORM.name
            else RMS_NORM.reference(x, None, eps)
        )
    x = x if weight is None else x * weight
    x = x if bias is None else x + bias
    x = x if scale is None else x * (1 + scale)
    return x if shift is None else x + shift


QUANTIZE = registry.register(Quantize())
