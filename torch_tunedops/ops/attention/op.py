"""`torch.ops.tuned.flash_attn`, which has the contract of `F.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops._compat import autograd, pytorch
from torch_tunedops._settings import current
from torch_tunedops.arch import Arch
from torch_tunedops.library import dispatch_keys, registry, transforms
from torch_tunedops.library.autocast import autocast_to
from torch_tunedops.library.batching import Batch
from torch_tunedops.library.checks import Arguments, known
from torch_tunedops.library.op import Op
from torch_tunedops.library.sharding import Split, along
from torch_tunedops.ops.attention import batching, describe, native, shapes, table_shapes, training
from torch_tunedops.ops.attention.conditions import CONDITIONS, switches
from torch_tunedops.ops.attention.hopper.implementation import Hopper
from torch_tunedops.ops.attention.portable.implementation import Portable
from torch_tunedops.ops.attention.quantised.hopper_implementation import HopperFp8, HopperInt8
from torch_tunedops.ops.attention.quantised.portable_implementation import PortableInt8
from torch_tunedops.ops.attention.quantised.tunable import under
from torch_tunedops.ops.attention.tunable import AttentionTunable
from torch_tunedops.runtime.layout import FLOATS, Layout
from torch_tunedops.tuning.tabulate import Region

Tensor = torch.Tensor


class FlashAttention(Op):
    """Its twin takes no `dropout_p`, and so neither do the methods that take `*args`."""

    schema = (
        "flash_attn(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
        " bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor"
    )
    implementations = (Hopper, Portable, HopperFp8, HopperInt8, PortableInt8)
    conditions, switches = CONDITIONS, staticmethod(switches)
    native = staticmethod(native.infer)

    @property
    def opaque_schema(self) -> str:
        return super().opaque_schema.replace(" float dropout_p,", "")

    def outputs(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *scalars: Any) -> list[Layout]:
        return [shapes.output_layout(query, key, value, mask, enable_gqa=scalars[-1])]

    def reference(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *scalars: Any) -> Tensor:
        return native.attention(query, key, value, mask, 0.0, *scalars)

    def is_empty(self, query: Tensor, key: Tensor, *others: Any) -> bool:
        return shapes.is_empty(self.outputs(query, key, *others)[0].shape, key)

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> AttentionTunable:
        return permitted(AttentionTunable(self, arch, device, describe.sdpa(arch, device, *args)))

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        return table_shapes.forward(self, arch, device, table_shapes.ENTRIES)

    def run(self, query: Tensor, *others: Any) -> Tensor:
        return shapes.in_output_layout(_dispatch(query, *others), query)

    def rerun(self, key: Any, query: Tensor, *others: Any) -> Tensor:  # type: ignore[override]
        return shapes.in_output_layout(dispatcher(key, query, *others), query)

    def route(
        self,
        keys: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if keys.raw_repr() in dispatch_keys.EAGER:
            return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, self.run)
        args = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if _serves_per_sample_gradients() and dropout_p == 0:  # PyTorch's fused backward would loop over the samples.
            return self.per_sample(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        rule = dispatch_keys.subclass_rule(args)
        return attend(*args, self.opaque) if rule is None else rule(self.public, *args)

    def differentiable(self, query: Tensor, *others: Any) -> Tensor:
        if _serves_per_sample_gradients():
            return self.per_sample(query, *others)
        transforms.keep_tangents_out_of_graphs()
        self.dispatcher.fallback(_why_pytorch_differentiates())
        return shapes.in_output_layout(self.reference(query, *others), query)

    def autocast(self, dtype: torch.dtype, *args: Any) -> list[Any]:
        return [autocast_to(dtype, x) for x in args]

    def vmap(self, batch: Batch) -> Tensor:
        return batching.sdpa(batch)

    def decomposition(self, arguments: Arguments, batched: frozenset[str]) -> Callable[..., Tensor] | None:
        if arguments["dropout_p"] == 0:
            return None
        self.dispatcher.fallback("the call has dropout")  # Only PyTorch's own ops heed vmap's `randomness`.
        return native.attention

    def sharding(self, arguments: Arguments, shape: Sequence[int]) -> list[Split]:
        found = by_matrices(arguments, shape)
        if not arguments["is_causal"]:  # The diagonal would start anew in each shard.
            found += along(shape, [len(shape) - 2], arguments, "query", "attn_mask")
        return found

    def flops(
        self, query: Sequence[int], key: Sequence[int], value: Sequence[int], *others: Any, out_shape: Any
    ) -> int:
        """As in PyTorch's formula, masks and causality take nothing off."""
        return 2 * math.prod(out_shape[:-1]) * key[-2] * (query[-1] + value[-1])


