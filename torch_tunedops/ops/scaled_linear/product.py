"""The private op `_scaled_product`: `linear` on an input and a weight that are both 8-bit already."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library import checks, registry
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.ops.matmul import describe, shapes
from torch_tunedops.ops.matmul.problem import GATED, Scaling
from torch_tunedops.ops.scaled_linear import native
from torch_tunedops.ops.scaled_linear.implementation import ScaledHopper, ScaledPortable, ScaledThin
from torch_tunedops.ops.scaled_linear.tunable import ScaledTunable
from torch_tunedops.runtime.layout import FLOATS, LARGEST, Layout, dense, dtype_name
from torch_tunedops.tuning.contract import Unsupported
from torch_tunedops.tuning.tabulate import Region, meta

Tensor = torch.Tensor
E4M3 = torch.float8_e4m3fn

_LONGEST_INTEGER_SUM = 2**31 // 128**2


def multiplies(arch: Arch, dtype: torch.dtype) -> bool:
    """Say whether the matrix units take this 8-bit dtype."""
    return arch.has_matrix_units and (dtype == torch.int8 or arch.has_e4m3)


def check_weight(input: Tensor, weight: Tensor, weight_scale: Tensor) -> None:
    if weight.dtype not in LARGEST:
        raise RuntimeError(f"weight must be float8_e4m3fn or int8, but is {weight.dtype}")
    if weight.dim() != 2:
        raise RuntimeError(f"weight must have 2 dims, but has shape {tuple(weight.shape)}")
    if weight_scale.dtype not in (*FLOATS, torch.float64):
        raise RuntimeError(
            f"weight_scale must have a floating-point dtype of 16 bits or more, but is {weight_scale.dtype}"
        )
    checks.check_devices(input=input, weight=weight, weight_scale=weight_scale)
    n, shape = weight.shape[0], tuple(weight_scale.shape)
    for_each = 1 <= len(shape) <= 2 and checks.known(shape[0] == n) and all(checks.known(x == 1) for x in shape[1:])
    if not (for_each or checks.known(weight_scale.numel() == 1)):
        raise RuntimeError(f"weight_scale must be a scalar or have shape ({n},) or ({n}, 1), but has shape {shape}")


class ScaledProduct(OpaqueOp):
    """`dtype` names the result's, unless it has a residual. A result in e4m3 comes with the scales of its rows.

    `fast_accum` is `use_fast_accum` of `torch._scaled_mm`.
    """

    schema = (
        "_scaled_product(Tensor input, Tensor input_scale, Tensor weight, Tensor weight_scale, Tensor? bias,"
        " str? activation, Tensor? gate, Tensor? residual, str dtype, bool fast_accum) -> Tensor[]"
    )
    name = "scaled_linear"
    implementations = (ScaledThin, ScaledHopper, ScaledPortable)
    reference = native = empty = staticmethod(native.product)

    def outputs(
        self,
        input: Tensor,
        input_scale: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        activation: str | None,
        gate: Tensor | None,
        residual: Tensor | None,
        dtype: str,
        fast_accum: bool,
    ) -> list[Layout]:
        check_weight(input, weight, weight_scale)
        shape, result = (
            shapes.affine_shape(input, weight, bias, activation, gate, residual),
            getattr(torch, dtype, None),
        )
        rows = math.prod(input.shape[:-1])
        if input.dtype != weight.dtype or result not in (*FLOATS, E4M3):
            raise RuntimeError(f"there is no product of {input.dtype} and {weight.dtype} in {dtype}")
        if checks.known(input_scale.numel() != 1) and checks.known(input_scale.numel() != rows):
            raise RuntimeError(f"input_scale must be a scalar or have {rows} entries, but has {input_scale.numel()}")
        if result != E4M3:
            return [dense(shape, result if residual is None else residual.dtype)]
        if activation in GATED or gate is not None or residual is not None:
            raise RuntimeError("an 8-bit result can have no gate and no residual")
        return [dense(shape, result), dense((*shape[:-1], 1), torch.float32)]

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> ScaledTunable:
        input, input_scale, weight, weight_scale, bias, activation, gate, residual, dtype, fast_accum = args
        out, scales = self.outputs(*args)[0], (input_scale, weight_scale)
        checks.require_readable(*scales, bias, gate, residual)
        if not (multiplies(arch, input.dtype) and (out.dtype != E4M3 or arch.has_e4m3)):
            raise Unsupported(f"{arch.name} has no matrix units for {dtype_name(E4M3)}")
        if not all(x.dtype == torch.float32 and x.is_contiguous() and x.device == device for x in scales):
            raise Unsupported("the kernels take contiguous scales in float32, on the device")
        if input.dtype == torch.int8 and input.shape[-1] >= _LONGEST_INTEGER_SUM:
            raise Unsupported("the sum could overflow int32")
        problem = describe.affine(input, weight, bias, activation, gate, residual, out)
        if problem.quantizes and (problem.slices > 1 or not problem.a.column == problem.b.row == 1):
            raise Unsupported("an 8-bit result needs factors that are matrices of contiguous rows")
        steps = int(input_scale.numel() > 1), int(weight_scale.numel() > 1)
        scaling = Scaling(steps, getattr(torch, dtype), promotes=input.dtype == E4M3 and not fast_accum)
        return ScaledTunable(self, arch, device, replace(problem, scaling=scaling))

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        def task(dtype: torch.dtype, m: int, n: int, k: int, activation: str | None = None, added: bool = False) -> Any:
            factors = meta(m, k, dtype=dtype), meta(m, 1, dtype=torch.float32), meta(n, k, dtype=dtype)
            terms = (meta(n), meta(m, n)) if added else (None, None)
            return self.task_on(
                arch, device, *factors, meta(n, dtype=torch.float32), meta(n), activation, *terms, "bfloat16", True
            )

        large, found = {"m": {"min": 2048}, "n": {"min": 1024}}, []
        for dtype in (x for x in LARGEST if multiplies(arch, x)):
            entries: list[tuple[dict[str, Any], list[Any]]] = [
                (large | {"fused": False}, [task(dtype, 4608, 3072, 3072), task(dtype, 32760, 1536, 1536)]),
                (large, [task(dtype, 4096, 12288, 3072, "gelu_tanh"), task(dtype, 4096, 3072, 12288, added=True)]),
                ({"m": {"min": 64}}, [task(dtype, 512, 3072, 3072), task(dtype, 512, 3072, 12288, added=True)]),
            ]
            usual = {"aligned": True, "dtype": dtype_name(dtype)}
            found += [Region("default", usual | when, tasks, {"fused": False}) for when, tasks in entries]
        return found

    def flops(self, input: Sequence[int], input_scale: Any, weight: Sequence[int], *others: Any, out_shape: Any) -> int:
        return 2 * math.prod(input[:-1]) * math.prod(weight)


SCALED_PRODUCT = registry.register(ScaledProduct())
