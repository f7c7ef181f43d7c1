"""Define `rms_norm` and `layer_norm`."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops.ops import checks
from torch_tunedops.ops.vector import autocast, shapes
from torch_tunedops.ops.vector.gradients import by_kernel, gradient_layouts, training
from torch_tunedops.ops.vector.norm import reference
from torch_tunedops.ops.vector.norm.task import NormBackwardTask, NormTask
from torch_tunedops.ops.vector.operation import Operation
from torch_tunedops.tuning.calls import Layout

Tensor = torch.Tensor
_SHIFT = 5  # Its place among the arguments.


def _outputs(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, scale: Tensor | None, shift: Tensor | None
) -> list[Layout]:
    tensors = {"input": input, "weight": weight, "bias": bias, "scale": scale, "shift": shift}
    checks.check_floating(**tensors)
    checks.check_devices(**tensors)
    checks.check_rank(input, 1)
    checks.check_vectors(input.shape[-1], weight=weight, bias=bias)
    checks.check_expands(input.shape, scale=scale, shift=shift)
    return [shapes.dense(input.shape, input.dtype)]


def _rms_outputs(input: Tensor, weight: Tensor | None, eps: float) -> list[Layout]:
    return _outputs(input, weight, None, eps, None, None)


RMS_NORM_BACKWARD = Operation(
    "rms_norm_backward", gradient_layouts(_rms_outputs), reference.rms_norm_backward, NormBackwardTask
)
RMS_NORM_BACKWARD.define_backward("Tensor input, Tensor? weight, float eps")

RMS_NORM = Operation("rms_norm", _rms_outputs, reference.rms_norm, NormTask)
RMS_NORM.define(
    "rms_norm(Tensor input, Tensor? weight=None, float eps=1e-06) -> Tensor",
    lambda input, weight=None, eps=1e-6: (input, weight, eps),
    training(RMS_NORM, by_kernel(RMS_NORM_BACKWARD)),
    lambda dtype, input, weight, eps: (autocast.as_input_of("rms_norm", input), weight, eps),
)


def _layer_autocast(dtype: torch.dtype, input: Tensor, *rest: Any) -> tuple[Any, ...]:
    return autocast.promoted(autocast.as_input_of("layer_norm", input), *rest[3:]), *rest


LAYER_NORM_BACKWARD = Operation(
    "layer_norm_backward", gradient_layouts(_outputs), reference.layer_norm_backward, NormBackwardTask
)
LAYER_NORM_BACKWARD.define_backward(
    "Tensor input, Tensor? weight, Tensor? bias, float eps, Tensor? scale, Tensor? shift"
)

LAYER_NORM = Operation("layer_norm", _outputs, reference.layer_norm, NormTask)
LAYER_NORM.define(
    "layer_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, Tensor? scale=None,"
    " Tensor? shift=None) -> Tensor",
    lambda input, weight=None, bias=None, eps=1e-5, *, scale=None, shift=None: (input, weight, bias, eps, scale, shift),
    training(LAYER_NORM, by_kernel(LAYER_NORM_BACKWARD), lambda args, needed: [_SHIFT]),
    _layer_autocast,
)
