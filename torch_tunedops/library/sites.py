"""What a compiled graph calls in place of an op, to skip PyTorch's dispatcher and the reading of layouts that it knows.

Inductor's generated code looks each site up in `torch.ops.tuned.sites`, so it needs no import of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from torch_tunedops._compat.pytorch import hidden_from_dynamo, unwatched
from torch_tunedops._settings import current
from torch_tunedops._trace import open_traces
from torch_tunedops.library import registry
from torch_tunedops.tuning.dispatch import Dispatcher, Plans

ENTRY = "torch.ops.tuned.sites.enter()"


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
        opaque, rerun, dispatcher, tensors, token = op.opaque, op.rerun, op.dispatcher, self.tensors, object()
        shaped, numbers = ([i for i in self.varying if (i in tensors) == kind] for kind in (True, False))
        static = not self.varying

        @hidden_from_dynamo
        def call(plans: GraphPlans, out: torch.Tensor | None, *args: Any) -> Any:
            addresses = 0 if out is None else out.data_ptr()
            for i in tensors:
                addresses |= args[i].data_ptr()
            if addresses & 15 or plans.settings is None:
                return opaque(*args)
            key: Hashable = token
            if not static:
                key = token, *[(args[i].shape, args[i].stride()) for i in shaped], *[args[i] for i in numbers]
            plan = plans[dispatcher].get(key)
            if plan is not None and hasattr(plan.run, "program") and not open_traces:
                return plan.run(*args, out=out)
            return rerun(key, *args)

        return call


class GraphPlans(dict[Dispatcher, Plans]):
    """Each op's plans, for one run of a graph. Nothing in a graph changes the settings, or who is watching."""

    __slots__ = ("settings",)

    @hidden_from_dynamo
    def __init__(self) -> None:
        self.settings = current() if unwatched() else None

    def __missing__(self, dispatcher: Dispatcher) -> Plans:
        assert self.settings is not None
        return self.setdefault(dispatcher, dispatcher.plans(self.settings))


class _Sites(dict[tuple[Any, ...], Callable[..., Any]]):
    enter = GraphPlans

    @hidden_from_dynamo
    def __missing__(self, fields: tuple[Any, ...]) -> Callable[..., Any]:
        return self.setdefault(fields, Site(*fields).function())


def register() -> None:
    torch.ops.tuned.sites = _Sites()  # type: ignore[attr-defined]
