"""One dispatcher's worth of a vector op, and how it is registered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tunedops.arch import Arch, detect
from torch_tunedops.ops import checks, fused, registry
from torch_tunedops.ops.tasks import require_readable
from torch_tunedops.ops.vector.task import Call, VectorTask
from torch_tunedops.tuning.calls import Layout
from torch_tunedops.tuning.choices import make_room
from torch_tunedops.tuning.contract import Unsupported
from torch_tunedops.tuning.dispatch import MAX_PLANS, Dispatcher

_MOST_ELEMENTS = 2**37  # Beyond any device, and short of 2**31 programs.


class Operation:
    """Each of the functions takes all of the op's arguments by position.

    Args:
        outputs: checks the arguments, and returns the layout of each result.
        reference: the same results from PyTorch's ops, in any layout.
    """

    def __init__(
        self,
        name: str,
        outputs: Callable[..., Sequence[Layout]],
        reference: Callable[..., Any],
        task: Callable[[Call], VectorTask],
    ) -> None:
        self.name, self.reference, self._outputs, self._task = name, reference, outputs, task
        self.is_backward = name.endswith("_backward")
        self.dispatcher = Dispatcher(name, self.describe, self.native)
        self.opaque: Any = None
        self._strides: dict[tuple[Any, ...], list[tuple[int, ...]]] = {}

    def describe(self, *args: Any) -> VectorTask:
        device = checks.home(args).device
        return self.describe_for(detect(device), device, *args)

    def describe_for(self, arch: Arch, device: torch.device, *args: Any) -> VectorTask:
        """Describe the call as if its tensors, which may be meta tensors, were on `device`."""
        outputs = tuple(self._outputs(*args))
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        require_readable(arch, tensors)
        if any(x.numel() == 0 for x in tensors):
            raise Unsupported("the call has no elements")
        if any(isinstance(x, int | float) and not abs(x) < 2**127 for x in args):
            raise Unsupported("a number is beyond the range of float32")
        if any(torch.Size(x.shape).numel() > _MOST_ELEMENTS for x in outputs):
            raise Unsupported("the call has more than 2**37 elements")
        arguments = tuple(Layout.of(x) if isinstance(x, torch.Tensor) else x for x in args)
        return self._task(Call(self, arch, device, arguments, outputs))

    def run(self, *args: Any) -> Any:
        """The opaque op's kernel."""
        for x in args:
            if isinstance(x, torch.Tensor) and not x.numel():
                result = self.allocate(*args)
                return [gradient.zero_() for gradient in result] if self.is_backward else result
        return self.dispatcher(fused.signature(args), *args)

    def layout(self, *args: Any) -> Layout:
        """Check a forward op's arguments, and describe its result."""
        return self._outputs(*args)[0]

    def allocate(self, *args: Any) -> Any:
        like = checks.home(args)
        found = [like.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in self._outputs(*args)]
        return found if self.is_backward else found[0]

    def native(self, *args: Any) -> Any:
        # Working the strides out takes longer than a small call does.
        signature = tuple([(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args])
        strides = self._strides.get(signature)
        if strides is None:
            make_room(self._strides, MAX_PLANS)
            strides = self._strides[signature] = [x.strides for x in self._outputs(*args)]
        if self.is_backward:
            return list(map(fused.with_strides, self.reference(*args), strides))
        return fused.with_strides(self.reference(*args), strides[0])

    def define(
        self,
        schema: str,
        arguments: Callable[..., tuple[Any, ...]],
        train: Callable[..., torch.Tensor],
        autocast: Callable[..., tuple[Any, ...]],
        per_sample: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        """Register a forward op. See `Fused`."""
        parts = fused.Fused(
            schema, arguments, self.dispatcher, self.allocate, self.reference, train, autocast, self.run, per_sample
        )
        self.opaque = fused.define(parts)

    def define_backward(self, parameters: str) -> None:
        """Register a backward op, which takes the output's gradient, `parameters`, and a bit for each result."""
        schema = f"_{self.name}(Tensor grad, {parameters}, int wanted) -> Tensor[]"
        self.opaque = registry.define_opaque(schema, self.run, self.allocate)
        registry.enrol(self.dispatcher)
