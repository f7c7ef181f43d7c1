"""Decides whether a VAE is adapted, and whether a call takes the adapted way."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from torch_tunedops import _settings
from torch_tunedops._compat import calling
from torch_tunedops.optimization.adapters import adapt, adapter_of, can_adapt, is_traced
from torch_tunedops.optimization.attention import Routed
from torch_tunedops.optimization.graphs import compiles_on
from torch_tunedops.optimization.report import Outcome
from torch_tunedops.optimization.wan.chunk import Chunk
from torch_tunedops.optimization.wan.features import kernels_for
from torch_tunedops.optimization.wan.structure import foreign_layer, hooked_layer
from torch_tunedops.tuning.progress import summarise

_MINIATURE = {"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1}
_CHUNKS = 3
"""The first has no history, and the second has part of one."""


class Chunked(Routed):
    """Runs an encoder or a decoder as a `Chunk`. A call that needs the module's own code gets that."""

    is_traceable = True

    def __init__(self) -> None:
        super().__init__("exact")
        self._has_run = False

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = _arguments(*args, **kwargs)
        if call is None or not _suits(module, call[0]):
            return super().run(module, *args, **kwargs)
        x, cache, cursor, is_first = call
        if not is_traced() and not self._has_run and _settings.current().native != "always":
            from torch_tunedops.compiler import prefetch

            self._has_run = True
            prefetch.submit(kernels_for(module))
        return Chunk(cache, cursor, is_first).through(module, x)


def optimize_wan(vae: nn.Module, coders: list[nn.Module], compile: bool) -> Outcome:
    """Nothing here needs `torch.compile`."""
    if obstacle := _obstacle(vae, coders):
        return Outcome(left=[obstacle])
    for coder in coders:
        if not isinstance(adapter_of(coder), Chunked):
            adapt(coder, Chunked())
    outcome = Outcome(["channels-last", "norms and residuals fused", "exact attention"])
    if any(map(hooked_layer, coders)):
        outcome.left.append("it runs diffusers' code for as long as its layers have hooks, such as those of offloading")
    return outcome


def _arguments(
    x: Any = None, feat_cache: Any = None, feat_idx: Any = None, first_chunk: bool = False, *more: Any, **others: Any
) -> tuple[torch.Tensor, list[Any], list[int], bool] | None:
    known = isinstance(x, torch.Tensor) and feat_cache is not None and feat_idx is not None and not (more or others)
    return (x, feat_cache, feat_idx, first_chunk) if known else None


def _suits(coder: Any, x: torch.Tensor) -> bool:
    """Layers can be hooked or replaced at any time. A wrong input goes to diffusers' code, for its error."""
    if not (is_traced() or compiles_on(x.device)) or torch.is_autocast_enabled(x.device.type):
        return False
    if torch.is_grad_enabled() and (x.requires_grad or any(weight.requires_grad for weight in coder.parameters())):
        return False
    if hooked_layer(coder) or foreign_layer(coder):
        return False
    return x.dim() == 5 and x.numel() > 0 and x.shape[1] == coder.conv_in.in_channels


def _obstacle(vae: nn.Module, coders: list[nn.Module]) -> str | None:
    if any(calling.is_compiled(layer) for coder in coders for layer in coder.modules()):
        return "it is compiled already"
    if not all(map(can_adapt, coders)):
        return "other code has replaced the forward of its encoder or decoder"
    try:
        for coder in coders:
            if name := foreign_layer(coder):
                return f"its layer {name!r} is not one that we know"
        return None if _agrees(vae) else "this release of diffusers computes it in a way that we do not know"
    except Exception as error:
        return f"its structure could not be verified. {summarise(error)}"


def _agrees(vae: Any) -> bool:
    """Names do not show what a class's code does. So run a miniature of the VAE both ways, on the CPU."""
    accepted = inspect.signature(type(vae)).parameters
    config = {name: value for name, value in {**vae.config, **_MINIATURE}.items() if name in accepted}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad(), _settings.settings(native="always"):
        torch.default_generator.manual_seed(0)
        miniature = type(vae)(**config).double().eval()
        for weight in miniature.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
        side = 2 ** len(config["dim_mult"])
        return _coder_agrees(miniature.decoder, 1, 2) and _coder_agrees(miniature.encoder, 4, side)


def _coder_agrees(coder: Any, frames: int, side: int) -> bool:
    ours: list[Any] = [None for _ in coder.modules()]
    theirs, marks_first = ours.copy(), "first_chunk" in inspect.signature(coder.forward).parameters
    for index in range(_CHUNKS):
        x = torch.randn(1, coder.conv_in.in_channels, frames if index else 1, side, side, dtype=torch.float64)
        wanted = coder(x, theirs, [0], **{"first_chunk": index == 0} if marks_first else {})
        got = Chunk(ours, [0], index == 0).through(coder, x)
        if got.shape != wanted.shape or not torch.allclose(got, wanted, rtol=1e-4, atol=1e-4):
            return False
    return True
