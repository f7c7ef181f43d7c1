"""SDPA's calls with gradients or dropout: which run on our kernels, and how they become a call of `with_lse`'s op."""

from __future__ import annotations

import math

import torch
from torch.nn.attention import SDPBackend

from torch_tunedops._compat.pytorch import FUSED_SDPA_RANKS, is_fake, is_transformed
from torch_tunedops._compat.triton import INTERPRETED
from torch_tunedops._settings import current
from torch_tunedops.arch import detect
from torch_tunedops.library.checks import estimate, known
from torch_tunedops.ops.attention import native, shapes
from torch_tunedops.ops.attention.arguments import AttentionArgs, draw_seed
from torch_tunedops.ops.attention.problem import MAX_HEAD_DIM
from torch_tunedops.runtime.layout import FLOATS, HALVES

Tensor = torch.Tensor

LEAST_FLOPS = 5e10
"""Of the forward pass. Two ops and an autograd function cost the host more than a smaller call can gain."""

_WIDEST_ON_HOPPER = 128


def takes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> bool:
    """Bad arguments are left to whichever route follows.

    A traced graph outlives the settings. So `native="always"` does not shape it, and what `native="never"` makes of it
    is right under any setting.
    """
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if query.dtype not in FLOATS or min(x.dim() for x in tensors[:3]) < 2:
        return False
    setting, traced = current().native, is_fake(query)
    insists = setting == "never" or (INTERPRETED and query.is_cpu)
    # PyTorch's dropout draws another mask. So no search could race it, and no off switch could reach it in a graph.
    if (setting == "always" and not traced) or not (insists or (dropout_p == 0 and _is_large(query, key, value))):
        return False
    if is_transformed() or torch.compiler.is_exporting() or (query.is_cuda and not torch.cuda.is_available()):
        return False
    arch = detect(query.device)
    if arch.obstacle is not None or not all(_is_ordinary(x, traced) for x in tensors):
        return False
    if not all(known(x.shape[-1] <= MAX_HEAD_DIM) for x in (query, value)):
        return False
    if insists or native.enabled_backends() != native.BACKENDS:
        return bool(insists)
    if (
        arch.has_wgmma
        and _suits_hopper(query, key, value)
        and (mask is None or _is_padding(mask, query, key, is_causal))
    ):
        return True
    # Elsewhere PyTorch's fused kernels are ahead of the portable ones, or are not known to be behind. Its other kernel
    # is slow and keeps every score, but only it has the gradients of a row that a huge bias hides.
    if query.dtype not in HALVES or (mask is not None and mask.dtype != torch.bool):
        return False
    return not _is_fused(query, key, value, mask, is_causal, enable_gqa)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Run a call that `takes` has accepted."""
    shapes.check_dropout(dropout_p)
    shape = shapes.output_shape(query, key, value, mask, enable_gqa)
    pairs = [(key.shape[0], shape[0]), (value.shape[0], shape[0]), (key.shape[1], value.shape[1])]
    pairs += zip(query.shape[:2], shape, strict=False)
    as_it_is = query.dim() == key.dim() == value.dim() == 4 and all(known(a == b) for a, b in pairs)
    call = AttentionArgs(*((query, key, value, mask) if as_it_is else _in_four_dims(shape, query, key, value, mask)))
    call = call._replace(seed=draw_seed(dropout_p, query), dropout_p=dropout_p, scale=scale)
    out = torch.ops.tuned._flash_attn_with_lse.default(*call._replace(bottom_right=False, right=is_causal - 1))[0]
    if as_it_is:
        return out
    # A copy, since the result of PyTorch's unfused kernel may be changed in place.
    return out.new_empty_strided(shape, shapes.output_strides(query, shape)).copy_(out.reshape(shape))


def _in_four_dims(
    shape: tuple[int, ...], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Broadcast the dims before the heads and merge them, and give the key and the value equally many heads."""
    padded = [1, 1, *shape[:-2]]
    leading, heads = padded[:-1], padded[-1]

    def merged(x: Tensor) -> Tensor:
        last = (1, 1, 1, *x.shape)[-3:]
        return x.expand(*leading, *last).flatten(0, -4)

    query, key, value = merged(query).expand(-1, heads, -1, -1), merged(key), merged(value)
    if not known(key.shape[1] == value.shape[1]):
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    return query, key, value, None if mask is None else merged(mask)


def _is_ordinary(x: Tensor, traced: bool) -> bool:
    plain = not x.is_nested and (traced or type(x) in (torch.Tensor, torch.nn.Parameter))
    return plain and all(known(size > 0) for size in x.shape)


def _is_large(query: Tensor, key: Tensor, value: Tensor) -> bool:
    scores = math.prod(map(estimate, (*query.shape[:-1], key.shape[-2])))
    return 2 * scores * estimate(query.shape[-1] + value.shape[-1]) >= LEAST_FLOPS


def _suits_hopper(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.dtype not in HALVES or not query.dim() == key.dim() == value.dim() == 4:
        return False
    dim = query.shape[3]
    return (
        all(known(a == b) for a, b in [(query.shape[0], key.shape[0]), *zip(key.shape, value.shape, strict=True)])
        and known(dim <= _WIDEST_ON_HOPPER)
        and known(dim % 8 == 0)
        and all(known(x.stride(3) == 1) and all(known(step > 0) for step in x.stride()) for x in (query, key, value))
    )


def _is_padding(mask: Tensor, query: Tensor, key: Tensor, is_causal: bool) -> bool:
    """Say whether both the Hopper kernels and cuDNN take the mask, so that each pass has a race."""
    if is_causal or mask.requires_grad or mask.dtype == torch.float32 or torch.are_deterministic_algorithms_enabled():
        return False
    return _is_same_along(mask, -2) and (_is_same_along(mask, -3) or known(key.shape[1] == query.shape[1]))


def _is_same_along(mask: Tensor, dim: int) -> bool:
    return mask.dim() < -dim or known(mask.shape[dim] == 1) or known(mask.stride(dim) == 0)


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, gqa: bool) -> bool:
    if not query.dim() == key.dim() == value.dim() in FUSED_SDPA_RANKS:
        return False
    if not all(known(x.stride(-1) == 1) for x in (query, key, value)) or not (
        gqa or known(query.shape[-3] == key.shape[-3])
    ):
        return False
    backend = native.chosen_backend(query.device, (query, key, value, mask), is_causal, needs_gradients=True)
    return backend != SDPBackend.MATH
