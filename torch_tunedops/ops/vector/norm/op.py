"""`torch.ops.tuned.rms_norm` and `torch.ops.tuned.layer_norm`, and their backward ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tunedops.library import autocast, checks, registry
from torch_tunedops.library.batching import Batch
from torch_tunedops.library.gradients import Gradients
from torch_tunedops.library.op import Op
from torch_tunedops.library.sharding import Split, along
from torch_tunedops.ops.vector.gradients import VectorBackward, all_gradients
from torch_tunedops.ops.vector.norm import reference
from torch_tunedops.ops.vector.norm.implementation import WIDEST_HELD, NormBackwardKernel, NormKernel
from torch_tunedops.ops.vector.tunable import Entry, VectorOp
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.tuning.tabulate import meta

Tensor = torch.Tensor
_HELD = {"width": {"max": WIDEST_HELD}}


class RowOp(VectorOp, Op):
    """An op that works on each row of its `input` by itself."""

    def vmap(self, batch: Batch) -> Tensor:
        return batch.by_rows()

    def sharding(self, arguments: checks.Arguments, shape: Sequence[int]) -> list[Split]:
        return along(shape, range(len(shape) - 1), arguments)


class RmsNorm(RowOp):
    schema = "rms_norm(Tensor input, Tensor? weight=None, float eps=1e-06) -> Tensor"
    implementations = (NormKernel,)
    reference = staticmethod(reference.rms_norm)

    def outputs(self, input: Tensor, weight: Tensor | None, eps: float) -> list[Layout]:
        return LAYER_NORM.outputs(input, weight, None, eps, None, None)

    def backward(self, grad: Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
        return RMS_NORM_BACKWARD.gradients(grad, args, needed)

    def autocast(self, dtype: torch.dtype, input: Tensor, *rest: Any) -> tuple[Any, ...]:
        return autocast.as_input_of("rms_norm", input), *rest

    def decomposition(self, arguments: checks.Arguments, batched: frozenset[str]) -> Callable[..., Tensor] | None:
        return (lambda x, weight, eps: _affine(self.public(x, None, eps), weight)) if "weight" in batched else None

    def table_entries(self) -> list[Entry]:
        return [
            ({"width": {"max": 256}}, [_weighted(1, 4608, 24, 128)]),
            (_HELD, [_weighted(1, 32760, 1536), _weighted(1, 8192, 5120)]),
        ]


class LayerNorm(RowOp):
    schema = (
        "layer_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, Tensor? scale=None,"
        " Tensor? shift=None) -> Tensor"
    )
    implementations = (NormKernel,)
    reference = staticmethod(reference.layer_norm)

    def outputs(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        scale: Tensor | None,
        shift: Tensor | None,
    ) -> list[Layout]:
        tensors = {"input": input, "weight": weight, "bias": bias, "scale": scale, "shift": shift}
        checks.check_floating(**tensors)
        checks.check_devices(**tensors)
        checks.check_rank(input, 1)
        checks.check_vectors(input.shape[-1], weight=weight, bias=bias)
        checks.check_expands(input.shape, scale=scale, shift=shift)
        return [dense(input.shape, input.dtype)]

    def backward(self, grad: Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
        return LAYER_NORM_BACKWARD.gradients(grad, args, needed)

    def unread(self, args: Sequence[Any], needed: Sequence[bool]) -> list[int]:
        return [self.parameters.index("shift")]

    def autocast(self, dtype: torch.dtype, input: Tensor, *rest: Any) -> tuple[Any, ...]:
        return autocast.promoted(autocast.as_input_of("layer_norm", input), *rest[3:]), *rest

    def decomposition(self, arguments: checks.Arguments, batched: frozenset[str]) -> Callable[..., Tensor] | None:
        if not batched & {"weight", "bias"}:
            return None
        return lambda x, weight, bias, eps, *rest: _affine(self.public(x, None, None, eps), weight, bias, *rest)

    def table_entries(self) -> list[Entry]:
        return [(_HELD, [_modulated(1, 32760, 1536, torch.float32), _modulated(1, 4608, 3072), _biased(2, 4096, 640)])]


RMS_NORM, LAYER_NORM = registry.register(RmsNorm()), registry.register(LayerNorm())


class RmsNormBackward(VectorBackward):
    schema = "_rms_norm_backward(Tensor grad, Tensor input, Tensor? weight, float eps, int wanted) -> Tensor[]"
    forward, implementations = RMS_NORM, (NormBackwardKernel,)
    reference = staticmethod(reference.rms_norm_backward)

    def table_entries(self) -> list[Entry]:
        return [({}, all_gradients(_weighted(1, 4608, 24, 128), _weighted(1, 8192, 1536)))]


class LayerNormBackward(VectorBackward):
    schema = (
        "_layer_norm_backward(Tensor grad, Tensor input, Tensor? weight, Tensor? bias, float eps, Tensor? scale,"
        " Tensor? shift, int wanted) -> Tensor[]"
    )
    forward, implementations = LAYER_NORM, (NormBackwardKernel,)
    reference = staticmethod(reference.layer_norm_backward)

    def table_entries(self) -> list[Entry]:
        return [({}, all_gradients(_modulated(1, 4608, 3072), _biased(2, 4096, 640)))]


RMS_NORM_BACKWARD, LAYER_NORM_BACKWARD = registry.register(RmsNormBackward()), registry.register(LayerNormBackward())


def _affine(x: Tensor, weight: Tensor | None, bias: Any = None, scale: Any = None, shift: Any = None) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = y if scale is None else y + y * scale
    return (y if shift is None else y + shift).to(x.dtype)


def _weighted(*shape: int) -> tuple[Any, ...]:
    return meta(*shape), meta(shape[-1]), 1e-6


def _biased(*shape: int) -> tuple[Any, ...]:
    vector = meta(shape[-1], dtype=torch.float16)
    return meta(*shape, dtype=torch.float16), vector, vector, 1e-5, None, None


def _modulated(batch: int, tokens: int, width: int, dtype: torch.dtype = torch.bfloat16) -> tuple[Any, ...]:
    scale, shift = meta(batch, 6, width, dtype=dtype).chunk(6, 1)[:2]
    return meta(batch, tokens, width), None, None, 1e-6, scale, shift
