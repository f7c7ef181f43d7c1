"""`tt.optimize`."""

from __future__ import annotations

import logging
from typing import TypeVar

import torch

from torch_tunedops._settings import parse_tolerance
from torch_tunedops.arch import detect
from torch_tunedops.optimization.denoiser import check_precision, optimize_denoiser
from torch_tunedops.optimization.parts import parts_of
from torch_tunedops.optimization.report import say, tell
from torch_tunedops.optimization.vae import optimize_vae
from torch_tunedops.runtime.layout import PRECISIONS

T = TypeVar("T")


def optimize(
    pipeline_or_model: T, *, precision: str = "exact", attention_tolerance: float = 0.0, compile: bool = True
) -> T:
    """Set up the denoisers and the VAE of a diffusers pipeline, or any module, in place. No other model changes.

    It says in a line for each model what it did. What it cannot handle it leaves as it was, and says why.

    Args:
        pipeline_or_model: on any device, before or after offloading and LoRAs.
        precision: "exact", or "fp8" or "int8" for the denoisers' linears and attention. A VAE stays exact.
        attention_tolerance: the relative error in a head up to which the denoisers' self-attention may skip blocks.
        compile: False gives what can be had without compiling.

    Returns:
        `pipeline_or_model`.

    Raises:
        TypeError, ValueError: for a bad argument, or a model that is in another 8-bit precision. Nothing changes then.
    """
    check_arguments(precision, compile)
    tolerance = parse_tolerance(attention_tolerance)
    denoisers, vaes = parts_of(pipeline_or_model)
    for name, model in denoisers.items():
        check_precision(name, model, precision)

    if obstacle := gpu_obstacle() if denoisers or vaes else "the pipeline has no denoiser or VAE that we know by name":
        say(f"nothing is changed, because {obstacle}", logging.WARNING)
        return pipeline_or_model
    for name, model in denoisers.items():
        tell(name, optimize_denoiser(model, precision, tolerance, compile))
    for name, model in vaes.items():
        tell(name, optimize_vae(model, compile))
    return pipeline_or_model


def check_arguments(precision: object, compile: object) -> None:
    if not isinstance(precision, str) or precision not in ("exact", *PRECISIONS):
        raise ValueError(f"precision must be 'exact', {' or '.join(map(repr, PRECISIONS))}, but is {precision!r}")
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, but is {compile!r}")


def gpu_obstacle() -> str | None:
    """The models may still be on the CPU, so ask about the GPU that they will go to."""
    if torch.cuda.is_available():
        return detect(torch.device("cuda")).obstacle
    return detect(torch.device("cpu")).obstacle and "PyTorch finds no CUDA or ROCm GPU"
