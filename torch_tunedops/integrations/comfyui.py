"""A ComfyUI node that sends a model's attention to the tuned kernels.

To install it, put a file with this line into ComfyUI's `custom_nodes` folder:

    from torch_tunedops.integrations.comfyui import *
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops._settings import current
from torch_tunedops.arch import detect
from torch_tunedops.ops.attention.functional import scaled_dot_product_attention
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.problem import MAX_HEAD_DIM
from torch_tunedops.runtime.layout import FLOATS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_OVERRIDE = "optimized_attention_override"

_IMMATERIAL = ("transformer_options", "_inside_attn_wrapper")  # ComfyUI's own bookkeeping.


class AttentionOverride:
    """What ComfyUI calls in place of its attention function, which it passes as the first argument."""

    def __init__(self, earlier: Callable[..., torch.Tensor] | None = None) -> None:
        self.earlier = earlier

    def __call__(self, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        def attention(*args: Any, **kwargs: Any) -> torch.Tensor:
            result = _attend(*args, **kwargs)
            if not isinstance(result, str):
                return result
            if not torch.compiler.is_compiling():
                dispatcher.fallback(result)
            return original(*args, **kwargs)

        # An earlier override may change the picture, with regional prompts say, so it still sees every call.
        return attention(*args, **kwargs) if self.earlier is None else self.earlier(attention, *args, **kwargs)


def _attend(
    q: Any = None,
    k: Any = None,
    v: Any = None,
    heads: int = 0,
    mask: torch.Tensor | None = None,
    attn_precision: torch.dtype | None = None,  # It asks for scores in float32, as the exact kernels have them.
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *unknown: Any,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
    **others: Any,
) -> torch.Tensor | str:
    """Take the arguments of ComfyUI's attention functions, and return their result or the reason for declining."""
    strange = [name for name in others if name not in _IMMATERIAL]
    if unknown or strange:
        return f"the node does not know the argument {strange[0] if strange else 'after skip_output_reshape'}"
    forbids = not low_precision_attention or attn_precision == torch.float32
    # A graph reads the setting only when it runs.
    if forbids and (torch.compiler.is_compiling() or current().attention_precision != "exact"):
        return "the model forbids 8 bits in this call"
    if not all(isinstance(x, torch.Tensor) and x.dim() == (4 if skip_reshape else 3) and x.numel() for x in (q, k, v)):
        return "q, k and v are empty, or not of the rank that skip_reshape implies"
    if reason := _beyond_the_kernels(q, k, v, mask):
        return reason

    if not skip_reshape:
        head_dim = q.shape[2] // heads if heads > 0 else 0
        if not head_dim or any(x.shape[2] % head_dim for x in (q, k, v)):
            return "the widths of q, k and v do not divide into heads"
        q, k, v = (x.unflatten(2, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
    batch, _, queries, head_dim = q.shape
    key_heads = k.shape[1] if enable_gqa else heads
    if q.shape[1] != heads or heads % key_heads or not k.shape == v.shape == (batch, key_heads, k.shape[2], head_dim):
        return "the shapes of q, k and v do not agree"
    if head_dim > MAX_HEAD_DIM:
        return f"the kernels take head dims of 1 to {MAX_HEAD_DIM}"

    if mask is not None:
        # Unlike SDPA, ComfyUI reads three dims as (batch, queries, keys).
        mask = mask[None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
        scores = (batch, heads, queries, k.shape[2])
        if mask.dim() != 4 or any(size not in (1, full) for size, full in zip(mask.shape, scores, strict=True)):
            return "the mask does not broadcast to the scores"
        if key_heads != heads:  # PyTorch may serve the call, and would take this one to its slow math kernel.
            k, v = (x.repeat_interleave(heads // key_heads, dim=1) for x in (k, v))

    out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=k.shape[1] != heads)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def _beyond_the_kernels(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> str | None:
    """The op would send these calls to SDPA, but ComfyUI may have chosen something better for this machine."""
    if q.dtype not in FLOATS or not q.dtype == k.dtype == v.dtype:
        return "the kernels take q, k and v of one dtype: float16, bfloat16 or float32"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return f"the kernels take no mask of {mask.dtype} with {q.dtype}"
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask)):
        return "the call needs gradients"
    return None if torch.compiler.is_compiling() else detect(q.device).obstacle


class TunedAttention:
    """The node: it takes a model, and returns a copy that has the override."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs the model's attention on autotuned kernels. The first call of each kind searches for the best."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model: Any) -> tuple[Any]:
        patched = model.clone()
        options = patched.model_options.get("transformer_options", {})
        override = options.get(_OVERRIDE)
        if not isinstance(override, AttentionOverride):
            override = AttentionOverride(override)
        # New dicts, in case a patcher's clone shares them.
        patched.model_options = {**patched.model_options, "transformer_options": {**options, _OVERRIDE: override}}
        return (patched,)


NODE_CLASS_MAPPINGS = {"TunedAttention": TunedAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"TunedAttention": "Tuned Attention"}
