"""Where a linear's weight is, and who calls its `forward`, once accelerate or diffusers has put hooks on the model."""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from torch_tunedops.quantization.layer import QuantizedLinear, rounded


class Site:
    """One linear that is about to be converted. Making a site changes nothing, and raises if converting would fail."""

    def __init__(self, name: str, linear: nn.Linear, groups: list[Any], preloaded: set[nn.Module]) -> None:
        self._linear, self._groups = linear, [group for group in groups if linear.weight in _held_by(group)]
        offloading = _offloading_hooks(linear)
        self._store: Any
        self._store, self._key = _entry(offloading[0].weights_map, "weight") if offloading else (None, "")
        self._hook = offloading[0] if offloading else None
        advice = "call tt.quantize() first, or put the layer in skip"
        if (offloading and not isinstance(self._store, dict)) or any(x.offload_to_disk_path for x in self._groups):
            raise ValueError(f"{name!r} is offloaded to disk or by a device_map: {advice}")
        if linear in preloaded:
            raise ValueError(f"{name!r} is offloaded with the whole of a module that holds it: {advice}")
        if "forward" in vars(linear) and not any(_callers(linear)):
            raise ValueError(f"the forward of {name!r} has been replaced, and would not apply the scales: {advice}")

    def convert(self, dtype: torch.dtype) -> None:
        """Replace every copy of the old weight, so that it is freed before the next layer is rounded."""
        linear, old = self._linear, self._linear.weight
        weight, scale = rounded(old if self._store is None else self._store[self._key], dtype)
        if self._hook is not None:
            self._store[self._key], self._store[f"{self._key}_scale"] = weight, scale
            self._hook.original_devices["weight_scale"] = self._hook.original_devices["weight"]
            weight = weight.to(old.device)
            scale = scale.to(old.device if self._hook.offload_buffers else self._hook.execution_device)
        QuantizedLinear.adopt(linear, weight, scale)
        for holder, attribute in list(_callers(linear)):
            if holder is linear and attribute == "forward":
                del linear.forward
            else:
                setattr(holder, attribute, MethodType(QuantizedLinear.forward, linear))
        for group in self._groups:
            del group.cpu_param_dict[old]
            for tensor in (linear.weight, linear.get_buffer("weight_scale")):
                copy = tensor.detach().cpu()
                tensor.data = group.cpu_param_dict[tensor] = copy if group.low_cpu_mem_usage else copy.pin_memory()


def offload_groups(model: nn.Module) -> list[Any]:
    """Return the groups of diffusers' group offloading."""
    registries = [vars(module)["_diffusers_hook"] for module in model.modules() if "_diffusers_hook" in vars(module)]
    hooks = [hook for registry in registries for hook in registry.hooks.values()]
    return list({hook.group for hook in hooks if hasattr(getattr(hook, "group", None), "cpu_param_dict")})


def preloaded_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules whose weights accelerate loads when their owner is called."""
    owners = [x for x in model.modules() if any(hook.place_submodules for hook in _offloading_hooks(x))]
    return {module for owner in owners for module in owner.modules() if module is not owner}


def _offloading_hooks(module: nn.Module) -> list[Any]:
    hooks = vars(module).get("_hf_hook")
    return [hook for hook in getattr(hooks, "hooks", [hooks]) if getattr(hook, "offload", False)]


def _held_by(group: Any) -> Any:
    """A group keeps copies of its tensors only if it uses a stream or the disk."""
    return group.tensor_to_key if group.offload_to_disk_path else group.cpu_param_dict


def _entry(store: Any, key: str) -> tuple[Any, str]:
    """accelerate gives each layer a view of one state dict."""
    while hasattr(store, "prefix"):
        store, key = store.dataset, store.prefix + key
    return store, key


def _callers(linear: nn.Module) -> Iterator[tuple[Any, str]]:
    """Yield the attributes that hold `nn.Linear.forward`, bound to `linear`. Both libraries wrap it in that way."""
    for holder in (linear, *getattr(vars(linear).get("_diffusers_hook"), "_fn_refs", ())):
        for attribute, value in vars(holder).items():
            if isinstance(value, MethodType) and value == MethodType(nn.Linear.forward, linear):
                yield holder, attribute
