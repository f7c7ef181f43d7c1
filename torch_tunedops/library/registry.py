"""Register ops under `torch.ops.tuned`, and find them again by name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops._compat.pytorch import hidden_from_dynamo
from torch_tunedops.arch import Arch
from torch_tunedops.library import autocast, batching, dispatch_keys, profiling, stub
from torch_tunedops.library.imports import when_imported
from torch_tunedops.library.op import Op
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.tuning.calls import RecordedCall
from torch_tunedops.tuning.contract import Task, Unsupported
from torch_tunedops.tuning.dispatch import Dispatcher
from torch_tunedops.tuning.tabulate import Region

T = TypeVar("T", bound=OpaqueOp)

library = torch.library.Library("tuned", "FRAGMENT")

OPS: list[OpaqueOp] = []
"""In the order of their registration. A private op may share a public one's name, and then follows it."""


def register(op: T) -> T:
    """Define `op` and all its rules, and return it."""
    op.opaque = _define_opaque(op.opaque_schema, op.run, op.allocate, op.differentiable)
    if isinstance(op, Op):
        name = stub.define(library, op.schema, (torch.Tag.pt2_compliant_tag,))
        op.public = getattr(torch.ops.tuned, name).default
        library.impl(name, hidden_from_dynamo(op.route), "CompositeImplicitAutograd", with_keyset=True)
        profiling.public_bodies.add(op.route.__code__)
        autocast.register(library, op.public, op.cast)
        for overload in (op.public, op.opaque):
            library.impl(overload, functools.partial(batching.kernel, op, overload), "FuncTorchBatched")
    op.dispatcher.tunable_offline = True
    OPS.append(op)
    return op


def public_ops() -> list[Op]:
    return [op for op in OPS if isinstance(op, Op)]


def dispatcher_for(name: str) -> Dispatcher:
    """Raises `Unsupported` for a name that no op has."""
    return _named(name)[0].dispatcher


def op_for(call: RecordedCall) -> OpaqueOp:
    """A record tells the ops of one name apart only by how many arguments they take."""
    ops = [op for op in _named(call.op) if op.implementations]
    return next((op for op in ops if len(op.parameters) == len(call.arguments)), ops[0])


def task_for(call: RecordedCall, device: torch.device) -> Task:
    """Describe `call` as its op would on `device`, allocating nothing. Raises `Unsupported` if PyTorch serves it."""
    return op_for(call).task(*call.outlines(device))


def table_shapes(name: str, arch: Arch, device: torch.device) -> list[Region]:
    """List the entries of the table that the ops of this name share."""
    return [region for op in _named(name) for region in op.table_shapes(arch, device)]


def _named(name: str) -> list[OpaqueOp]:
    if not (ops := [op for op in OPS if op.name == name]):
        raise Unsupported(f"this release has no op named {name!r}")
    return ops


def _define_opaque(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], differentiable: Callable[..., Any] | None = None
) -> Any:
    name = stub.define(library, schema, (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    op, label = getattr(torch.ops.tuned, name).default, profiling.public_name(name)

    @hidden_from_dynamo
    def kernel(*args: Any) -> Any:
        return profiling.run_named(label, run, args) if pytorch.is_profiling() else run(*args)

    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tuned::{name}", fake, lib=library)
    autocast.register(library, op, lambda dtype, *args: (args, {}))  # A graph has its casts written out.
    if differentiable is None:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return op

    @hidden_from_dynamo
    def autograd(keys: Any, *args: Any) -> Any:
        """An exported graph may be given inputs that need gradients."""
        eager = keys.raw_repr() in dispatch_keys.EAGER
        if not eager and (rule := dispatch_keys.subclass_rule(args)):
            return rule(op, *args)
        if pytorch.is_transformed() or (torch.is_grad_enabled() and pytorch.any_requires_grad(*args)):
            return differentiable(*args)
        if eager:
            return kernel(*args)
        with pytorch.below_autograd():
            return op(*args)

    library.impl(name, autograd, "Autograd", with_keyset=True)
    return op


def register_flop_formulas() -> None:
    """They belong to the opaque ops. A call that a public op hands to PyTorch is counted there, and so only once."""

    def with_the_counter() -> None:
        from torch.utils.flop_counter import register_flop_formula

        for op in OPS:
            if op.flops is not None:
                register_flop_formula(op.opaque.overloadpacket)(op.flops)

    when_imported("torch.utils.flop_counter", with_the_counter)


report_fallback = _define_opaque(
    "_report_fallback(Tensor anchor, str op, str reason) -> ()",
    lambda anchor, op, reason: dispatcher_for(op).fallback(reason),
    lambda anchor, op, reason: None,
)
"""Stands beside PyTorch's op in a compiled graph, so that traces and `native="never"` work there too."""
torch.fx.node.has_side_effect(report_fallback)