FLASH_ATTN = registry.register(FlashAttention())
dispatcher, flash_attn = FLASH_ATTN.dispatcher, FLASH_ATTN.public
dispatcher.native_like = native.inference_like


def permitted(exact: AttentionTunable) -> AttentionTunable:
    """Give a call without gradients the precision that the settings allow."""
    precision = current().attention_precision
    if precision == "exact" or not autograd.is_training():
        return under(precision, exact)
    exact.why_exact = "the call is part of a pass with gradients, so it stays exact"
    return exact


def by_matrices(arguments: Arguments, shape: Sequence[int]) -> list[Split]:
    """List the ways to divide a call along the dims before its rows."""
    found = along(shape, range(len(shape) - 2), arguments)
    for index, split in enumerate(found):
        if split.out == len(shape) - 3:  # A rank's queries must be those of its own keys and values: whole groups.
            heads = [arguments[name].shape[dim] for name, dim in split.dims.items()]
            found[index] = replace(split, units=tuple(count for count in heads if known(count != shape[-3])))
    return found


def _dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    # One flat tuple is the quickest to build, hash and compare.
    signature: tuple[Any, ...] = (
        query.shape, query.stride(), query.dtype, query.device,
        key.shape, key.stride(), key.dtype, key.device,
        value.shape, value.stride(), value.dtype, value.device,
        (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15, is_causal, scale, enable_gqa,
    )  # fmt: skip
    if attn_mask is not None:
        signature += (attn_mask.shape, attn_mask.stride(), attn_mask.dtype, attn_mask.device, attn_mask.data_ptr() & 15)
    return dispatcher(signature, query, key, value, attn_mask, is_causal, scale, enable_gqa)


def _serves_per_sample_gradients() -> bool:
    """Their forward pass is a call without gradients, which might run in 8 bits or skip blocks."""
    return transforms.wants_per_sample_gradients() and not current().approximates_attention


def _why_pytorch_differentiates() -> str:
    if current().approximates_attention and transforms.wants_per_sample_gradients():
        return "per-sample gradients stay exact under attention_precision or a tolerance only on PyTorch's kernels"
    return "the call needs gradients, and is small or of a kind that we leave to PyTorch's backward"


@pytorch.hidden_from_dynamo
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    infer: Callable[..., Tensor] = _dispatch,
) -> Tensor:
    """The op's body. As it stands it is for ordinary tensors, and leaves any result of PyTorch's in its own layout.

    Compilers trace through it, so its choice must hold for every run of one graph.
    """
    needs_gradients = torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (attn_mask is not None and attn_mask.requires_grad)
    )
    if needs_gradients or dropout_p != 0:
        if training.takes(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
            return training.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        reason = _why_pytorch_differentiates() if needs_gradients else "the call has dropout"
    elif query.dtype not in FLOATS:
        reason = f"the kernels take float16, bfloat16 and float32, not {query.dtype}"
    elif pytorch.is_transformed():
        transforms.keep_tangents_out_of_graphs()
        reason = "the call is under forward-mode AD or a torch.func transform"
    else:
        return infer(query, key, value, attn_mask, is_causal, scale, enable_gqa)

    shapes.check_dropout(dropout_p)
    watched = infer is FLASH_ATTN.opaque
    # PyTorch misses some bad shapes, and names no argument for others. Checking costs more than its whole call.
    if watched or attn_mask is not None or not shapes.is_commonplace(query, key, value):
        shape = shapes.output_shape(query, key, value, attn_mask, enable_gqa)
        empty = shapes.is_empty(shape, key)
    else:
        empty = False
    if not watched or pytorch.in_functorch():
        dispatcher.fallback(reason)
    elif not torch.compiler.is_exporting():  # An exported graph of PyTorch's ops should not need this package.
        registry.report_fallback(query, FLASH_ATTN.name, reason)
    if empty:
        return native.zeros(shape, query, key, value, attn_mask)
    return native.attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
