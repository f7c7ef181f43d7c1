"""`torch.ops.tuned.add`, `gated_residual` and `gated_activation`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops.library import autocast, checks, registry, transforms
from torch_tunedops.library.batching import Batch
from torch_tunedops.library.gradients import Gradients, owned
from torch_tunedops.library.op import Op
from torch_tunedops.library.ranges import narrows, widened
from torch_tunedops.library.sharding import Split, along
from torch_tunedops.ops.vector import shapes
from torch_tunedops.ops.vector.elementwise.implementation import ElementwiseKernel
from torch_tunedops.ops.vector.tunable import Entry, VectorOp
from torch_tunedops.primitives import activations
from torch_tunedops.primitives.activations import through_activation
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.tuning.tabulate import meta


def _outputs(dtype: torch.dtype, **tensors: torch.Tensor) -> list[Layout]:
    checks.check_devices(**tensors)
    shape = shapes.broadcast(**tensors)
    return [dense(shape, dtype, shapes.memory_order(len(shape), list(tensors.values())))]


class _Elementwise(VectorOp, Op):
    implementations = (ElementwiseKernel,)

    def vmap(self, batch: Batch) -> torch.Tensor:
        return batch.elementwise()

    def sharding(self, arguments: checks.Arguments, shape: Sequence[int]) -> list[Split]:
        return along(shape, range(len(shape)), arguments)


class _AddFunction(torch.autograd.Function):
    """Keeps neither argument alive."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, other: torch.Tensor, alpha: Any) -> torch.Tensor:
        ctx.alpha = alpha
        return owned(ADD.opaque(input, other, alpha))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        scales = ctx.needs_input_grad[1] and ctx.alpha != 1
        return grad, grad * ctx.alpha if scales else grad, None


class Add(_Elementwise):
    schema = "add(Tensor input, Tensor other, *, Scalar alpha=1) -> Tensor"
    train, per_sample = staticmethod(_AddFunction.apply), staticmethod(transforms.single_level(_AddFunction))

    def outputs(self, input: torch.Tensor, other: torch.Tensor, alpha: Any) -> list[Layout]:
        dtype = input.dtype if input.dtype == other.dtype else torch.result_type(input, other)
        if isinstance(alpha, bool) and dtype != torch.bool:
            raise RuntimeError(f"alpha may only be a bool if the result is, but that is {dtype}")
        return _outputs(dtype, input=input, other=other)

    def reference(self, input: torch.Tensor, other: torch.Tensor, alpha: Any) -> torch.Tensor:
        rounds_alpha = alpha != 1 and input.is_cpu  # To the result's dtype.
        rounds_first = rounds_alpha or narrows(input, other) or narrows(other, input)
        if rounds_first and torch.result_type(input, other) == torch.float16:
            return torch.add(input.float(), other.float(), alpha=alpha).half()
        return torch.add(input, other, alpha=alpha)

    def vmap(self, batch: Batch) -> torch.Tensor:
        """A scalar has less say in the result's dtype than the batch of them would."""
        terms = batch.aligned(*batch.batched)
        if batch.rank("input") == 0 or batch.rank("other") == 0:
            wide = torch.float32 if batch.sample.dtype == torch.float16 else batch.sample.dtype  # A scalar may not fit.
            terms = {name: (batch.arguments | terms)[name].to(wide) for name in ("input", "other")}
            return batch.call(**terms).to(batch.sample.dtype)
        return batch.call(**terms)

    def sharding(self, arguments: checks.Arguments, shape: Sequence[int]) -> list[Split]:
        alike = arguments["input"].dtype == arguments["other"].dtype
        return super().sharding(arguments, shape) + [Split(summands=("input", "other"))] * alike

    def table_entries(self) -> list[Entry]:
        wan, sdxl = meta(1, 32760, 1536), meta(2, 320, 128, 128, dtype=torch.float16)
        return [({}, [(wan, wan, 1), (sdxl, meta(2, 320, 1, 1, dtype=torch.float16), 1)])]


