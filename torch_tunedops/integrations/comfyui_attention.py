"""A ComfyUI node that sends a model's attention to the tuned kernels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_tunedops._settings import current, parse_tolerance
from torch_tunedops.arch import detect
from torch_tunedops.integrations import comfyui_race
from torch_tunedops.library.imports import when_imported
from torch_tunedops.ops.attention import rounding
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.functional import scaled_dot_product_attention
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.problem import MAX_HEAD_DIM
from torch_tunedops.ops.attention.skipping import op as skipping
from torch_tunedops.runtime.layout import FLOATS

ATTENTION = "comfy.ldm.modules.attention"
OVERRIDE = "optimized_attention_override"
_PRECISIONS = ("default", "exact", "fp8", "int8")

_TOOLTIP = "Long self-attention may skip blocks, up to this relative error in a head. Try 0.05 for video."
TOLERANCE_WIDGET = {"attention_tolerance": ("FLOAT", {"default": 0.0, "min": 0.0, "step": 0.01, "tooltip": _TOOLTIP})}

_IMMATERIAL = ("transformer_options", "_inside_attn_wrapper")  # ComfyUI's own bookkeeping.


class AttentionOverride:
    """What ComfyUI calls in place of its attention function, which it passes as the first argument."""

    def __init__(
        self,
        earlier: Callable[..., torch.Tensor] | None = None,
        precision: str | None = None,
        tolerance: float | None = None,
    ) -> None:
        self.earlier, self.precision, self.tolerance = earlier, precision, tolerance

    def __call__(self, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        def attention(*args: Any, **kwargs: Any) -> torch.Tensor:
            call = _read(self.precision, self.tolerance, *args, **kwargs)
            if torch.compiler.is_compiling():  # A graph can neither log nor race.
                return original(*args, **kwargs) if isinstance(call, str) else call.attend()
            if isinstance(call, str):
                dispatcher.fallback(call)
                comfyui_race.log_once(call)
                return original(*args, **kwargs)
            rival = getattr(original, "__name__", type(original).__name__)
            too_coarse = call.precision == "exact" and ("sage" in rival or "int8" in rival)
            # One layer's speed says nothing of what others can skip, and the interpreter's says nothing at all.
            if too_coarse or call.may_skip() or detect(call.q.device).is_interpreter:
                return call.attend()
            theirs, precision = partial(original, *args, **kwargs), call.precision or current().attention_precision
            return comfyui_race.run(comfyui_race.Race(call.attend, theirs, rival, precision, call.q, call.k, call.mask))

        # An earlier override may change the picture, with regional prompts say, so it still sees every call.
        return attention(*args, **kwargs) if self.earlier is None else self.earlier(attention, *args, **kwargs)


class _Call(NamedTuple):
    """A call that the kernels take, in SDPA's layout. With no `precision` or `tolerance`, it follows that setting."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    scale: float | None
    precision: str | None
    tolerance: float | None
    merge_heads: bool

    def may_skip(self) -> bool:
        tolerance = current().attention_tolerance if self.tolerance is None else self.tolerance
        return tolerance > 0 and self.mask is None and self.q.shape[2] == self.k.shape[2] >= skipping.SHORTEST

    def attend(self) -> torch.Tensor:
        q, k, v, mask = self.q, self.k, self.v, self.mask
        if mask is not None and k.shape[1] != q.shape[1]:  # PyTorch may serve it, and would take its slow math kernel.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        has_settings = self.precision is not None or self.tolerance is not None
        if has_settings and rounding.takes(call := AttentionArgs(q, k, v, mask, scale=self.scale)):
            out = rounding.attend(call, self.precision, self.tolerance)
        else:
            out = scaled_dot_product_attention(q, k, v, mask, scale=self.scale, enable_gqa=k.shape[1] != q.shape[1])
        return out.transpose(1, 2).flatten(2) if self.merge_heads else out


def _read(
    precision: str | None,
    tolerance: float | None,
    /,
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
) -> _Call | str:
    """Take the arguments of ComfyUI's attention functions, and return the call or the reason for declining it."""
    strange = [name for name in others if name not in _IMMATERIAL]
    if unknown or strange:
        return f"the node does not know the argument {strange[0] if strange else 'after skip_output_reshape'}"
    if not low_precision_attention or attn_precision == torch.float32:
        precision, tolerance = "exact", 0.0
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
    return _Call(q, k, v, mask, scale, precision, tolerance, not skip_output_reshape)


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
        tooltip = "fp8 and int8 allow 8 bits where they are faster. default follows TUNEDOPS_ATTENTION_PRECISION."
        precision = (list(_PRECISIONS), {"default": "default", "tooltip": tooltip})
        optional = {"precision": precision, **TOLERANCE_WIDGET}  # Old workflows have neither.
        return {"required": {"model": ("MODEL",)}, "optional": optional}

    def patch(self, model: Any, precision: str = "default", attention_tolerance: float = 0.0) -> tuple[Any]:
        if precision not in _PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(_PRECISIONS)}, but is {precision!r}")
        tolerance, patched = parse_tolerance(attention_tolerance), model.clone()
        options = patched.model_options.get("transformer_options", {})
        earlier = options.get(OVERRIDE)
        if earlier is None and _prefers_other_attention(model):
            comfyui_race.log_once("the checkpoint names attention of its own, which any override would turn off")
            return (patched,)
        earlier = earlier.earlier if isinstance(earlier, AttentionOverride) else earlier
        own = (None, tolerance or None) if precision == "default" else (precision, tolerance)
        override = AttentionOverride(earlier, *own)
        # New dicts, in case a patcher's clone shares them.
        patched.model_options = {**patched.model_options, "transformer_options": {**options, OVERRIDE: override}}
        return (patched,)


def _prefers_other_attention(patcher: Any) -> bool:
    """Say whether any layer has a `preferred_attention`. ComfyUI drops that argument before it calls an override."""
    parts = [getattr(patcher, "model", None), *getattr(patcher, "object_patches", {}).values()]
    modules = (module for part in parts if isinstance(part, torch.nn.Module) for module in part.modules())
    return any(type(x).__name__ == "ComfyAttention" and getattr(x, "function", None) is not None for x in modules)


def _register(attention: Any) -> None:
    """Offer "tuned" to the nodes that choose among ComfyUI's attention functions by name."""
    if hasattr(attention, "register_attention_function"):
        # As it is now, since a node may put ours in its place.
        override, default = AttentionOverride(), attention.optimized_attention

        def attention_tuned(*args: Any, **kwargs: Any) -> torch.Tensor:
            return override(default, *args, **kwargs)

        attention.register_attention_function("tuned", attention.wrap_attn(attention_tuned))


when_imported(ATTENTION, lambda: _register(sys.modules[ATTENTION]))
