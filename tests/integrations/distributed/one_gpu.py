"""What a mesh of one GPU can show: the compiled kernels under DTensor, and PyTorch's ring attention under the patch."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Shard
from torch.distributed.tensor.experimental import _attention, context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tunedops as tt
from tests.integrations.distributed.sharded import mesh_of, verify
from tests.ops.samples import Sample, assert_near

SHAPE = (2, 4, 256, 64)
ATTENTION = Sample.of("flash_attn", query=SHAPE, key=SHAPE, value=SHAPE, is_causal=True)


def check_the_ops():
    verify(ATTENTION, Shard(1), query=Shard(1), key=Shard(1), value=Shard(1))
    verify(Sample.of("linear", input=(5, 16), weight=(8, 16), bias=(8,)), Partial(), input=Shard(1), weight=Shard(1))


def check_pytorchs_context_parallel():
    _attention._cp_options.enable_load_balance = False
    tensors = ATTENTION.tensors()
    with (
        tt.patch_sdpa(),
        sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        context_parallel(mesh_of(), buffers=tensors, buffer_seq_dims=[2] * 3),
        tt.trace() as calls,
    ):
        out = F.scaled_dot_product_attention(*tensors, is_causal=True)
    assert "context parallelism" in calls[0].reason
    assert_near(out, ATTENTION.exact(*ATTENTION.tensors()), torch.float16)
