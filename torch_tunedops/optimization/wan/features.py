"""A layer's result, left uncomputed until the next layer says what it needs. One kernel then writes just that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from torch_tunedops.arch import detect
from torch_tunedops.ops.conv.epilogue import CONV_EPILOGUE
from torch_tunedops.ops.conv.op import CAUSAL_CONV, convolve, obstacle
from torch_tunedops.ops.conv.problem import WIDEST_NORM
from torch_tunedops.optimization.adapters import is_traced
from torch_tunedops.runtime.program import Program

Tensor = torch.Tensor


class Features:
    """The sum of a tensor or a convolution, a bias and a residual. It is computed once, and drops its terms.

    `source` is the tensor, or the arguments of `_causal_conv` before the bias.
    """

    def __init__(self, source: Any, bias: Tensor | None = None) -> None:
        self._source, self._bias = source, bias
        self._residual: Tensor | None = None

    @classmethod
    def convolved(
        cls, conv: Any, pieces: Sequence[Tensor], past: Tensor | None = None, upsamples: bool = False
    ) -> Features:
        """Apply a layer whose stride is 1, and which pads its frames to keep their size."""
        weight = _weight(conv)
        arguments = past, pieces[0] if len(pieces) == 2 else None, pieces[-1], weight, upsamples
        can_wait = _has_kernels(weight) and obstacle(detect(weight.device), weight) is None
        return cls(arguments if can_wait else convolve(*arguments), conv.bias)

    def plus(self, other: Features) -> Features:
        """Add the result of a shortcut to that of a layer."""
        if self._residual is not None or self._bias is None:
            return Features(self.settled() + other.settled())
        if isinstance(other._source, Tensor) and other._bias is not None and other._residual is None:
            self._residual, self._bias = other._source, self._bias + other._bias
        else:
            self._residual = other.settled()
        return self

    def settled(self) -> Tensor:
        return self._take(None, True)[0]

    def activated(self, norm: Any, keeps_sum: bool = False) -> list[Tensor]:
        """Return the sum if it is wanted, and then its norm's SiLU in the pieces that `_conv_epilogue` makes."""
        return self._take(norm.gamma.flatten(), keeps_sum)

    def _take(self, gamma: Tensor | None, keeps_sum: bool) -> list[Tensor]:
        x, bias, residual = self._source, self._bias, self._residual
        self._source = self._residual = None
        if not isinstance(x, Tensor):
            if gamma is None or len(gamma) <= WIDEST_NORM:
                return CAUSAL_CONV.opaque(*x, bias, residual, gamma, keeps_sum)
            x, bias, residual = CAUSAL_CONV.opaque(*x, bias, residual, None, True)[0], None, None
        epilogue = CONV_EPILOGUE.opaque if _has_kernels(x) else CONV_EPILOGUE.reference
        if bias is not None:
            return epilogue(x, bias, residual, gamma, keeps_sum)
        return ([x] if keeps_sum else []) + ([] if gamma is None else epilogue(x, None, None, gamma, False))


def kernels_for(coder: nn.Module) -> Iterator[tuple[Program, Any]]:
    """Yield a program for each kind of layer that our convolution takes, with its target. Sizes change no kernel."""
    layers = [x for x in coder.modules() if isinstance(x, nn.Conv2d | nn.Conv3d) and max(x.stride) == 1]
    served = [x for x in layers if obstacle(detect(x.weight.device), _weight(x)) is None]
    for conv in {(x.out_channels, type(x)): x for x in served}.values():
        arch, weight = detect(conv.weight.device), _weight(conv).to("meta")
        if arch.target is not None:
            x, bias = weight.new_empty(1, 1, 2, 2, conv.in_channels), weight.new_empty(conv.out_channels)
            arguments = None, None, x, weight, isinstance(conv, nn.Conv2d), bias, None, None, True
            task = CAUSAL_CONV.describe(arch, conv.weight.device, *arguments)
            yield task.program(task.configs(False)[0]), arch.target


def _weight(conv: Any) -> Tensor:
    return conv.weight if conv.weight.dim() == 5 else conv.weight.unsqueeze(2)


def _has_kernels(x: Tensor) -> bool:
    """A user's compiler is shown PyTorch's ops, which it can fuse."""
    return not is_traced() and x.dtype != torch.float64
