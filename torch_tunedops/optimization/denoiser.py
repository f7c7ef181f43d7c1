"""Sets up a denoiser, or any module that is not a VAE."""

from __future__ import annotations

from torch import nn

from torch_tunedops.optimization.adapters import adapter_of
from torch_tunedops.optimization.attention import Routed
from torch_tunedops.optimization.blocks import blocks_of
from torch_tunedops.optimization.fitting import set_up
from torch_tunedops.optimization.report import Outcome
from torch_tunedops.quantization.layer import QuantizedLinear
from torch_tunedops.quantization.model import quantize


def check_precision(name: str, model: nn.Module, precision: str) -> None:
    """Rounding cannot be undone. But "exact" suits linears that the user has quantised: it asks for no more."""
    if others := {linear.precision for linear in _quantized(model)} - {precision}:
        stored = min(others)
        by_us = any(isinstance(x, Routed) and x.precision != "exact" for x in map(adapter_of, model.modules()))
        if precision != "exact" or by_us:
            raise ValueError(
                f"precision is {precision!r}, but {name} is in {stored} already: "
                f"pass precision={stored!r}, or load the model again"
            )


def optimize_denoiser(model: nn.Module, precision: str, tolerance: float, compile: bool) -> Outcome:
    rounded = _round_linears(model, precision)
    return rounded + set_up(model, blocks_of(model) if compile else (), precision, tolerance=tolerance)


def _round_linears(model: nn.Module, precision: str) -> Outcome:
    """If some are in 8 bits already, the others were skipped on purpose."""
    if linears := _quantized(model):
        return Outcome([f"{len(linears)} linears in {linears[0].precision} as before"])
    if precision == "exact":
        return Outcome()
    try:
        names = quantize(model, precision)
    except (TypeError, ValueError) as refusal:  # It raises these before it changes anything.
        return Outcome(left=[f"its linears are not converted, because {refusal}"])
    if not names:
        return Outcome(left=["none of its linears suits 8 bits"])
    return Outcome([f"{len(names)} linears in {precision}"])


def _quantized(model: nn.Module) -> list[QuantizedLinear]:
    return [module for module in model.modules() if isinstance(module, QuantizedLinear)]
