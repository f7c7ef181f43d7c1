"""The one-line drop-in: `F.scaled_dot_product_attention` becomes ours."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F

from torch_tunedops._compat import autograd
from torch_tunedops._compat.pytorch import pytorch_sdpa, script_as
from torch_tunedops.ops.attention.functional import renaming, scaled_dot_product_attention

_layers: list[tuple[Callable[..., torch.Tensor], set[Patch]]] = []
"""Each function that we displaced, oldest first, and the handles that keep it displaced."""


class Patch:
    """Keeps the patch in place until `remove()`, or until the end of a `with` block."""

    def remove(self) -> None:
        """Let go of the patch. The function is restored once every handle has. Calling this again does nothing."""
        with renaming:
            for _, handles in _layers:
                handles.discard(self)
            # A library that patched on top of us keeps its function.
            while _layers and not _layers[-1][1] and F.scaled_dot_product_attention is scaled_dot_product_attention:
                F.scaled_dot_product_attention = _layers.pop()[0]

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def patch_sdpa() -> Patch:
    """Send every call of `torch.nn.functional.scaled_dot_product_attention`, in every thread, to our kernels.

    Returns a handle: call its `remove()`, or use it in a `with` block. Patching twice is safe.
    """
    handle = Patch()
    with renaming:
        _teach_pytorch()
        if not _layers or F.scaled_dot_product_attention is not scaled_dot_product_attention:
            _layers.append((F.scaled_dot_product_attention, set()))
            F.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]
        _layers[-1][1].add(handle)
    return handle


def _as_it_is_now() -> autograd.Restore:
    """A checkpoint's second pass must reach our kernels if its first did, even after the patch has been removed."""
    patched = any(handles for _, handles in _layers)
    return lambda: patch_sdpa() if patched and not any(handles for _, handles in _layers) else nullcontext()


autograd.carried.append(_as_it_is_now)


def _teach_pytorch() -> None:
    """Mend the places where PyTorch knows its function by identity. None of this changes what unpatched code does."""
    from torch.nn.attention.bias import CausalBias

    original = CausalBias.__dict__["__torch_function__"].__func__
    if original.__module__ == __name__:
        return

    # These lists are made once, from what `F` holds then. Dynamo ignores subclasses in a function that is not on them.
    torch.overrides.get_overridable_functions()
    torch.overrides.get_testing_overrides()

    # CausalBias looks for whatever `F` holds at the time. Given the builtin, as it is by code that imported the name
    # before the patch, it would be read as an ordinary mask of uninitialised memory.
    def recognise_builtin(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return original(cls, F.scaled_dot_product_attention if func is pytorch_sdpa else func, types, args, kwargs)

    CausalBias.__torch_function__ = classmethod(recognise_builtin)  # type: ignore[assignment]
    script_as(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
