"""What the `Task` of every op is made with."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources

import torch

from torch_tunedops.tuning.contract import Value

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def dtype_name(dtype: torch.dtype | None) -> str:
    return "none" if dtype is None else str(dtype).removeprefix("torch.")


def are_legal(options: Mapping[str, Value], space: Mapping[str, Sequence[Value]]) -> bool:
    """Say whether `options` gives each name in `space` one of its values. True does not pass for 1."""
    return all(type(options.get(name)) is type(legal[0]) and options[name] in legal for name, legal in space.items())


@functools.cache
def fingerprint(*paths: str) -> str:
    """Hash the source that goes into an op's kernels, whatever line endings the checkout has.

    Args:
        paths: files, or folders of files, inside the package.
    """
    files = []
    for path in paths:
        found = resources.files("torch_tunedops") / path
        files += sorted((x for x in found.iterdir() if x.name.endswith(".py")), key=str) if found.is_dir() else [found]
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:16]
