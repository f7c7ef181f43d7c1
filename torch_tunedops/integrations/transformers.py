"""`attn_implementation="tuned"` for transformers, which this module never imports."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import warnings
from typing import Any

import torch
import torch.nn.functional as F

from torch_tunedops.library.autocast import autocast_to
from torch_tunedops.library.imports import when_imported
from torch_tunedops.ops.attention.arguments import AttentionArgs, draw_seed
from torch_tunedops.ops.attention.functional import scaled_dot_product_attention
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.problem import MAX_HEAD_DIM
from torch_tunedops.ops.attention.with_lse import forward as attention_with_lse

NAME = "tuned"
_MODELING, _MASKING = "transformers.modeling_utils", "transformers.masking_utils"

# These refuse SDPA only for its lack of a softcap or sinks. Others that do may rely on a mask that SDPA leaves out.
_TAKE_SDPAS_MASKS = {f"transformers.models.{name}.modeling_{name}" for name in ("gemma2", "gpt_oss")}

# As in `if config._attn_implementation == "sdpa"` and `ATTENTION_CLASSES[config._attn_implementation]`.
_ASKS_FOR_SDPA = re.compile(
    r"""_attn_implementation\s+(==|!=|in|not in)\s[^:\n]*["']sdpa["']|CLASSES\[\s*[\w.]*_attn_implementation\s*\]"""
)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attend over (B, H, S, D) tensors. Returns (B, S, H, D), and the weights if `output_attentions` is set.

    Models pass all their own keyword arguments on to this, so those that say nothing about attention are ignored.
    """
    mask, queries = attention_mask, query.shape[2]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds the causality, window and key selection too. transformers leaves it out where `is_causal` says it
    # all: for a lone query, which sees the whole cache, and for queries that start at the first key.
    causal = False
    if mask is None:
        for name in ("indices", "block_indices"):
            if kwargs.get(name) is not None:
                raise ValueError(f'attn_implementation="{NAME}" takes sparse attention as a mask, not as `{name}`')
        if is_causal and queries > 1:
            causal = True
            if key.shape[2] > queries and not kwargs.get("output_attentions"):  # The rest of a static cache is empty.
                key, value = key[:, :, :queries], value[:, :, :queries]
                position_bias = None if position_bias is None else position_bias[..., :queries]
        mask = _window(query, key, kwargs.get("sliding_window"), causal)
    mask = _restrict(mask, _same_sequence(query, key, kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")))
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)

    softcap, sinks = kwargs.get("softcap"), kwargs.get("s_aux", kwargs.get("sinks"))
    weights = None
    if kwargs.get("output_attentions"):
        mask = _restrict(mask, _past(query, key) if causal else None)
        out, weights = _explicit(query, key, value, mask, dropout, scaling, softcap, sinks)
    elif softcap or sinks is not None:
        out = _with_cap_or_sinks(query, key, value, mask, dropout, scaling, causal, softcap, sinks)
    else:
        out = _fused(query, key, value, mask, dropout, scaling, causal)
    return out.transpose(1, 2).contiguous(), weights


def _past(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    return torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()


def _window(
    query: torch.Tensor, key: torch.Tensor, size: int | tuple[int, int] | None, causal: bool
) -> torch.Tensor | None:
    """The keys in each query's sliding window, if it hides any. A pair counts the keys to the left and right."""
    if size is None:
        return None
    queries, keys = query.shape[2], key.shape[2]
    left, right = (size - 1, size - 1) if isinstance(size, int) else (keys if side < 0 else side for side in size)
    if left >= keys - 1 and (causal or right >= queries - 1):
        return None
    diagonal = 0 if causal else keys - queries
    everything = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    return everything.triu(diagonal - left).tril(diagonal + right)


def _same_sequence(
    query: torch.Tensor, key: torch.Tensor, query_starts: torch.Tensor | None, key_starts: torch.Tensor | None
) -> torch.Tensor | None:
    """The keys in each query's own sequence, where several are packed into one row."""
    if query_starts is None or key_starts is None or query.shape[0] != 1 or len(query_starts) <= 2:
        return None
    query_starts, key_starts = query_starts.to(query.device), key_starts.to(query.device)
    rows = torch.bucketize(torch.arange(query.shape[2], device=query.device), query_starts, right=True)
    columns = torch.bucketize(torch.arange(key.shape[2], device=query.device), key_starts, right=True)
    # A model may hand the text's boundaries to its other towers too.
    about_other_tokens = (query_starts[-1] != query.shape[2]) | (key_starts[-1] != key.shape[2])
    return (rows[:, None] == columns) | about_other_tokens


