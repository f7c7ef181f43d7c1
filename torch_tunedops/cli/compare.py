"""`tunedops compare`: what 8 bits and skipped blocks do to the picture and the time of a diffusers checkpoint."""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from torch_tunedops._trace import TraceRecord
from torch_tunedops.cli.arguments import positive_int, tolerance
from torch_tunedops.cli.common import CommandError, add_cache_dir, counted
from torch_tunedops.cli.generation import Generator
from torch_tunedops.runtime.layout import FLOATS, PRECISIONS, dtype_name

_FRAMES_PER_SECOND = 16


def register(commands: argparse._SubParsersAction) -> None:
    summary = (
        "run a diffusers checkpoint exact, and in 8 bits or skipping blocks, and compare the pictures and the times"
    )
    parser = commands.add_parser("compare", help=summary, description=f"From one seed, {summary}.")
    add = parser.add_argument
    add("checkpoint", help="a pipeline's folder, or its name on the Hugging Face Hub")
    add("--prompt", help="needed unless the pipeline is unconditional")
    add("--precision", choices=(*PRECISIONS, "exact"), default="fp8", help="(default: %(default)s)")
    add("--skip", action="append", default=[], metavar="NAME", help="a module for tt.quantize to skip; may be repeated")
    add("--exact-attention", action="store_true", help="put only the linears in 8 bits")
    add("--attention-tolerance", type=tolerance, default=0.0, metavar="ERROR", help="let attention skip blocks too")
    add("--seed", type=int, default=0, help="(default: %(default)s)")
    for option in ("steps", "height", "width", "frames"):
        add(f"--{option}", type=positive_int, help="(default: the pipeline's)")
    add("--guidance", type=float, help="the guidance scale (default: the pipeline's)")
    add(
        "--dtype",
        choices=[dtype_name(dtype) for dtype in FLOATS],
        help="(default: bfloat16, or float16 without a prompt, or float32 on the CPU)",
    )
    add("--compile", action="store_true", help='compile the denoiser with backend="tuned", in both runs')
    add("--offload", action="store_true", help="keep only the model that is running on the GPU")
    add("--output", type=Path, default=Path("comparison"), metavar="FOLDER", help="(default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the pictures of an earlier run")
    add_cache_dir(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("diffusers") is None:
        raise CommandError(f"diffusers is not installed. Install it with: {sys.executable} -m pip install diffusers")
    if args.precision == "exact" and not args.attention_tolerance:
        raise CommandError("--precision exact leaves nothing to compare without --attention-tolerance")
    name = "sparse" if args.precision == "exact" else args.precision
    paths = {run: args.output / f"{run}.png" for run in ("exact", name)}
    if args.output.exists() and not args.output.is_dir():
        raise CommandError(f"{args.output} is not a folder")
    for path in paths.values():
        if path.exists() and not args.overwrite:
            raise CommandError(f"{path} exists: pass another --output, or --overwrite")
    generator = Generator(args)
    args.output.mkdir(parents=True, exist_ok=True)
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, where 8 bits are no faster"
    print(f"{type(generator.pipeline).__name__} in {dtype_name(generator.pipeline.dtype)} on {where}", flush=True)

    exact = generator.measure("exact", "exact", 0.0)
    _write(exact.frames, paths["exact"], args.overwrite)
    print(f"exact  {exact.seconds:8.2f} s  {paths['exact']}", flush=True)

    linears = generator.quantize()
    rounded = generator.measure(name, args.precision, args.attention_tolerance)
    _write(rounded.frames, paths[name], args.overwrite)
    ratio = exact.seconds / rounded.seconds
    print(f"{name:6} {rounded.seconds:8.2f} s  {paths[name]}  {ratio:.2f}x")
    attentions = counted(rounded.eight_bit_attentions, "attention call", "attention calls")
    print(f"In 8 bits: {counted(linears, 'linear', 'linears')}, {attentions}")
    if args.attention_tolerance:
        print(_skipped(rounded.skipping))
    frames = f" over {len(exact.frames)} frames" if len(exact.frames) > 1 else ""
    print(f"PSNR: {psnr(exact.frames, rounded.frames):.1f} dB{frames}")
    return 0


def _skipped(calls: Sequence[TraceRecord]) -> str:
    if not calls:
        return "No attention call could skip blocks: that takes long self-attention in 16 bits, without a mask"
    density, error = np.mean([x.density or 0.0 for x in calls]), max(x.error or 0.0 for x in calls)
    count = counted(len(calls), "attention call", "attention calls")
    return f"Skipping: {count}, with a mean density of {density:.0%} and an estimated error of at most {error:.3f}"


def psnr(a: np.ndarray, b: np.ndarray) -> float:
    """Take the peak signal-to-noise ratio of two sequences of 8-bit frames. It is infinite if they are the same."""
    error = np.mean([np.square(x.astype(np.float64) - y).mean() for x, y in zip(a, b, strict=True)])
    return 10 * math.log10(255**2 / error) if error else math.inf


def _write(frames: np.ndarray, path: Path, overwrite: bool) -> None:
    """A video becomes an animated PNG, which is lossless and plays in a browser."""
    from PIL import Image  # It comes with diffusers.

    first, *rest = (Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame) for frame in frames)
    with path.open("wb" if overwrite else "xb") as file:
        first.save(file, "PNG", save_all=bool(rest), append_images=rest, duration=1000 / _FRAMES_PER_SECOND)