class _GatedResidualFunction(torch.autograd.Function):
    """Keeps a factor alive only for the other's gradient, and never the residual."""

    @staticmethod
    def forward(ctx: Any, residual: torch.Tensor, input: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        _, needs_input, needs_gate = ctx.needs_input_grad
        ctx.save_for_backward(gate if needs_input else None, input if needs_gate else None)
        ctx.dtype = torch.promote_types(residual.dtype, torch.promote_types(input.dtype, gate.dtype))
        return owned(GATED_RESIDUAL.opaque(residual, input, gate))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        wide = grad.to(ctx.dtype)
        return grad, *(None if factor is None else wide * factor for factor in ctx.saved_tensors)


class GatedResidual(_Elementwise):
    schema = "gated_residual(Tensor residual, Tensor input, Tensor gate) -> Tensor"
    train = staticmethod(_GatedResidualFunction.apply)
    per_sample = staticmethod(transforms.single_level(_GatedResidualFunction))

    def outputs(self, residual: torch.Tensor, input: torch.Tensor, gate: torch.Tensor) -> list[Layout]:
        checks.check_floating(residual=residual, input=input, gate=gate)
        return _outputs(residual.dtype, residual=residual, input=input, gate=gate)

    def reference(self, residual: torch.Tensor, input: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        terms = residual, input, gate
        if input.dtype == torch.float16 and all(
            x.dim() and x.layout == torch.strided and not x.is_nested for x in terms
        ):
            return torch.addcmul(residual, gate, input).to(residual.dtype)  # One op needs no copies in float32.
        return (widened(residual) + widened(gate) * widened(input)).to(residual.dtype)

    def autocast(self, dtype: torch.dtype, residual: torch.Tensor, *factors: torch.Tensor) -> tuple[Any, ...]:
        return autocast.promoted(residual, *factors), *factors

    def table_entries(self) -> list[Entry]:
        wan, flux = meta(1, 32760, 1536), meta(1, 4608, 3072)
        return [({}, [(wan, wan, meta(1, 1, 1536, dtype=torch.float32)), (flux, flux, meta(1, 1, 3072))])]


class GatedActivation(_Elementwise):
    schema = "gated_activation(Tensor value, Tensor gate, str activation) -> Tensor"

    def outputs(self, value: torch.Tensor, gate: torch.Tensor, activation: str) -> list[Layout]:
        activations.require_known(activation, activations.FUNCTIONS)
        checks.check_floating(value=value, gate=gate)
        return _outputs(value.dtype, value=value, gate=gate)

    def reference(self, value: torch.Tensor, gate: torch.Tensor, activation: str) -> torch.Tensor:
        factor = value if gate.dim() else widened(value)
        return (factor * activations.FUNCTIONS[activation](widened(gate))).to(value.dtype)

    def backward(self, grad: torch.Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
        value, gate, activation = args
        to_value = self.opaque(grad, gate, activation) if needed[0] else None
        if not needed[1]:
            return to_value, None, None
        gate = widened(gate)
        to_activated = (grad.to(torch.promote_types(grad.dtype, gate.dtype)) * value).sum_to_size(gate.shape)
        return to_value, through_activation(to_activated.to(gate.device, gate.dtype), gate, activation), None

    def unread(self, args: Sequence[Any], needed: Sequence[bool]) -> list[int]:
        return [] if needed[1] else [0]

    def autocast(self, dtype: torch.dtype, value: torch.Tensor, gate: torch.Tensor, name: str) -> tuple[Any, ...]:
        return autocast.promoted(value, gate), gate, name

    def table_entries(self) -> list[Entry]:
        return [({}, [(*meta(2, 4096, 5120, dtype=torch.float16).chunk(2, -1), "gelu")])]


ADD = registry.register(Add())
GATED_RESIDUAL = registry.register(GatedResidual())
GATED_ACTIVATION = registry.register(GatedActivation())
