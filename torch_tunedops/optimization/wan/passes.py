"""The passes over memory between the convolutions. Only these are compiled, each once for a width.

They see rows of channels, of shape (batch, pixels, channels). So one graph serves every chunk, tile and resolution.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_tunedops._compat import calling
from torch_tunedops.optimization.adapters import is_traced
from torch_tunedops.optimization.graphs import Graphs, graphs_for

Tensor = torch.Tensor

_LEAST_NORM = 1e-12
"""That of `F.normalize`. It bounds the root, where `rms_norm` adds an epsilon under it."""


def activate(x: Tensor, bias: Tensor, gamma: Tensor) -> Tensor:
    """Add the bias that a convolution left out, normalise each row, and apply SiLU."""
    x = x + bias
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return F.silu((x * (x.shape[-1] ** 0.5 / norm.clamp_min(_LEAST_NORM))).to(x.dtype) * gamma)


def extend(x: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """Return a causal convolution's input, and the next history. A view would keep the whole input in memory."""
    window = torch.cat([history, x], 1)
    return window, window[:, x.shape[1] :].clone(memory_format=torch.contiguous_format)


def activate_and_extend(x: Tensor, history: Tensor, bias: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Compiled, the activation is written straight into the convolution's input."""
    return extend(activate(x, bias, gamma), history)


def add(x: Tensor, shortcut: Tensor, bias: Tensor) -> Tensor:
    return x + bias + shortcut


def enlarge(x: Tensor) -> Tensor:
    """Turn (frames, height, width, parts, channels) into a frame for each part, with each pixel doubled both ways."""
    return x.permute(0, 3, 1, 2, 4)[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1).contiguous()


class Passes:
    """Runs the functions above, compiled or not."""

    def __init__(self, compile: bool) -> None:
        self.compile = compile
        self._graphs: dict[tuple[Any, ...], Graphs] = {}

    def run(self, function: Callable[..., Any], images: Sequence[Tensor], *vectors: Tensor) -> Any:
        """The number of pixels varies in `images`. `vectors` have an entry for each channel."""
        if not self.compile or is_traced():
            return function(*images, *vectors)
        first = images[0]
        varying = (0, 1, 2) if function is enlarge else (1,)
        kind = function.__name__, tuple(first.shape[varying[-1] + 1 :]), first.dtype
        if kind not in self._graphs:
            self._graphs[kind] = graphs_for("VAE_pass", kind, ())
        images = [calling.with_dynamic(x, varying) for x in images]
        return self._graphs[kind].run(function, function, *images, *(x.detach() for x in vectors))
