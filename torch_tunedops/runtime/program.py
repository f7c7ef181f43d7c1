"""All that one call does on the device: the buffers that it allocates, and its launches in order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from torch_tunedops.runtime.launch import Launch
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.runtime.resources import Resources, resources

Tensors = Mapping[str, Any]
"""A call's arguments and buffers by name."""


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
    results: Callable[[list[torch.Tensor]], Any] = operator.itemgetter(0)
    initialise: Callable[[Tensors], object] | None = None

    def compile(self, target: GPUTarget) -> Resources:
        """Return the most that any of the kernels needs. May be called from several threads."""
        needs = [resources(launch.compile(target)) for launch in self.launches]
        return Resources(max(need.shared for need in needs), max(need.spilled for need in needs))

    def bind(
        self, target: GPUTarget | None, device: torch.device, empty: Callable[..., torch.Tensor] = torch.empty_strided
    ) -> Callable[..., Any]:
        """Return a function of the call's arguments. With no target, it runs Triton's interpreter."""
        names, results, initialise = (*self.buffers, *self.inputs), self.results, self.initialise
        layouts = [(x.shape, x.strides, x.dtype) for x in self.buffers.values()]
        launches = [launch.bind(target, device, names) for launch in self.launches]

        def run(*args: Any) -> Any:
            buffers = [empty(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
            if initialise is not None:
                initialise(dict(zip(names, (*buffers, *args), strict=False)))
            for launch in launches:
                launch(*buffers, *args)
            return results(buffers)

        return run
