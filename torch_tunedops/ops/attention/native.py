"""PyTorch's own attention, with the few faults of its fused kernels steered around."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch.nn.attention import SDPBackend

from torch_tunedops._compat import pytorch
from torch_tunedops._compat.pytorch import pytorch_sdpa
from torch_tunedops.arch import Arch, detect
from torch_tunedops.library.checks import estimate, known, proven

BACKENDS = tuple(pytorch.SDPA_ENABLED)

NO_DROPOUT = -0.0
"""PyTorch keeps cuDNN's plans by the bytes of a key that lacks the gradient's strides, and a plan for other strides
gives wrong numbers. The sign sets our plans, which are all for the output's strides, apart from those of other code."""


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """Differentiable, and laid out as PyTorch chooses."""
    if scale is not None and scale <= 0:  # Fused kernels scale their -inf too, and cuDNN its maximum.
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    if known(query.shape[-1] == 0):  # On a GPU, PyTorch returns None.
        query, key = (torch.nn.functional.pad(x, (0, 8)) for x in (query, key))
    query, key, value = _aligned(query), _aligned(key), _aligned(value)
    if attn_mask is not None and attn_mask.dim() < 2:
        attn_mask = attn_mask.reshape(1, attn_mask.numel())
    if attn_mask is not None and known(attn_mask.stride(-1) > 1):  # As T5's bias is. No fused kernel would take it.
        attn_mask = _copied(attn_mask, torch.contiguous_format)
    if attn_mask is not None and attn_mask.dtype != torch.bool:  # PyTorch makes a new one of a boolean mask.
        attn_mask = _aligned(attn_mask)
    if attn_mask is not None and attn_mask.dtype == torch.bool and attn_mask.is_cuda:
        # For cuDNN, PyTorch would turn False into -65504, and a row with no key would not come out as zeros.
        attn_mask = query.new_zeros(()).where(attn_mask, -torch.inf)
    if attn_mask is not None and attn_mask.requires_grad and query.is_cuda and not query.requires_grad:
        # The fused forward looks only at the query, key and value to decide whether to keep what backward reads.
        query = query + attn_mask[..., :0].sum()
    if attn_mask is not None and attn_mask.requires_grad and is_causal:
        # The fused backward skips the blocks above the diagonal, and leaves that part of the mask's gradient unwritten.
        attn_mask, is_causal = _with_causality(attn_mask, query, key), False
    if dropout_p == 1:  # Fused kernels divide by the share that is kept.
        return attention(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa) * 0
    dropout_p = dropout_p or NO_DROPOUT
    try:
        out = pytorch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    except RuntimeError as error:
        if attn_mask is None or not is_causal or "is_causal" not in str(error):
            raise
        # Some of PyTorch's kernels apply both, as ours do, and some refuse.
        both = _with_causality(attn_mask, query, key)
        out = pytorch_sdpa(query, key, value, both, dropout_p, scale=scale, enable_gqa=enable_gqa)
    if out.grad_fn is not None and "ScaledDotProduct" in out.grad_fn.name():
        out.register_hook(functools.partial(_laid_out, strides=out.stride()))
    return out


def _laid_out(grad: torch.Tensor | None, strides: Sequence[int]) -> torch.Tensor | None:
    """Give a fused backward its gradient at an aligned address, and always with the output's strides."""
    if grad is None:
        return None
    steps = zip(grad.shape, grad.stride(), strides, strict=True)
    if _starts_aligned(grad) and all(known(size == 1) or known(a == b) for size, a, b in steps):
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """Fused kernels give wrong answers, or fault, on rows that do not start at multiples of 16 bytes."""
    unit = 16 // x.element_size()
    # PyTorch does see a row that is not contiguous, or not a multiple of 16 bytes long.
    noticed = proven(x.shape[-1] % unit != 0) or not known(x.stride(-1) == 1)
    steps = zip(x.shape[:-1], x.stride(), strict=False)
    if _starts_aligned(x) and (noticed or all(known(size == 1) or proven(step % unit == 0) for size, step in steps)):
        return x
    return _copied(x, torch.preserve_format)


