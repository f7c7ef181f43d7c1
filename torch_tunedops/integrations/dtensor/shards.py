"""Run a call on this rank's shards of its DTensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

from torch_tunedops._compat.pytorch import replicates_implicitly
from torch_tunedops.integrations.dtensor.conversion import Parts, Unwrap, Wrap
from torch_tunedops.integrations.dtensor.plan import Plan
from torch_tunedops.library.checks import Arguments
from torch_tunedops.runtime.layout import Layout


def on_one_mesh(arguments: Arguments) -> tuple[DeviceMesh, dict[str, DTensor]]:
    """Return the call's tensors as DTensors. A plain one counts as replicated where it would in PyTorch's ops."""
    first, mesh = next((name, x.device_mesh) for name, x in arguments.items() if isinstance(x, DTensor))
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    found = {}
    for name, x in tensors.items():
        if not isinstance(x, DTensor):
            if not (x.numel() == 1 or replicates_implicitly(DTensor)):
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
    shards = {
        name: Unwrap.apply(x, Parts(plan.mesh, plan.placements(name), plan.gradient_placements(name)))
        for name, x in tensors.items()
    }
    if plan.mesh.get_coordinate() is None:  # A rank outside the mesh holds nothing, but still runs the backward pass.
        local = torch.cat([x.flatten()[:0].to(out.dtype) for x in shards.values()])
    else:
        local = function(**arguments | shards)
    placements = plan.result_placements()
    gradients = tuple(Replicate() if p.is_partial() else p for p in placements)  # Each summand gets all of it.
    return Wrap.apply(local, Parts(plan.mesh, placements, gradients), out, placements)
