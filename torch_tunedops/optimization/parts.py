"""Which models of a pipeline are denoisers, and which are VAEs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from torch_tunedops._compat.calling import unwrapped

_DENOISER = re.compile(r"(^|_)(transformer|unet|controlnet|dit)($|_)|^(prior|decoder|super_res_(first|last))$")
_VAE = re.compile(r"(^|_)(vae|vqvae|vqgan|movq)($|_)")


class Parts(NamedTuple):
    denoisers: dict[str, nn.Module]
    vaes: dict[str, nn.Module]


def parts_of(subject: object) -> Parts:
    """A pipeline is known by its `components`, and a model in it by the name that it has there."""
    parts = Parts({}, {})
    if isinstance(subject, nn.Module):
        model = unwrapped(subject)
        is_vae = hasattr(type(model), "decode") and hasattr(type(model), "register_to_config")
        _add(parts.vaes if is_vae else parts.denoisers, type(model).__name__, subject)
        return parts
    components = getattr(subject, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"pipeline_or_model must be a diffusers pipeline or a torch.nn.Module, but is a {type(subject).__name__}"
        )
    for name, component in components.items():
        if isinstance(component, nn.Module) and (_VAE.search(name) or _DENOISER.search(name)):
            _add(parts.vaes if _VAE.search(name) else parts.denoisers, name, component)
    return parts


def _add(found: dict[str, nn.Module], name: str, model: nn.Module) -> None:
    """diffusers holds several ControlNets in one module."""
    if isinstance(nets := getattr(model, "nets", None), nn.ModuleList) and "ControlNet" in type(model).__name__:
        for index, net in enumerate(nets):
            _add(found, f"{name}.nets.{index}", net)
    elif model not in found.values():
        found[name] = model
