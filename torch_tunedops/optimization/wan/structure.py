"""Says whether an encoder or a decoder is made of the layers that `Chunk` knows, and of nothing else."""

from __future__ import annotations

from typing import Any

from torch import nn

from torch_tunedops._compat import calling
from torch_tunedops.optimization.adapters import has_own_forward

_PLAIN = (nn.ModuleList, nn.Sequential, nn.Identity, nn.SiLU, nn.ZeroPad2d)
_OWN = (
    "AttentionBlock",
    "AvgDown3D",
    "DupUp3D",
    "MidBlock",
    "ResidualBlock",
    "ResidualDownBlock",
    "ResidualUpBlock",
    "UpBlock",
)
_RESAMPLINGS = ("upsample2d", "upsample3d", "downsample2d", "downsample3d")


def role(layer: nn.Module) -> str:
    """The two families differ in the prefix of their classes."""
    name = type(layer).__name__
    return name[len("Wan") :] if name.startswith("Wan") else name.replace("QwenImage", "")


def foreign_layer(coder: nn.Module) -> str | None:
    """Name a layer that we do not know. A LoRA makes one, and so does a change of activation or padding."""
    for name, layer in coder.named_modules():
        if name and not _is_known(layer, type(coder).__module__):
            return name
    return None


def hooked_layer(coder: nn.Module) -> str | None:
    """Name a layer that must be called, since a hook fetches or casts its weights, or watches it."""
    for name, layer in coder.named_modules():
        if name and (calling.has_hooks(layer) or not has_own_forward(layer)):
            return name
    return None


def _is_known(layer: Any, home: str) -> bool:
    cls = type(layer)
    if cls is nn.Dropout:
        return layer.p == 0 or not layer.training
    if cls is nn.Conv2d:
        return _is_plain(layer)
    if cls.__module__ != home:
        return cls in _PLAIN
    name = role(layer)
    if name == "CausalConv3d":
        frames, height, width = layer.kernel_size
        causal = (width // 2, width // 2, height // 2, height // 2, frames - 1 if layer.stride[0] == 1 else 0, 0)
        return _is_plain(layer) and tuple(getattr(layer, "_padding", ())) == causal
    if name == "RMS_norm":
        return layer.channel_first and isinstance(layer.bias, float) and layer.bias == 0
    if name == "Upsample":
        return layer.scale_factor == (2.0, 2.0) and layer.mode == "nearest-exact"
    return layer.mode in _RESAMPLINGS if name == "Resample" else name in _OWN


def _is_plain(conv: Any) -> bool:
    return conv.padding_mode == "zeros" and conv.bias is not None and conv.groups == 1 and max(conv.dilation) == 1
