"""Show a private op under its public name in `torch.profiler`, as the dispatcher does for a public one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch_tunedops._compat import pytorch

public_bodies: set[CodeType] = set()


def public_name(private: str) -> str:
    return "tuned::" + private.removeprefix("_").removesuffix("_infer").removesuffix("_train")


def run_named(name: str, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Open a range, unless a public op has. The stack says so at no cost to the calls that no one profiles."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code in public_bodies:
            return run(*args)
        frame = frame.f_back
    with pytorch.named_range(name):
        return run(*args)
