"""The JSON file of one GPU's results."""

from __future__ import annotations

import json
import platform
import re
from pathlib import Path
from typing import Any

import torch
import triton

from torch_tunedops._version import __version__

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"

Json = dict[str, Any]


def environment(device: str) -> Json:
    on_gpu = device == "cuda"
    return {
        "gpu": torch.cuda.get_device_name() if on_gpu else "CPU interpreter",
        "torch_tunedops": __version__,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        "python": platform.python_version(),
    }


def default_path(gpu: str) -> Path:
    return RESULTS / f"{re.sub('[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


def load(path: Path) -> Json:
    return json.loads(path.read_text())


def resume(path: Path | None, environment: Json) -> Json:
    """Keep the sections that a file already has, as long as they come from the same GPU and versions."""
    if path is not None and path.exists() and (earlier := load(path)).get("environment") == environment:
        return earlier
    return {"environment": environment, "sections": {}}


def save(results: Json, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")  # A run that is killed must leave the last complete file behind.
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)
