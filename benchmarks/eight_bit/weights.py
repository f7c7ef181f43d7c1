"""Random weights, drawn on the device in their own dtype."""

from __future__ import annotations

import copy
from typing import Any

import torch


def fill_linears(module: torch.nn.Module, seed: int) -> None:
    """As in a trained model, a linear's output is about as large as its input, so every block shows in the result."""
    generator = torch.Generator(next(module.parameters()).device).manual_seed(seed)
    for linear in module.modules():
        if isinstance(linear, torch.nn.Linear):
            for parameter in linear.parameters():
                parameter.normal_(std=linear.in_features**-0.5, generator=generator)


def size_of(module: torch.nn.Module) -> int:
    """Count bytes, also those inside torchao's tensors."""

    def size(x: Any) -> int:
        wraps = hasattr(x, "__tensor_flatten__")
        return sum(size(getattr(x, name)) for name in x.__tensor_flatten__()[0]) if wraps else x.nbytes

    return sum(size(x) for x in (*module.parameters(), *module.buffers()))


class Mould:
    """Makes more blocks like one, each with linears of its own. It holds none of that one's linears' weights."""

    def __init__(self, block: torch.nn.Module) -> None:
        self._device = next(block.parameters()).device
        linears = [x for module in block.modules() if isinstance(module, torch.nn.Linear) for x in module.parameters()]
        hollow = {id(x): torch.nn.Parameter(torch.empty_like(x, device="meta"), requires_grad=False) for x in linears}
        self._hollow = copy.deepcopy(block, hollow)

    def block(self, seed: int) -> torch.nn.Module:
        block = copy.deepcopy(self._hollow)
        for module in block.modules():
            if isinstance(module, torch.nn.Linear):
                module.to_empty(device=self._device)
        fill_linears(block, seed)
        return block
