"""An op that compilers cannot see into, and that picks its kernel each time it runs."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops.arch import Arch, detect
from torch_tunedops.library import checks
from torch_tunedops.library.implementation import Implementation
from torch_tunedops.runtime.layout import Layout, with_strides
from torch_tunedops.tuning.conditions import Condition
from torch_tunedops.tuning.contract import Empty, Task, Unsupported
from torch_tunedops.tuning.dispatch import MAX_PLANS, Dispatcher
from torch_tunedops.tuning.progress import warn_once
from torch_tunedops.tuning.selector import make_room
from torch_tunedops.tuning.tabulate import Region


class OpaqueOp(ABC):
    """A private op, such as a backward pass, derives from this class, and a public one from `Op`.

    A method that takes `*args` gets all of the op's arguments by position.

    Attributes:
        schema: as `torch.library` takes it.
        name: stands for the op in traces, tables and the cache. By default it is the schema's, less an underscore.
        implementations: the fastest first.
        conditions: PyTorch's switches and libraries on which a winner depends.
        switches: reads those on which a plan depends too. Every call asks it.
        flops: a formula for `FlopCounterMode`, if the op has matrix products.
        differentiable: runs in the op's place when a gradient is wanted. With none, the op has no gradient.
        opaque: the op in `torch.ops.tuned`, once it is registered.
    """

    schema: ClassVar[str]
    name: str = ""
    implementations: ClassVar[Sequence[type[Implementation[Any]]]] = ()
    conditions: ClassVar[Sequence[Condition]] = ()
    switches: Callable[[], object] = tuple
    flops: Callable[..., int] | None = None
    differentiable: Callable[..., Any] | None = None
    opaque: Any

    def __init__(self) -> None:
        self.name = self.name or self.schema.partition("(")[0].removeprefix("_")
        self.parameters = [argument.name for argument in pytorch.parse_schema(self.opaque_schema).arguments]
        self.dispatcher = Dispatcher(self.name, self.task, self.native, self.empty, self.conditions, self.switches)
        self._returns_one = self.schema.endswith("-> Tensor")
        self._strides: dict[tuple[Any, ...], list[tuple[int, ...]]] = {}

    @abstractmethod
    def outputs(self, *args: Any, **kwargs: Any) -> Sequence[Layout]:
        """Check the arguments, and lay out each result. Sizes may be symbolic."""

    @abstractmethod
    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the results with PyTorch's ops, in any layout."""

    def describe(self, arch: Arch, device: torch.device, *args: Any, **kwargs: Any) -> Task:
        """Return the `Tunable` of a valid call that is not empty, or raise `Unsupported`. Read no tensor's numbers."""
        raise Unsupported("the op has no kernels of its own")

    def native(self, *args: Any, **kwargs: Any) -> Any:
        """Run the call on PyTorch's kernels, and return the results as `outputs` lays them out."""
        # Working the strides out takes longer than a small call does.
        shapes = tuple([(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args])
        strides = self._strides.get(shapes)
        if strides is None:
            make_room(self._strides, MAX_PLANS)
            strides = self._strides[shapes] = [x.strides for x in self.outputs(*args)]
        found = self.reference(*args)
        return with_strides(found, strides[0]) if self._returns_one else list(map(with_strides, found, strides))

    def is_empty(self, *args: Any, **kwargs: Any) -> bool:
        """Say whether a valid call leaves a kernel nothing to compute."""
        return any(isinstance(x, torch.Tensor) and not x.numel() for x in args)

    def empty(self, *args: Any, **kwargs: Any) -> Any:
        """Run a call that `is_empty`."""
        found = self.allocate(*args)
        return found.zero_() if self._returns_one else [x.zero_() for x in found]

    def table_shapes(self, arch: Arch, device: torch.device) -> Sequence[Region]:
        """List the entries that `tunedops table` measures, in the order in which their rows are tried."""
        return ()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The op's kernel."""
        return self.dispatcher(signature(args), *args)

    @functools.cached_property
    def rerun(self) -> Callable[..., Any]:
        """`run`, for a caller that knows the call. It first takes a key, which stands for the call's `signature`."""
        return self.dispatcher.__call__ if type(self).run is OpaqueOp.run else lambda key, *args: self.run(*args)

    def delegate(self, *args: Any) -> tuple[OpaqueOp, Sequence[Any]]:
        """Return the op whose dispatcher serves a call, and its arguments there."""
        return self, args

    @property
    def opaque_schema(self) -> str:
        return self.schema

    def allocate(self, *args: Any) -> Any:
        """Return the results unwritten. This is the fake kernel."""
        like = checks.home(args)
        found = [like.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in self.outputs(*args)]
        return found[0] if self._returns_one else found if self.schema.endswith("[]") else tuple(found)

    def task(self, *args: Any) -> Task:
        """Describe a call on its own device."""
        device = checks.home(args).device
        return self.task_on(detect(device), device, *args)

    def task_on(self, arch: Arch, device: torch.device, *args: Any) -> Task:
        """Describe a call as if its tensors, which may be meta tensors, were on `device`."""
        self.outputs(*args)
        if self.is_empty(*args):
            raise Empty
        if arch.fault is not None:
            warn_once(("installation", arch.fault), f"every call goes to PyTorch, because {arch.fault}")
        if arch.obstacle is not None:
            raise Unsupported(arch.obstacle)
        return self.describe(arch, device, *args)


def signature(args: Sequence[Any]) -> tuple[Any, ...]:
    """Return all that a plan can depend on in a call's arguments."""
    found: list[Any] = []
    for x in args:
        if isinstance(x, torch.Tensor):
            found += (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
        else:
            found.append(x)
    return tuple(found)
