"""What the `Task` of every op is made with."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources
from types import ModuleType

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.tuning.contract import Config, Unsupported, Value

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def dtype_name(dtype: torch.dtype | None) -> str:
    return "none" if dtype is None else str(dtype).removeprefix("torch.")


def are_legal(options: Mapping[str, Value], space: Mapping[str, Sequence[Value]]) -> bool:
    """Say whether `options` gives each name in `space` one of its values. True does not pass for 1."""
    return all(type(options.get(name)) is type(legal[0]) and options[name] in legal for name, legal in space.items())


def runs(kernels: Mapping[str, ModuleType], config: Config, problem: object, arch: Arch) -> bool:
    """Say whether one of `kernels` can run `problem` with `config`.

    Each module has `OPTIONS`, `COMPILER_OPTIONS`, `covers` and `fits`.
    """
    module, options = kernels.get(config.implementation), config.as_dict()
    if module is None or options.keys() - module.COMPILER_OPTIONS.keys() != module.OPTIONS.keys():
        return False
    return bool(
        are_legal(options, module.OPTIONS) and module.covers(problem, arch) and module.fits(problem, arch, options)
    )


def require_readable(arch: Arch, tensors: Sequence[torch.Tensor]) -> None:
    """Raise `Unsupported` unless the fused ops' kernels run on `arch` and can read these tensors."""
    if arch.obstacle is not None:
        raise Unsupported(arch.obstacle)
    for x in tensors:
        if x.dtype not in FLOATS:
            raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {x.dtype}")
        if x.device != tensors[0].device:
            raise Unsupported("the kernels cannot read a scalar that is on the CPU")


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
