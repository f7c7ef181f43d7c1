"""Take a call's DTensors apart and put its result together, with gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

from torch_tunedops.integrations.dtensor.plan import Plan, estimate
from torch_tunedops.ops.catalog import Arguments
from torch_tunedops.ops.fused import with_strides
from torch_tunedops.ops.vector.shapes import dense
from torch_tunedops.tuning.calls import Layout


def on_one_mesh(arguments: Arguments) -> tuple[DeviceMesh, dict[str, DTensor]]:
    """Return the call's tensors as DTensors. A plain one counts as replicated where it would in PyTorch's ops."""
    first, mesh = next((name, x.device_mesh) for name, x in arguments.items() if isinstance(x, DTensor))
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    found = {}
    for name, x in tensors.items():
        if not isinstance(x, DTensor):
            if not (x.numel() == 1 or DTensor._op_dispatcher._allow_implicit_replication):
                raise RuntimeError(f"{name} must be a DTensor, as {first} is, but is a plain tensor")
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        elif x.device_mesh != mesh:
            raise RuntimeError(f"{name} must be on the mesh of {first}, {mesh}, but is on {x.device_mesh}")
        found[name] = x
    return mesh, found


def run(
    function: Callable[..., torch.Tensor], arguments: Arguments, tensors: dict[str, DTensor], plan: Plan, out: Layout
) -> DTensor:
    """Call `function` on this rank's part of the work. `tensors` take the place of their namesakes in `arguments`."""
    shards = {}
    for name, x in tensors.items():
        placements = plan.placements(name)
        moved = x if x.placements == placements else x.redistribute(placements=placements)
        shards[name] = moved.to_local(grad_placements=plan.gradient_placements(name))
    if plan.mesh.get_coordinate() is None:  # A rank outside the mesh holds nothing, but still runs the backward pass.
        local = torch.cat([x.flatten()[:0].to(out.dtype) for x in shards.values()])
    else:
        local = function(**arguments | shards)
        # DTensor judges a view by the global strides and then takes it of the shard, so their orders must agree.
        order = sorted(range(local.dim()), key=lambda dim: -estimate(out.strides[dim]))
        local = with_strides(local, dense(local.shape, local.dtype, order).strides)
    return _Assemble.apply(local, plan, out)


class _Assemble(torch.autograd.Function):
    """`DTensor.from_local`, except that each summand gets the whole gradient even if that arrives as a sum too."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, plan: Plan, out: Layout) -> DTensor:
        placements = plan.result_placements()
        ctx.placements = tuple(Replicate() if p.is_partial() else p for p in placements)
        return DTensor.from_local(
            local.detach(), plan.mesh, placements, run_check=False, shape=torch.Size(out.shape), stride=out.strides
        )

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        moved = grad if grad.placements == ctx.placements else grad.redistribute(placements=ctx.placements)
        return moved.to_local(), None, None


class Share(torch.autograd.Function):
    """One rank's share of a term that is added once to a sum over `ranks`. Each rank finds its whole gradient."""

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, ranks: int) -> torch.Tensor:
        return term / ranks

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return grad, None