def _copied(x: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    """A plain copy would write out every repeat along a broadcast dim."""
    repeats = [known(step == 0) and not x.requires_grad for step in x.stride()]
    once = x[tuple(slice(0, 1) if repeat else slice(None) for repeat in repeats)]
    return once.clone(memory_format=layout).expand(x.shape)


def _starts_aligned(x: torch.Tensor) -> bool:
    """A tensor that is traced or transformed has no address, but its storage will be aligned."""
    real = type(x) is torch.Tensor and pytorch.has_storage(x) and not pytorch.in_functorch()
    return known((x.data_ptr() if real else x.storage_offset() * x.element_size()) % 16 == 0)


def _with_causality(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    past = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    return mask & past if mask.dtype == torch.bool else mask.where(past, -torch.inf)


def zeros(shape: tuple[int, ...], query: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
    """The result of an empty call, with zero gradients. PyTorch's CPU kernel ends the process if there are no heads."""
    out = query.new_zeros(shape)
    for tensor in (query, *others):
        if tensor is not None:
            out = out + tensor.unsqueeze(-1)[..., :0].sum()
    return out


def infer(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """`attention` with our kernels' arguments, for real tensors without gradients."""
    args = query, key, value, attn_mask, is_causal, scale, enable_gqa
    return inference_like(*args)(*args)


def inference_like(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Callable[..., torch.Tensor]:
    """Return the quickest form of `infer` for calls with these layouts and numbers."""
    if (
        is_causal
        or attn_mask is not None
        or (scale is not None and scale <= 0)
        or not query.shape[-1]
        or (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15
        or math.gcd(*query.stride()[:-1], *key.stride()[:-1], *value.stride()[:-1]) & 7
    ):
        return lambda query, key, value, mask, *numbers: attention(query, key, value, mask, 0.0, *numbers)
    if scale is None and not enable_gqa:
        return lambda query, key, value, *_: pytorch_sdpa(query, key, value)
    return lambda query, key, value, *_: pytorch_sdpa(query, key, value, scale=scale, enable_gqa=enable_gqa)


def can_ask(arch: Arch, device: torch.device) -> bool:
    """Say whether PyTorch can be asked about `arch`. Of a GPU that is only compiled for, we assume the usual."""
    return device.type == "cuda" and torch.cuda.is_available() and not arch.is_interpreter and detect(device) == arch


def chosen_backend(
    device: torch.device, tensors: Sequence[torch.Tensor | None], is_causal: bool, needs_gradients: bool
) -> SDPBackend:
    """Ask PyTorch which kernel it would run on `device` for a query, key, value and mask with contiguous rows.

    That depends on its build, the GPU, cuDNN's version and the user's switches. The tensors need hold no data.
    """

    def probe(x: torch.Tensor | None) -> torch.Tensor | None:
        if x is None:
            return None
        shape = [1] * (4 - x.dim()) + [estimate(size) for size in x.shape]
        return torch.empty(shape[-1], dtype=x.dtype, device=device).expand(shape)

    with pytorch.without_modes(), torch.inference_mode(False), torch.set_grad_enabled(needs_gradients):
        query, key, value, mask = map(probe, tensors)
        assert query is not None and key is not None and value is not None
        arguments = (query.detach().requires_grad_(needs_gradients), key, value, mask, 0.0, is_causal)
        try:
            return SDPBackend(pytorch.sdpa_choice(*arguments, enable_gqa=query.shape[1] != key.shape[1]))
        except RuntimeError:  # The user has turned off every kernel that takes the call.
            return SDPBackend.MATH


def enabled_backends() -> tuple[str, ...]:
    """Name the kernels that `torch.nn.attention.sdpa_kernel` and its like have left PyTorch."""
    return tuple(name for name, is_enabled in pytorch.SDPA_ENABLED.items() if is_enabled())
