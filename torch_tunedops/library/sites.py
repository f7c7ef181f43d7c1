"""What a compiled graph calls in place of an op, to skip PyTorch's dispatcher and the reading of layouts that it knows.

Inductor's generated code looks each site up in `torch.ops.tuned.sites`, so it needs no import of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_tunedops._compat.pytorch import hidden_from_dynamo, unwatched
from torch_tunedops.library import registry


class Site(NamedTuple):
    """The calls of an op at one place in a graph. Places that agree in all this share their plans.

    Attributes:
        op: the opaque op's name in `torch.ops.tuned`.
        fixed: a digest of all that is known of the arguments.
        tensors: the places of the tensors among them.
        varying: the places of the tensors and numbers that depend on a symbolic size.
    """

    op: str
    fixed: str
    tensors: tuple[int, ...]
    varying: tuple[int, ...]

    def expression(self) -> str:
        return f"torch.ops.tuned.sites[{tuple(self)!r}]"

    def function(self) -> Callable[..., Any]:
        (op,) = (op for op in registry.OPS if op.opaque is getattr(torch.ops.tuned, self.op).default)
        opaque, rerun, tensors, token = op.opaque, op.rerun, self.tensors, object()
        shaped, numbers = ([i for i in self.varying if (i in tensors) == kind] for kind in (True, False))
        static = not self.varying

        @hidden_from_dynamo
        def call(*args: Any) -> Any:
            addresses = 0
            for i in tensors:
                addresses |= args[i].data_ptr()
            if addresses & 15 or not unwatched():
                return opaque(*args)
            if static:
                return rerun(token, *args)
            layouts = [(args[i].shape, args[i].stride()) for i in shaped]
            return rerun((token, *layouts, *[args[i] for i in numbers]), *args)

        return call


class _Sites(dict[tuple[Any, ...], Callable[..., Any]]):
    def __missing__(self, fields: tuple[Any, ...]) -> Callable[..., Any]:
        return self.setdefault(fields, Site(*fields).function())


def register() -> None:
    torch.ops.tuned.sites = _Sites()  # type: ignore[attr-defined]
