"""Loads the pipeline of `tunedops compare`, and makes one timed picture or video in a given precision."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.torch_version import TorchVersion

from torch_tunedops._settings import settings
from torch_tunedops._trace import TraceRecord, trace
from torch_tunedops.cli.common import CommandError, quietly
from torch_tunedops.integrations.sdpa import patch_sdpa
from torch_tunedops.ops.attention.skipping.op import KEPT_BLOCKS
from torch_tunedops.quantization.model import quantize
from torch_tunedops.quantization.selection import select
from torch_tunedops.runtime.layout import PRECISIONS

_ARGUMENTS = {
    "prompt": "prompt",
    "steps": "num_inference_steps",
    "height": "height",
    "width": "width",
    "frames": "num_frames",
    "guidance": "guidance_scale",
}
"""The pipeline's name for each option of the command."""


class Result(NamedTuple):
    frames: np.ndarray
    """Bytes of shape (frames, height, width, channels)."""
    seconds: float
    eight_bit_attentions: int
    skipping: list[TraceRecord]


class Generator:
    """Making one checks all that can be checked before the first picture."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, on_gpu = args, torch.cuda.is_available()
        if args.offload and not on_gpu:
            raise CommandError("--offload needs a GPU")
        # Unconditional pipelines hand their result to NumPy as it is, and NumPy has no bfloat16.
        default = "float32" if not on_gpu else "float16" if args.prompt is None else "bfloat16"
        self.pipeline = _load(args.checkpoint, getattr(torch, args.dtype or default))
        self._arguments, self._denoisers = _arguments(self.pipeline, args), _denoisers(self.pipeline)
        with _reported("cannot quantise the denoiser"):
            linears = [name for denoiser in self._denoisers for name in select(denoiser, args.skip)]
        if not linears and args.precision != "exact":
            raise CommandError("the denoiser has no linear that tt.quantize would convert")
        with _reported("cannot move the pipeline to the GPU"):
            if args.offload:
                self.pipeline.enable_model_cpu_offload()
            elif on_gpu:
                self.pipeline.to("cuda")

    def quantize(self) -> int:
        """Convert the denoisers' linears for good, and count them."""
        if self._args.precision == "exact":
            return 0
        with _reported("cannot quantise the denoiser"):
            return sum(len(quantize(x, self._args.precision, skip=self._args.skip)) for x in self._denoisers)

    def measure(self, name: str, precision: str, tolerance: float) -> Result:
        """Generate twice, and time the second call. The first one tunes and compiles."""
        with _reported(f"the {name} run failed"), self._attention(precision, tolerance):
            with trace() as calls:
                self._generate()
            start = time.perf_counter()
            pixels = self._generate()  # It ends with a copy to the host, which waits for the GPU.
            seconds = time.perf_counter() - start
        eight_bit = sum(
            x.op in ("flash_attn", KEPT_BLOCKS.name) and x.implementation.endswith(tuple(PRECISIONS)) for x in calls
        )
        return Result(_frames(pixels, name), seconds, eight_bit, [x for x in calls if x.findings is not None])

    def _generate(self) -> Any:
        torch.manual_seed(self._args.seed)  # Some schedulers ignore the generator.
        return self.pipeline(**self._arguments, generator=torch.Generator().manual_seed(self._args.seed))[0]

    @contextlib.contextmanager
    def _attention(self, precision: str, tolerance: float) -> Iterator[None]:
        """Only the denoisers get these. The text encoders and the VAE stay exact."""
        precision = "exact" if self._args.exact_attention else precision
        values: dict[str, Any] = {"attention_precision": precision, "attention_tolerance": tolerance}
        with (
            patch_sdpa(),
            settings(attention_precision="exact", attention_tolerance=0),
            contextlib.ExitStack() as hooks,
        ):
            for denoiser in self._denoisers:
                if self._args.compile:
                    denoiser.compile(backend="tuned", options=values)
                else:
                    hooks.enter_context(_during_calls(denoiser, values))
            yield


@contextlib.contextmanager
def _during_calls(denoiser: torch.nn.Module, values: dict[str, Any]) -> Iterator[None]:
    call = contextlib.ExitStack()
    with (
        denoiser.register_forward_pre_hook(lambda *_: call.enter_context(settings(**values))),
        denoiser.register_forward_hook(lambda *_: call.close()),
        call,
    ):
        yield


def _load(checkpoint: str, dtype: torch.dtype) -> Any:
    path = Path(checkpoint)
    if (path.exists() or checkpoint.startswith((".", "/"))) and not (path / "model_index.json").is_file():
        raise CommandError(f"{checkpoint} is not the folder of a diffusers pipeline, which has a model_index.json")
    with _reported(f"cannot load {checkpoint}"):
        with quietly():
            from diffusers import DiffusionPipeline, __version__
        keyword = "dtype" if TorchVersion(__version__) >= "0.43" else "torch_dtype"
        pipeline = DiffusionPipeline.from_pretrained(checkpoint, **{keyword: dtype})
    pipeline.set_progress_bar_config(disable=None, leave=False)  # None shows it only in a terminal.
    return pipeline


def _arguments(pipeline: Any, args: argparse.Namespace) -> dict[str, Any]:
    name, accepted = type(pipeline).__name__, inspect.signature(pipeline.__call__).parameters
    if "prompt" in accepted and args.prompt is None:
        raise CommandError(f"{name} needs a --prompt")
    given = {option: value for option in _ARGUMENTS if (value := getattr(args, option)) is not None}
    for option in given:
        if _ARGUMENTS[option] not in accepted:
            raise CommandError(f"{name} takes no --{option}")
    return {_ARGUMENTS[option]: value for option, value in given.items()} | {"output_type": "np"}


def _denoisers(pipeline: Any) -> list[torch.nn.Module]:
    """Wan 2.2 has two."""
    models = {name: x for name, x in pipeline.components.items() if isinstance(x, torch.nn.Module)}
    if found := [model for name, model in models.items() if "transformer" in name or "unet" in name]:
        return found
    raise CommandError(f"{type(pipeline).__name__} has neither a transformer nor a unet")


def _frames(output: Any, name: str) -> np.ndarray:
    """Turn a batch of one picture or one video into bytes."""
    pixels = np.asarray(output[0])
    if pixels.ndim not in (3, 4) or pixels.shape[-1] not in (1, 3, 4):
        raise CommandError(f"the pipeline makes neither pictures nor videos: its output has shape {pixels.shape}")
    if not np.isfinite(pixels).all():
        raise CommandError(f"the {name} run gave pixels that are not finite: try another --dtype")
    if pixels.dtype != np.uint8:
        pixels = (pixels.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    return pixels.reshape(-1, *pixels.shape[-3:])


@contextlib.contextmanager
def _reported(what: str) -> Iterator[None]:
    """A checkpoint can make diffusers raise anything."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise CommandError(f"{what}: out of GPU memory. Try --offload, or a smaller --height and --width") from None
    except Exception as error:
        raise CommandError(f"{what}: {' '.join(str(error).split()) or type(error).__name__}") from error
