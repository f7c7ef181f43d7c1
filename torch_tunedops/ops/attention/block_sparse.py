"""`torch.ops.tuned.block_sparse_attn`, and the two private ops that give it gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops._compat import autograd
from torch_tunedops._settings import current
from torch_tunedops.arch import Arch
from torch_tunedops.library import gradients, registry
from torch_tunedops.library.autocast import autocast_to
from torch_tunedops.library.batching import Batch
from torch_tunedops.library.checks import Arguments
from torch_tunedops.library.op import Op
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.sharding import Split
from torch_tunedops.ops.attention import arguments, batching, describe, native, reference, shapes
from torch_tunedops.ops.attention.arguments import BackwardArgs
from torch_tunedops.ops.attention.block_arguments import PARAMETERS, BlockArgs
from torch_tunedops.ops.attention.op import FLASH_ATTN, by_matrices, permitted
from torch_tunedops.ops.attention.portable.backward_implementation import PortableBackward
from torch_tunedops.ops.attention.tunable import AttentionTunable, BackwardTunable
from torch_tunedops.runtime.layout import Layout

Tensor = torch.Tensor

_SCORES_AT_ONCE = 2**27


class BlockSparseAttention(Op):
    schema = (
        "block_sparse_attn(Tensor query, Tensor key, Tensor value, Tensor block_mask, *, int block_size=128,"
        " float? scale=None) -> Tensor"
    )
    implementations = FLASH_ATTN.implementations
    switches = staticmethod(autograd.is_training)
    flops = staticmethod(FLASH_ATTN.flops)

    def outputs(self, *args: Any) -> list[Layout]:
        return BlockArgs(*args).layouts()[:1]

    def reference(self, *args: Any) -> Tensor:
        with torch.autocast(args[0].device.type, enabled=False):
            return reference.attend(BlockArgs(*args).expanded())[0].to(args[0].dtype)

    def native(self, *args: Any) -> Tensor:
        """A few rows at a time, so that memory stays linear in the length."""
        call, out = BlockArgs(*args), self.allocate(*args)
        step = max(1, _SCORES_AT_ONCE // (math.prod(out.shape[:2]) * call.key.shape[2]))
        for rows in (slice(start, start + step) for start in range(0, out.shape[2], step)):
            out[:, :, rows] = native.infer(*call.expanded(rows).for_sdpa())
        return out

    def is_empty(self, *args: Any) -> bool:
        return shapes.is_empty(self.outputs(*args)[0].shape, BlockArgs(*args).key)

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> AttentionTunable:
        return permitted(AttentionTunable(self, arch, device, describe.block_sparse(BlockArgs(*args))))

    def obstacle_to_training(self, *args: Any) -> str | None:
        return super().obstacle_to_training(*args[:3])

    def train(self, *args: Any) -> Tensor:
        return _BlockSparseAttention.apply(*args)

    def per_sample(self, *args: Any) -> Tensor:
        if current().attention_precision == "exact":
            return super().per_sample(*args)
        return self._by_reference(
            "per-sample gradients stay exact under attention_precision only on PyTorch's ops", args
        )

    def autocast(self, dtype: torch.dtype, *args: Any) -> list[Any]:
        return [autocast_to(dtype, x) for x in args]

    def vmap(self, batch: Batch) -> Tensor:
        return batching.sdpa(batch)

    def sharding(self, arguments: Arguments, shape: Sequence[int]) -> list[Split]:
        return by_matrices(arguments, shape)


class WithLse(OpaqueOp):
    schema = f"_block_sparse_attn_with_lse({PARAMETERS}) -> (Tensor, Tensor)"
    implementations = FLASH_ATTN.implementations

    def outputs(self, *args: Any) -> list[Layout]:
        return BlockArgs(*args).layouts()

    def reference(self, *args: Any) -> tuple[Tensor, Tensor]:
        return reference.forward(*BlockArgs(*args).expanded())

    native = empty = reference

    def is_empty(self, *args: Any) -> bool:
        return BLOCK_SPARSE_ATTN.is_empty(*args)

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> AttentionTunable:
        task = AttentionTunable(self, arch, device, describe.block_sparse(BlockArgs(*args), with_lse=True))
        if current().attention_precision != "exact":
            task.why_exact = "the call needs gradients, so it stays exact"
        return task

    def flops(self, *args: Any, out_shape: Any) -> int:
        return FLASH_ATTN.flops(*args, out_shape=out_shape[0])


class BlockSparseBackward(OpaqueOp):
    schema = f"_block_sparse_attn_backward(Tensor grad, Tensor out, Tensor lse, {PARAMETERS}) -> Tensor[]"
    implementations = (PortableBackward,)

    def outputs(self, *args: Any) -> list[Layout]:
        saved, call = _split(args)
        call.layouts()
        return arguments.backward_layouts(saved, call.unmasked())

    def reference(self, *args: Any) -> list[Tensor]:
        saved, call = _split(args)
        return reference.backward(*saved, *call.expanded())

    def is_empty(self, *args: Any) -> bool:
        return BLOCK_SPARSE_ATTN.is_empty(*_split(args)[1])

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> BackwardTunable:
        saved, call = _split(args)
        forward = describe.block_sparse(call, with_lse=True)
        return BackwardTunable(self, arch, device, describe.backward_of(forward, saved, call.unmasked()))

    def run(self, grad: Tensor, *others: Any) -> list[Tensor]:
        return super().run(arguments.with_rows(grad), *others)

    def flops(self, grad: Sequence[int], out: Any, lse: Any, query: Any, key: Any, *others: Any, out_shape: Any) -> int:
        """As in PyTorch's formula: three products as wide as the key, and two as wide as the value."""
        return 2 * math.prod(grad[:-1]) * key[-2] * (3 * key[-1] + 2 * grad[-1])


def _split(args: Sequence[Any]) -> tuple[BackwardArgs, BlockArgs]:
    grad, out, lse, *call = args
    return BackwardArgs(grad, None, out, lse, to_mask=False), BlockArgs(*call)


BLOCK_SPARSE_ATTN = registry.register(BlockSparseAttention())
WITH_LSE, BACKWARD = registry.register(WithLse()), registry.register(BlockSparseBackward())


class _BlockSparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        out, lse = WITH_LSE.opaque(*args)
        ctx.save_for_backward(out, lse, *args[:4])
        ctx.numbers = args[4:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        call = BlockArgs(*tensors, *ctx.numbers)
        if not gradients.needs_reference(grad):
            return *BACKWARD.opaque(grad, out, lse, *call), None, None, None
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            return gradients.by_reference(BLOCK_SPARSE_ATTN.reference, call, ctx.needs_input_grad, grad, higher)
