"""Finds the blocks of a model, and runs each one compiled. Blocks that are alike share their graphs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torch_tunedops._compat import calling
from torch_tunedops.optimization.attention import Routed
from torch_tunedops.optimization.graphs import Options, compiles_on, graphs_for

_COMPILED_HOOKS = frozenset({"layerwise_casting", "peft_autocast_disable", "taylorseer_cache"})
"""Those of diffusers with which blocks still share their graphs."""


class Compiled(Routed):
    """Runs a block through our backend. Where that cannot be done, the block's attention still reaches our kernels."""

    def __init__(self, block: nn.Module, precision: str, tolerance: float, options: Options = ()) -> None:
        super().__init__(precision, tolerance)
        options = (("attention_precision", precision), ("attention_tolerance", tolerance), *options)
        self._graphs = graphs_for(type(block).__name__, kind_of(block), options)
        self._layers = list(block.modules())[1:]

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
        if (first is not None and not compiles_on(first.device)) or self.has_hooked_layers():
            return super().run(module, *args, **kwargs)
        return self._graphs.run(type(module).forward, super().run, module, *args, **kwargs)

    def has_hooked_layers(self) -> bool:
        """Dynamo does not guard on PyTorch's hooks, so another block's graph would leave them out.

        Hooks that fetch weights would break the graph at every layer, and most caches would need one for each block.
        """
        for layer in self._layers:
            state = layer.__dict__
            if "_hf_hook" in state or calling.has_hooks(layer):
                return True
            if "_diffusers_hook" in state and not _COMPILED_HOOKS.issuperset(state["_diffusers_hook"].hooks):
                return True
        return False


def kind_of(block: nn.Module) -> Hashable:
    """Blocks of one class and one width can share their graphs."""
    kind: Any = type(block)
    return kind, tuple(tuple(x.shape) for x in block.parameters() if not is_lazy(x))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that diffusers declares, and elsewhere the innermost entries of lists that have several layers.

    A model that has neither is its own block.
    """
    declared = {name for module in model.modules() for name in getattr(type(module), "_repeated_blocks", None) or ()}
    return list(dict.fromkeys(_blocks(model, declared, listed=False))) or [model]


def _blocks(module: nn.Module, declared: Collection[str], listed: bool) -> Iterator[nn.Module]:
    if type(module).__name__ in declared:
        yield module
    elif not hasattr(module, "base_layer"):
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        inner = [block for child in module.children() for block in _blocks(child, declared, is_list)]
        is_block = listed and type(module).forward is not nn.Module.forward and _layers(module) > 1
        # Beside a list of experts, a block has its attention. Beside a list of blocks, a stage has next to nothing.
        if is_block and (not inner or _layers(module, skipped=nn.ModuleList) > max(map(_layers, inner))):
            inner = [module]
        yield from inner


def _layers(module: nn.Module, skipped: type | tuple[()] = ()) -> int:
    """Count the layers that have weights. One with a LoRA is still one."""
    if hasattr(module, "base_layer"):
        return 1
    below = sum(_layers(child, skipped) for child in module.children() if not isinstance(child, skipped))
    return below or int(any(True for _ in module.parameters(recurse=False)))
