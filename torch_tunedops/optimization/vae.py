"""Sets up a VAE, by the class of its decoder. A VAE keeps its dtype, and its attention is exact."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_tunedops._compat import calling
from torch_tunedops.optimization.adapters import Adapter, adapt, can_adapt
from torch_tunedops.optimization.fitting import set_up
from torch_tunedops.optimization.report import Outcome
from torch_tunedops.optimization.wan.adapter import optimize_wan

_OPTIONS = (("fallback_random", True),)
"""Some decoders add noise, which must be what the seed gives without compiling."""


def optimize_vae(vae: nn.Module, compile: bool) -> Outcome:
    vae = calling.unwrapped(vae)  # Pipelines call `decode`, which `torch.compile(vae)` does not compile.
    decoder = getattr(vae, "decoder", None)
    cls = type(calling.unwrapped(decoder) if isinstance(decoder, nn.Module) else decoder)
    way = _WAYS.get(cls.__name__) if cls.__module__.startswith("diffusers.") else None
    if way is None:
        return Outcome(left=[f"{type(vae).__name__} is not a VAE whose structure we know"])
    coders = [x for x in (getattr(vae, "encoder", None), decoder) if isinstance(x, nn.Module)]
    return way(vae, coders, compile)


def _whole(vae: nn.Module, coders: list[nn.Module], compile: bool) -> Outcome:
    """Much of the time goes between the blocks. In one graph Inductor also keeps 2-D convolutions channels-last."""
    return set_up(vae, coders if compile else (), "exact", _OPTIONS)


def _whole_channels_last(vae: nn.Module, coders: list[nn.Module], compile: bool) -> Outcome:
    """This suits cuDNN, and norms over the channels. Left to choose, Inductor makes 3-D convolutions contiguous."""
    outcome = set_up(vae, coders if compile else (), "exact", (*_OPTIONS, ("layout_optimization", False)))
    for coder in coders if outcome.done else ():
        convolutions = [x for x in coder.modules() if type(x) is nn.Conv3d and can_adapt(x)]
        for conv in convolutions:
            adapt(conv, _ChannelsLast(is_last=conv is convolutions[-1]))
    return outcome + Outcome(["convolutions channels-last"] if outcome.done else [])


class _ChannelsLast(Adapter):
    """A convolution's result has the layout of its input, so the weight can keep its own."""

    is_traceable = True

    def __init__(self, is_last: bool) -> None:
        self._is_last = is_last

    def run(self, module: nn.Module, /, input: torch.Tensor) -> Any:  # type: ignore[override]
        result = super().run(module, input.contiguous(memory_format=torch.channels_last_3d))
        return result.contiguous() if self._is_last else result


_WAYS: dict[str, Callable[[nn.Module, list[nn.Module], bool], Outcome]] = {
    "Decoder": _whole,
    "WanDecoder3d": optimize_wan,
    "QwenImageDecoder3d": optimize_wan,
    "LTXVideoDecoder3d": _whole_channels_last,
    "HunyuanVideoDecoder3D": _whole,  # Its blocks make their input contiguous.
}
