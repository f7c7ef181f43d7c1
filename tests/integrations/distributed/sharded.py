"""Run a sample on DTensors, and compare it with the whole tensors in float64."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_tunedops as tt
from tests.ops.attention.oracle import DEVICE, noise
from tests.ops.samples import assert_near, kernels


@functools.cache
def mesh_of(*shape):
    return init_device_mesh(DEVICE, shape or (dist.get_world_size(),))


def spread(x, mesh, placements):
    """The summands of a `Partial` differ, and add up exactly."""
    whole = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(x, mesh, whole, src_data_rank=None).to_local()
    for dim, placement in enumerate(placements):
        if placement == Partial():
            local = local * (torch.arange(local.shape[-1]) % mesh.size(dim) == mesh.get_local_rank(dim))
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def listed(placements, mesh):
    return list(placements) if isinstance(placements, tuple) else [placements] * mesh.ndim


def distribute(sample, mesh, placements):
    """Those that `placements` does not name are replicated."""
    named = zip(sample.shapes, sample.tensors(), strict=True)
    return [spread(x, mesh, listed(placements.get(name, Replicate()), mesh)) for name, x in named]


def verify(sample, out=None, collectives=0, *, mesh=None, function=None, ops=None, **placements):
    """Check the result, its placement, the forward pass's collectives and kernels, and then every gradient.

    Off a GPU the gradients' shards go to PyTorch's kernels, under the same rules: the interpreter is slow.
    """
    mesh, function = mesh or mesh_of(), function or sample.ours
    tensors = distribute(sample, mesh, placements)
    counting = contextlib.nullcontext() if collectives is None else CommDebugMode()
    with tt.settings(native="never"), tt.trace() as calls, counting as communication:
        found = function(*tensors)
    grad = noise(*found.shape, dtype=sample.dtype, seed=99)
    with tt.settings(native="always" if DEVICE == "cpu" else "race" if sample.op == "flash_attn" else "never"):
        whole = function(*(x.requires_grad_() for x in tensors)).full_tensor()
        results = [found.full_tensor(), *(x.full_tensor() for x in torch.autograd.grad(whole, tensors, grad))]

    # No collective follows, so a rank that fails leaves no other waiting.
    leaves = [x.double().requires_grad_() for x in sample.tensors()]
    exact = sample.exact(*leaves)
    for ours, theirs in zip(results, [exact, *torch.autograd.grad(exact, leaves, grad.double())], strict=True):
        assert_near(ours, theirs, sample.dtype)
    assert out is None or list(found.placements) == listed(out, mesh), found.placements
    assert collectives is None or communication.get_total_counts() == collectives, communication.get_comm_counts()
    if all(x.to_local().numel() for x in (found, *tensors)):
        assert kernels(calls) == (ops or [sample.op])
