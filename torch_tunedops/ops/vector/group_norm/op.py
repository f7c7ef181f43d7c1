"""`torch.ops.tuned.group_norm`, and its backward op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops.library import autocast, checks, registry
from torch_tunedops.library.batching import Batch
from torch_tunedops.library.gradients import Gradients
from torch_tunedops.library.op import Op
from torch_tunedops.library.ranges import widened
from torch_tunedops.library.sharding import Split, along
from torch_tunedops.ops.vector.gradients import VectorBackward, all_gradients
from torch_tunedops.ops.vector.group_norm.implementation import GroupNormBackwardKernel, GroupNormKernel, output_layout
from torch_tunedops.ops.vector.norm.reference import alike, as_gradients
from torch_tunedops.ops.vector.tunable import Entry, VectorOp
from torch_tunedops.primitives import activations
from torch_tunedops.primitives.activations import through_activation
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.tuning.tabulate import meta

Tensor = torch.Tensor
_LEAST_EPS = 2.0**-30  # PyTorch keeps `rsqrt(variance + eps)` in the input's dtype, which may be float16.


class GroupNorm(VectorOp, Op):
    schema = (
        "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *,"
        " str? activation=None) -> Tensor"
    )
    implementations = (GroupNormKernel,)

    def outputs(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        activation: str | None,
    ) -> list[Layout]:
        activations.require_known(activation, (None, *activations.FUNCTIONS))
        checks.check_floating(input=input, weight=weight, bias=bias)
        checks.check_devices(input=input, weight=weight, bias=bias)
        checks.check_rank(input, 2)
        if num_groups <= 0 or checks.known(input.shape[1] % num_groups != 0):
            raise RuntimeError(
                f"num_groups must be positive and divide the {input.shape[1]} channels, but is {num_groups}"
            )
        checks.check_vectors(input.shape[1], weight=weight, bias=bias)
        return [output_layout(input)]

    def reference(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        activation: str | None,
    ) -> Tensor:
        x, weight, bias = alike(_in_range(input, eps, activation), weight, bias)
        x = torch.group_norm(x, num_groups, weight, bias, eps)
        return (x if activation is None else activations.FUNCTIONS[activation](x)).to(input.dtype)

    def backward(self, grad: Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
        return GROUP_NORM_BACKWARD.gradients(grad, args, needed)

    def autocast(self, dtype: torch.dtype, input: Tensor, *rest: Any) -> tuple[Any, ...]:
        return autocast.as_input_of("group_norm", input), *rest

    def vmap(self, batch: Batch) -> Tensor:
        x, (samples, channels, *_) = batch.full("input"), batch.sample.shape
        if not batch.has("weight", "bias") or checks.known(batch.size == 0):
            shared = {name: None for name in ("weight", "bias") if batch.has(name)}
            return batch.call(input=x.flatten(0, 1), **shared).unflatten(0, (batch.size, samples))
        # Each entry of the batch becomes groups of its own, with its own parameters.
        vectors = {name: batch.full(name).flatten() for name in ("weight", "bias") if batch.arguments[name] is not None}
        groups = batch.size * batch.arguments["num_groups"]
        out = batch.call(input=x.transpose(0, 1).flatten(1, 2), num_groups=groups, **vectors)
        return out.unflatten(1, (batch.size, channels)).transpose(0, 1)

    def sharding(self, arguments: checks.Arguments, shape: Sequence[int]) -> list[Split]:
        return along(shape, [0], arguments, "input")

    def table_entries(self) -> list[Entry]:
        planes, last = {"fused": True, "channels_last": False}, {"fused": True, "channels_last": True}
        small = {"group_elements": {"max": 2**16}}
        return [
            (planes | small, [_call(2, 1280, 32)]),
            (planes | {"elements": {"max": 2**24}}, [_call(2, 320, 128)]),
            (planes, [_call(1, 128, 1024)]),
            (last | small, [_call(2, 1280, 32, last=True)]),
            (last, [_call(2, 320, 128, last=True), _call(1, 128, 1024, last=True)]),
        ]


GROUP_NORM = registry.register(GroupNorm())


class GroupNormBackward(VectorBackward):
    schema = (
        "_group_norm_backward(Tensor grad, Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps,"
        " str? activation, int wanted) -> Tensor[]"
    )
    forward, implementations = GROUP_NORM, (GroupNormBackwardKernel,)

    def reference(
        self,
        grad: Tensor,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        activation: str | None,
        wanted: int,
    ) -> list[Tensor]:
        tensors = alike(grad, _in_range(input, eps, activation), weight, bias)
        grad, x, w, b = (x if x is None else x.contiguous() for x in tensors)
        if w is None:  # PyTorch's backward takes the options of the bias's gradient from the weight.
            w = x.new_ones(x.shape[1])
        sizes = (x.shape[0], x.shape[1], math.prod(x.shape[2:]), num_groups)
        normed, mean, factor = torch.native_group_norm(x, w, b, *sizes, eps)
        if activation is not None:
            grad = through_activation(grad, normed, activation)
        flags = [bool(wanted >> index & 1) for index in (0, 2, 3)]
        to_input, to_weight, to_bias = torch.ops.aten.native_group_norm_backward(
            grad, x, mean, factor, w, *sizes, flags
        )
        return as_gradients(wanted, (to_input, None, to_weight, to_bias), (input, None, weight, bias))

    def table_entries(self) -> list[Entry]:
        return [({"fused": True}, all_gradients(_call(2, 320, 128), _call(1, 256, 256, last=True)))]


GROUP_NORM_BACKWARD = registry.register(GroupNormBackward())


def _in_range(input: Tensor, eps: float, activation: str | None) -> Tensor:
    return input if activation is None and eps >= _LEAST_EPS else widened(input)


def _call(batch: int, channels: int, side: int, last: bool = False) -> tuple[Any, ...]:
    x = meta(batch, side, side, channels).permute(0, 3, 1, 2) if last else meta(batch, channels, side, side)
    return x, 32, meta(channels), meta(channels), 1e-6, "silu"
