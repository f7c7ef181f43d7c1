"""The backward op of a vector op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from torch_tunedops.library import checks
from torch_tunedops.library.gradients import Gradients
from torch_tunedops.ops.vector.implementation import chosen
from torch_tunedops.ops.vector.tunable import VectorOp
from torch_tunedops.runtime.layout import Layout, dense


class VectorBackward(VectorOp):
    """It takes the result's gradient, the arguments of the op `forward`, and a bit for each that needs a gradient."""

    forward: ClassVar[VectorOp]

    def outputs(self, grad: torch.Tensor, *rest: Any) -> list[Layout]:
        """The input's gradient is laid out like the result."""
        *args, wanted = rest
        (out,) = self.forward.outputs(*args)
        checks.check_devices(input=args[0], grad=grad)
        if grad.dim() != len(out.shape) or any(
            checks.known(a != b) for a, b in zip(grad.shape, out.shape, strict=True)
        ):
            raise RuntimeError(f"grad must have the shape of input, {out.shape}, but has shape {tuple(grad.shape)}")
        return [dense(x.shape, x.dtype) if index else out for index, x in chosen(wanted, list(enumerate(args)))]

    def gradients(self, grad: torch.Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
        """Serve as the forward op's `backward`."""
        found = iter(self.opaque(grad, *args, sum(need << index for index, need in enumerate(needed))))
        return [next(found) if need else None for need in needed]


def all_gradients(*calls: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Turn forward calls into those of the backward op that want every gradient."""
    return [(args[0], *args, sum(isinstance(x, torch.Tensor) << i for i, x in enumerate(args))) for args in calls]
