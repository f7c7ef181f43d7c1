"""The private names that a layer needs to have a say in how its tensors are moved, loaded and used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch

Conversion = Callable[[torch.Tensor], torch.Tensor]

in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode
"""It is true also in the mode's own handler, where the mode is off the stack."""


class Managed(torch.nn.Module):
    """Gives two private methods names of our own. Unlike hooks, they cost an instance nothing and need no pickling."""

    def convert(self, conversion: Conversion, apply: Callable[[Conversion], object]) -> None:
        """Serve `to`, `half`, `to_empty` and their like. `apply` runs a conversion on each of the module's tensors."""
        raise NotImplementedError

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        """Check or change the entries that `load_state_dict` is about to read. `state` is a copy of the user's."""
        raise NotImplementedError

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        apply = super()._apply
        self.convert(fn, lambda conversion: apply(conversion, recurse))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.before_loading(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