def _restrict(mask: torch.Tensor | None, keep: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None or keep is None:
        return keep if mask is None else mask
    return mask & keep if mask.dtype == torch.bool else mask.where(keep, -torch.inf)


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is not None:
        bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return bias.contiguous()  # T5's has the heads innermost, which PyTorch's fused kernels refuse.


def _in_accepted_dtype(mask: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor | None:
    if mask is not None and mask.is_floating_point() and mask.dtype != torch.float32:
        return mask.to(query.dtype)
    return mask


def _fused(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scale: float | None,
    causal: bool,
) -> torch.Tensor:
    mask = _in_accepted_dtype(mask, query)
    if causal and mask is not None:
        mask, causal = _restrict(mask, _past(query, key)), False
    heads, key_heads = query.shape[1], key.shape[1]
    grouped = heads != key_heads
    # PyTorch may serve the call, and would take such groups to its slow math kernel.
    if grouped and (mask is not None or not key.shape[3] == value.shape[3] <= MAX_HEAD_DIM):
        if query.shape[2] == 1 and (mask is None or mask.dim() < 3 or mask.shape[-3] == 1):
            # The heads of a group become the rows of one head, so that decoding does not copy the cache.
            rows = query.squeeze(2).unflatten(1, (key_heads, -1))
            out = scaled_dot_product_attention(rows, key, value, mask, dropout, scale=scale)
            return out.flatten(1, 2).unsqueeze(2)
        key, value, grouped = _for_each_head(key, heads), _for_each_head(value, heads), False
    return scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)


def _with_cap_or_sinks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scale: float | None,
    causal: bool,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The op under `flash_attn_func`, which unlike that takes a boolean mask and SDPA's diagonal."""
    if not query.is_meta and torch.is_autocast_enabled(query.device.type):
        query, key, value = (autocast_to(torch.get_autocast_dtype(query.device.type), x) for x in (query, key, value))
    call = AttentionArgs(
        query,
        key,
        value,
        _in_accepted_dtype(mask, query),
        sink=sinks.float().contiguous() if sinks is not None and sinks.dim() == 1 else None,
        seed=draw_seed(dropout, query),
        scale=scale,
        bottom_right=False,
        right=0 if causal else -1,
        softcap=softcap or 0.0,
        dropout_p=dropout,
    )
    out, lse = attention_with_lse(*call)
    if sinks is not None and sinks.dim() > 1:  # The op has none for each query, but they only scale their rows.
        out = (out * (lse[..., None] - sinks).sigmoid()).to(out.dtype)
    return out


def _for_each_head(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    return tensor.unsqueeze(2).expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(1, 2)


def _explicit(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The formula in PyTorch's ops, since no kernel keeps the weights. Returns the output and those."""
    if not torch.compiler.is_compiling():
        dispatcher.fallback("the call asks for the attention weights")
    heads, keys = query.shape[1], key.shape[2]
    scores = (query * (query.shape[3] ** -0.5 if scale is None else scale)) @ _for_each_head(key, heads).mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        lowest = torch.finfo(scores.dtype).min  # Unlike -inf, it leaves a row of padding finite.
        scores = scores.where(mask, lowest) if mask.dtype == torch.bool else (scores + mask).clamp(min=lowest)
    if sinks is not None:  # One more score, for each head or each query, whose value is zero.
        sinks = sinks[:, None, None] if sinks.dim() == 1 else sinks
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = F.dropout(scores.softmax(-1)[..., :keys].to(value.dtype), dropout)
    return weights @ _for_each_head(value, heads), weights


def _obstacle(model: Any) -> str | None:
    """Say why the model would not work with SDPA's masks under another name, if so."""
    modules = {cls.__module__ for cls in type(model).__mro__ if hasattr(cls, "_supports_sdpa")}
    # With this flag Gemma 2 still makes causal masks, but no longer says that it is causal where they are left out.
    takes_masks = modules & _TAKE_SDPAS_MASKS and not getattr(model.config, "use_bidirectional_attention", False)
    if not (model._supports_sdpa or takes_masks):
        return "it does not support SDPA"
    if any(map(_asks_for_sdpa, modules - {_MODELING})):
        return 'its code knows SDPA only by the name "sdpa"'
    return None


@functools.cache
def _asks_for_sdpa(module: str) -> bool:
    try:
        return _ASKS_FOR_SDPA.search(inspect.getsource(sys.modules[module])) is not None
    except (KeyError, OSError, TypeError):  # It was typed into a notebook, say.
        return False


def _is_supported_release() -> bool:
    return int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5


def _register_attention() -> None:
    if not _is_supported_release():
        return
    modeling_utils = sys.modules[_MODELING]
    # transformers checks its own names against the model, but takes any other on trust. A model with attention code
    # of its own, such as BLOOM, would then add a boolean mask to its scores, or get no mask and see the future.
    choose = modeling_utils.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_safely(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention != NAME or (obstacle := _obstacle(model)) is None:
            return choose(model, requested_attention, *args, **kwargs)
        default = choose(model, None, *args, **kwargs)
        message = f'{type(model).__name__} uses attn_implementation="{default}" instead of "{NAME}": {obstacle}'
        warnings.warn(message, stacklevel=2)
        return default

    modeling_utils.PreTrainedModel.get_correct_attn_implementation = choose_safely
    modeling_utils.AttentionInterface.register(NAME, attention)


def _register_masks() -> None:
    # Without this, transformers makes no mask at all, and padding is attended to.
    if _is_supported_release():
        masking_utils = sys.modules[_MASKING]
        masking_utils.AttentionMaskInterface.register(NAME, masking_utils.sdpa_mask)


def register() -> None:
    """Register the name with transformers now if its models are loaded, and otherwise as soon as they are."""
    when_imported(_MASKING, _register_masks)
    when_imported(_MODELING, _register_attention)
