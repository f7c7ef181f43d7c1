"""Tell an ordinary eager call from one that something is watching or that a tensor subclass must take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops._compat.pytorch import DispatchKey, DispatchKeySet

subclass_rules: dict[type, Callable[..., torch.Tensor]] = {}
"""Each takes over the calls that have a tensor of its class, above autograd. It is given the op, then its arguments."""

EAGER = frozenset(
    keys.raw_repr()
    for backend, autograd in [(DispatchKey.CPU, DispatchKey.AutogradCPU), (DispatchKey.CUDA, DispatchKey.AutogradCUDA)]
    for keys in (DispatchKeySet(backend), DispatchKeySet(backend).add(autograd))
)
"""The key sets of ordinary tensors that no mode, subclass or transform is watching.

With these a public op may call its twin's kernel directly, and save a second trip through Python.
"""


def subclass_rule(args: Sequence[Any]) -> Callable[..., torch.Tensor] | None:
    """Under a transform there is none, since a rule that unwraps its tensors would leave their tangents behind."""
    for cls, rule in subclass_rules.items():
        if any(isinstance(x, cls) for x in args) and not pytorch.is_transformed():
            return rule
    return None
