"""Calls of `block_sparse_attn`, each with the dense call that it must equal."""

from typing import NamedTuple

import torch

import torch_tunedops as tt
from tests.ops.attention.kernels import new_tensors_hold_nan
from tests.ops.attention.oracle import Call, noise, random_call
from torch_tunedops.ops.attention.block_sparse import BLOCK_SPARSE_ATTN

block_sparse_attn = torch.ops.tuned.block_sparse_attn


class Sparse(NamedTuple):
    unmasked: Call
    mask: torch.Tensor
    size: int

    @property
    def dense(self):
        q, k = self.unmasked[:2]
        mask = self.mask.repeat_interleave(self.size, 2).repeat_interleave(self.size, 3)
        return self.unmasked._replace(mask=mask[..., : q.shape[2], : k.shape[2]], gqa=q.shape[1] != k.shape[1])

    def __call__(self, function=block_sparse_attn):
        return function(*self.unmasked[:3], self.mask, block_size=self.size, scale=self.unmasked.scale)

    def configs(self, name):
        task = BLOCK_SPARSE_ATTN.task(*self.unmasked[:3], self.mask, self.size, self.unmasked.scale)
        found = task.configs(False, name)
        assert found, f"the {name} kernel does not take {task.problem}"
        return found

    def on(self, name, config=None):
        """Run one implementation, and prove that it ran."""
        config = config or self.configs(name)[0]
        with BLOCK_SPARSE_ATTN.dispatcher.force(config), tt.trace() as calls, new_tensors_hold_nan():
            out = self()
        assert [(x.op, x.implementation, x.config) for x in calls] == [("block_sparse_attn", name, config.as_dict())]
        return out


def sparse_call(q_len, kv_len, size, *, lead=(1, 1), mask_lead=None, **rest):
    """About half of the blocks are kept."""
    shape = (*(mask_lead or lead), -(-q_len // size), -(-kv_len // size))
    return Sparse(random_call(q_len, kv_len, lead=lead, **rest), noise(*shape, seed=77) > 0, size)
