"""All that one call does on the device: the buffers that it allocates, and its launches in order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from torch_tunedops._compat import pytorch
from torch_tunedops.runtime.launch import Launch
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.runtime.resources import Resources, resources

Tensors = Mapping[str, Any]
"""A call's arguments and buffers by name."""

Empty = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]
"""Allocates a buffer on the current device, given its shape, strides and dtype."""

FIRST = operator.itemgetter(0)


@dataclass(frozen=True)
class Program:
    """It holds no tensors, and compiles without a GPU. A launch's pointers name an input or a buffer.

    Attributes:
        inputs: names for the call's first arguments.
        buffers: the outputs and any scratch space, which each call allocates.
        results: makes the call's result from the list of buffers. By default it is the first.
        initialise: fills the buffers that the kernels do not write whole.
    """

    inputs: Sequence[str]
    buffers: Mapping[str, Layout]
    launches: Sequence[Launch]
    results: Callable[[list[torch.Tensor]], Any] = FIRST
    initialise: Callable[[Tensors], object] | None = None

    def compile(self, target: GPUTarget) -> Resources:
        """Return the most that any of the kernels needs. May be called from several threads."""
        needs = [resources(launch.compile(target)) for launch in self.launches]
        return Resources(max(need.shared for need in needs), max(need.spilled for need in needs))

    def prepare(self, target: GPUTarget) -> None:
        """Leave nothing for `bind` to compile. It needs Triton's driver, and may be called from several threads."""
        for launch in self.launches:
            launch.prepare(target)

    def bind(self, target: GPUTarget | None, device: torch.device, empty: Empty | None = None) -> Callable[..., Any]:
        """Return a function of the call's arguments. With no target, it runs Triton's interpreter.

        The function has this program as its attribute `program`. If its result is its first buffer, it takes that as
        `out` too. Its source is generated, since a loop over the operands would take longer than the launch.
        """
        names, scope = (*self.buffers, *self.inputs), dict[str, Any]()

        def keep(value: object) -> str:
            scope[name := f"kept{len(scope)}"] = value
            return name

        tensors = [f"t{index}" for index in range(len(names))]
        buffers, inputs = tensors[: len(self.buffers)], tensors[len(self.buffers) :]
        by_name = "{" + ", ".join(f"{name!r}: {x}" for name, x in zip(names, tensors, strict=True)) + "}"
        allocate, body = keep(empty or pytorch.allocator(device)), []
        if target is not None or device.type == "cuda":
            current_device, current_stream = map(keep, pytorch.cuda_getters())
            body += [
                f"if {current_device}() != {device.index}:",
                f"    with {keep(torch.cuda.device)}({device.index}): return run({', '.join(inputs)}, out=out)",
                f"stream = {current_stream}({device.index})",
            ]
        for name, x in zip(buffers, self.buffers.values(), strict=True):
            new = f"{allocate}({keep(tuple(x.shape))}, {keep(tuple(x.strides))}, {keep(x.dtype)})"
            is_result = self.results is FIRST and name == buffers[0]
            body.append(f"{name} = {new} if out is None else out" if is_result else f"{name} = {new}")
        if self.initialise is not None:
            body.append(f"{keep(self.initialise)}({by_name})")
        for launch in self.launches:
            interpreted = f"{keep(launch.interpret)}({by_name})"
            body.append(interpreted if target is None else launch.statement(target, device, names, keep))
        body.append(f"return {keep(self.results)}([{', '.join(buffers)}])")
        # A call may have more arguments than there are inputs, or fewer.
        exec("\n    ".join([f"def run({''.join(f'{x}=None, ' for x in inputs)}*_, out=None):", *body]), scope)
        scope["run"].program = self
        return scope["run"]
