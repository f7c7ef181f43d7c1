"""`torch.ops.tuned.scaled_linear`: `linear` with an e4m3 or int8 weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import detect
from torch_tunedops.library import checks, registry
from torch_tunedops.library.autocast import autocast_to
from torch_tunedops.library.batching import Batch
from torch_tunedops.library.gradients import owned
from torch_tunedops.library.op import Op
from torch_tunedops.library.sharding import Split, along
from torch_tunedops.ops.matmul import native as products
from torch_tunedops.ops.matmul import shapes
from torch_tunedops.ops.matmul.op import LINEAR
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.ops.scaled_linear import native
from torch_tunedops.ops.scaled_linear.product import SCALED_PRODUCT, check_weight, multiplies
from torch_tunedops.ops.vector.quantize.op import NO_NORM, QUANTIZE, quantized
from torch_tunedops.runtime.layout import FLOATS, PRECISIONS, Layout, dense, dtype_name

Tensor = torch.Tensor

PRECISION_OF = {dtype: name for name, dtype in PRECISIONS.items()}


def rounds_input(input: Tensor, dtype: torch.dtype) -> bool:
    """Say whether a call on `input` multiplies in 8 bits. Otherwise only the weight is stored so."""
    return input.dtype in FLOATS and multiplies(detect(input.device), dtype)


class ScaledLinear(Op):
    """A call is one of `_quantize` and one of `_scaled_product`, each with a search of its own."""

    schema = (
        "scaled_linear(Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias=None, *, str? activation=None,"
        " Tensor? gate=None, Tensor? residual=None) -> Tensor"
    )

    def outputs(self, input: Tensor, weight: Tensor, weight_scale: Tensor, bias: Any, *epilogue: Any) -> list[Layout]:
        _check(input, weight, weight_scale, bias)
        return [dense(shapes.affine_shape(input, weight, bias, *epilogue), shapes.linear_dtype(input, epilogue[-1]))]

    def reference(self, input: Tensor, weight: Tensor, weight_scale: Tensor, bias: Any, *epilogue: Any) -> Tensor:
        """The rounding of the input has a slope of 1."""
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        if rounds_input(input, weight.dtype) and input.numel():
            rows, scales = quantized(x.detach(), weight.dtype)
            x = x + (rows.float() * scales - x.detach())
        x = x @ (weight.detach().to(x.dtype) * weight_scale.reshape(-1, 1).to(x)).t()
        return products.finish(x if bias is None else x + bias, *epilogue).to(shapes.linear_dtype(input, epilogue[-1]))

    def run(self, input: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, *epilogue: Any) -> Tensor:
        # The two ops below check the rest, and only on a call's first visit.
        if (
            weight.dtype not in PRECISION_OF
            or input.dtype not in FLOATS
            or (bias is not None and bias.dtype != input.dtype)
        ):
            self.outputs(input, weight, weight_scale, bias, *epilogue)
        if not rounds_input(input, weight.dtype):
            check_weight(input, weight, weight_scale)
            return LINEAR.run(input, native.dequantized(weight, weight_scale, input.dtype), bias, *epilogue)
        if weight_scale.dtype != torch.float32 or weight_scale.is_cpu != input.is_cpu:
            check_weight(input, weight, weight_scale)
            weight_scale = weight_scale.to(input.device, torch.float32)
        rows = QUANTIZE.run(input, PRECISION_OF[weight.dtype], *NO_NORM)
        parameters = weight, weight_scale.contiguous(), bias
        return SCALED_PRODUCT.run(*rows, *parameters, *epilogue, dtype_name(input.dtype), True)[0]

    def differentiable(self, input: Tensor, weight: Tensor, weight_scale: Tensor, *rest: Any) -> Tensor:
        self.outputs(input, weight, weight_scale, *rest)
        if torch.is_grad_enabled() and weight.requires_grad:
            raise RuntimeError("weight is 8-bit and so has no gradient: call requires_grad_(False) on it")
        return super().differentiable(input, weight, weight_scale, *rest)

    def obstacle_to_training(self, input: Tensor, weight: Tensor, weight_scale: Tensor, *rest: Any) -> str | None:
        if weight_scale.requires_grad:
            return "the call needs the gradient of weight_scale"
        return super().obstacle_to_training(input, *rest)

    def train(self, input: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, *epilogue: Any) -> Tensor:
        x = _Product.apply(input, weight, weight_scale, bias)
        return x if all(term is None for term in epilogue) else products.finish(x, *epilogue).contiguous()

    def autocast(self, dtype: torch.dtype, input: Tensor, weight: Tensor, scale: Tensor, bias: Any, *rest: Any) -> Any:
        return autocast_to(dtype, input), weight, scale, autocast_to(dtype, bias), *rest

    def vmap(self, batch: Batch) -> Tensor:
        return batch.one_by_one() if batch.has("weight", "weight_scale", "bias") else batch.by_rows()

    def sharding(self, arguments: checks.Arguments, shape: Sequence[int]) -> list[Split]:
        """A row's scale depends on all of its features, so those are never divided."""
        terms = ("bias", "gate", "residual")
        rows = along(shape, range(len(shape) - 1), arguments, "input", *terms)
        if arguments["activation"] in GATED:
            return rows
        own = {"weight": 0} | ({} if checks.known(arguments["weight_scale"].numel() == 1) else {"weight_scale": 0})
        columns = along(shape, [len(shape) - 1], arguments, *terms)
        return rows + [replace(split, dims=split.dims | own) for split in columns]

    def flops(self, input: Sequence[int], weight: Sequence[int], *others: Any, out_shape: Any) -> int:
        return LINEAR.flops(input, weight, out_shape=out_shape)


def _check(input: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> None:
    if input.dtype not in (*FLOATS, torch.float64):
        raise RuntimeError(f"input must be float16, bfloat16, float32 or float64, but is {input.dtype}")
    check_weight(input, weight, weight_scale)
    if bias is not None and bias.dtype != input.dtype:
        raise RuntimeError(f"bias must have the dtype of input, {input.dtype}, but is {bias.dtype}")


class _Product(torch.autograd.Function):
    """It keeps nothing but the weight. The input's gradient is a product in the input's own dtype."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, weight_scale)
        return owned(SCALED_LINEAR.opaque(input, weight, weight_scale, bias, None, None, None))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needs_input, _, _, needs_bias = ctx.needs_input_grad
        small, scale = ctx.saved_tensors
        weight = native.dequantized(small, scale, grad.dtype) if needs_input else None
        to_input = None if weight is None else torch.ops.tuned.matmul(grad.contiguous(), weight)
        return to_input, None, None, grad if needs_bias else None


SCALED_LINEAR = registry.register(ScaledLinear())
