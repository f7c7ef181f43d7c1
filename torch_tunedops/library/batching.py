"""What an op's rule for `torch.vmap` is given. A rule folds the batch into the op's own dims, and makes one call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops.library.checks import Arguments, known
from torch_tunedops.runtime.layout import Layout

Tensor = torch.Tensor

_THIS_LEVEL = pytorch.DispatchKeySet(pytorch.DispatchKey.FuncTorchBatched)


@dataclass(frozen=True)
class Batch:
    """A call of `op` under one level of vmap.

    Attributes:
        arguments: those in `batched` have the batch as their first dim.
        sample: the result for one sample.
    """

    op: Callable[..., Tensor]
    arguments: Arguments
    batched: frozenset[str]
    size: int
    sample: Layout

    def has(self, *names: str) -> bool:
        return not self.batched.isdisjoint(names)

    def rank(self, name: str) -> int:
        return self.arguments[name].dim() - (name in self.batched)

    def full(self, name: str) -> Tensor:
        """Return an argument with the batch in front, as a view if the samples share it."""
        x = self.arguments[name]
        return x if name in self.batched else x.expand(self.size, *x.shape)

    def aligned(self, *names: str) -> Arguments:
        """Return arguments that broadcast against the batch of results as each did against one."""
        return {name: padded(self.arguments[name], len(self.sample.shape)) for name in names if name in self.batched}

    def call(self, **changes: Any) -> Tensor:
        return self.op(**self.arguments | changes)

    def elementwise(self) -> Tensor:
        """The rule of an op whose tensors all broadcast against each other."""
        return self.call(**self.aligned(*self.batched))

    def by_rows(self) -> Tensor:
        """The rule of an op whose other batched tensors broadcast to the rows that `input` gives."""
        return self.call(input=self.full("input"), **self.aligned(*self.batched - {"input"}))

    def one_by_one(self) -> Tensor:
        """A rule that is right for any op."""
        if known(self.size == 0):
            return self.arguments[min(self.batched)].new_empty(0, *self.sample.shape, dtype=self.sample.dtype)
        samples = ({name: self.arguments[name][index] for name in self.batched} for index in range(self.size))
        return torch.stack([self.call(**sample) for sample in samples])


def padded(x: Tensor, rank: int) -> Tensor:
    """Give each sample `rank` dims."""
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


@pytorch.hidden_from_dynamo
def kernel(op: Any, overload: Any, *args: Any, **kwargs: Any) -> Tensor:
    """An `Op`'s kernel for batched tensors. `torch.library.register_vmap` takes no tensors that are passed by name."""
    level, arguments = pytorch.transform_level(), op.bind(overload, args, kwargs)
    sample = op.layout(arguments)  # Also keeps a sample of the wrong shape from fitting once it has another dim.
    unwrapped = {name: pytorch.unwrap_batched(x, level) for name, x in arguments.items() if isinstance(x, Tensor)}
    batched = frozenset(name for name, (_, dim) in unwrapped.items() if dim is not None)
    if batched and (expression := op.decomposition(arguments, batched)):
        return expression(*arguments.values())
    with pytorch.without_keys(_THIS_LEVEL):
        if not batched:
            return op.public(**arguments)
        arguments |= {name: x.movedim(dim, 0) for name, (x, dim) in unwrapped.items() if dim is not None}
        out = op.vmap(Batch(op.public, arguments, batched, arguments[min(batched)].shape[0], sample))
    return pytorch.add_batch_dim(out, 0, level)
