"""`tunedops demo`: check that this machine can run the walkthrough, and start it in the right mode."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys

import torch
from torch.torch_version import TorchVersion

from torch_tunedops._compat import toolchain
from torch_tunedops.cli.arguments import positive_int
from torch_tunedops.cli.common import quietly

MODELS = ("wan", "flux", "sd35", "sdxl")


def register(commands: argparse._SubParsersAction) -> None:
    summary = "denoise with a diffusers model, before and after optimize()"
    parser = commands.add_parser("demo", help=summary, description=f"Without downloading anything, {summary}.")
    parser.add_argument("--model", choices=MODELS, default="wan", help="the architecture (default: %(default)s)")
    parser.add_argument("--steps", type=positive_int, default=4, help="denoising steps (default: %(default)s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    on_gpu = torch.cuda.is_available() and not interpreting
    if obstacle := _obstacle(on_gpu):
        print(f"tunedops demo: {obstacle}", file=sys.stderr)
        return 1
    if not on_gpu and not interpreting:
        # Triton reads the variable on import, which is behind us: only a new process can still choose the interpreter.
        command = [sys.executable, "-m", "torch_tunedops", "demo", "--model", args.model, "--steps", str(args.steps)]
        return subprocess.call(command, env={**os.environ, "TRITON_INTERPRET": "1"})

    with quietly():
        from torch_tunedops.cli import walkthrough  # Imports diffusers, which is optional and slow to load.

        importlib.import_module("diffusers.models.modeling_utils")  # diffusers would load it only with a model.

    walkthrough.show(args.model, args.steps, on_gpu)
    return 0


def _obstacle(on_gpu: bool) -> str | None:
    """Say what has to be installed first, if anything."""
    pip = f"{sys.executable} -m pip install"
    if importlib.util.find_spec("diffusers") is None:
        return f"diffusers is not installed. Install it with: {pip} diffusers"
    if toolchain.TRITON_FAULT and not on_gpu:
        return toolchain.TRITON_FAULT
    if not on_gpu and _version("triton") < "3.7" and _version("numpy") >= "2.4":
        return f"Triton 3.6's interpreter needs an older NumPy. Install it with: {pip} 'numpy<2.4'"
    return None


def _version(module: str) -> TorchVersion:
    return TorchVersion(importlib.import_module(module).__version__)
