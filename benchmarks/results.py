"""The JSON file of one GPU's results. Those in `benchmarks/results` are the ones that the docs quote."""

from __future__ import annotations

import json
import platform
import re
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import triton

from torch_tunedops._version import __version__

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"

Json = dict[str, Any]

_CALL_DEPTH = 4
"""A call lies inside the file, its sections, one section and that section's rows."""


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


def is_published(path: Path) -> bool:
    return path.resolve().parent == RESULTS


def load(path: Path) -> Json:
    return json.loads(path.read_text())


def resume(path: Path | None, environment: Json) -> Json:
    """Keep the sections that a file already has, as long as they come from the same GPU and versions."""
    if path is not None and path.exists() and (earlier := load(path)).get("environment") == environment:
        return earlier
    return {"environment": environment, "sections": {}}


def save(results: Json, path: Path, details: Collection[str] = ()) -> None:
    """`details` names the fields that the docs do not show, which a published file leaves out."""
    text = _encode(_without(results, details) if is_published(path) else results)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")  # A run that is killed must leave the last complete file behind.
    draft.write_text(text + "\n")
    draft.replace(path)


def _without(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {name: _without(item, names) for name, item in value.items() if name not in names}
    return [_without(item, names) for item in value] if isinstance(value, list) else value


def _encode(value: Any, depth: int = 0) -> str:
    """Put each call on one line, so that a diff shows which were measured again."""
    if depth == _CALL_DEPTH or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        brackets, items = "{}", [f"{json.dumps(name)}: {_encode(item, depth + 1)}" for name, item in value.items()]
    else:
        brackets, items = "[]", [_encode(item, depth + 1) for item in value]
    return f"{brackets[0]}\n" + textwrap.indent(",\n".join(items), " ") + f"\n{brackets[1]}"
