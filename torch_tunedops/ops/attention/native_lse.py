"""PyTorch's fused kernels, where they take a call and its log-sum-exp, and the reference elsewhere.

Only NVIDIA's cuDNN and FlashAttention are used, whose log-sum-exp is the natural one. So either pass may be theirs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend

from torch_tunedops._compat import pytorch
from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import arguments, reference, shapes
from torch_tunedops.ops.attention.arguments import AttentionArgs, BackwardArgs
from torch_tunedops.ops.attention.native import NO_DROPOUT, can_ask, chosen_backend, enabled_backends
from torch_tunedops.runtime.layout import HALVES, with_strides

Tensor = torch.Tensor

_CUDNN, _FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION


def may_fuse(call: AttentionArgs, saved: BackwardArgs | None = None) -> bool:
    """Say whether the call is of a form that FlashAttention takes, or else cuDNN on Hopper. Works on meta tensors."""
    if saved is not None and (saved.grad_lse is not None or saved.to_mask or call.deterministic):
        return False
    square = call.query.shape[2] == call.key.shape[2]
    return (
        call.query.dtype in HALVES
        and (call.attn_mask is None or _is_padding(call, call.attn_mask))
        and all(x is None for x in (call.slopes, call.sink, call.query_starts))
        and not (call.softcap or call.dropout_p or call.is_empty)
        and call.left < 0
        and (call.right < 0 or (call.right == 0 and (square or not call.bottom_right)))
        and call.factor > 0
        and call.query.shape[3] % 8 == 0
        and call.query.shape[3] == call.value.shape[3] <= 128
        and all(map(arguments.has_rows, call[:3]))
    )


def _is_padding(call: AttentionArgs, mask: Tensor) -> bool:
    """Only SDPA's calls count, since they hide the log-sum-exp, and cuDNN has its own for a row with no key."""
    for_keys = mask.dim() < 2 or mask.shape[-2] == 1 or mask.stride(-2) == 0
    return for_keys and mask.dtype != torch.float32 and call.right < 0 and not call.bottom_right


def _bias(call: AttentionArgs) -> Tensor | None:
    if call.attn_mask is None or not _is_padding(call, call.attn_mask):
        return None
    mask = call.attn_mask[(None,) * (4 - call.attn_mask.dim())][:, :, :1].detach()
    mask = mask.expand(len(call.query), -1, 1, call.key.shape[2])
    return (call.query.new_zeros(()).where(mask, -torch.inf) if mask.dtype == torch.bool else mask).contiguous()


def is_available(call: AttentionArgs, arch: Arch, device: torch.device, backward: bool) -> bool:
    """For a call that `may_fuse`, say whether PyTorch would pick one of the two kernels."""
    if arch.vendor == "nvidia" and can_ask(arch, device):
        tensors = (*call[:3], call.attn_mask)
        return chosen_backend(device, tensors, call.right == 0, needs_gradients=backward) in (_CUDNN, _FLASH)
    lopsided = call.right == 0 and call.query.shape[2] != call.key.shape[2]
    usable = {"flash": not lopsided and call.attn_mask is None, "cudnn": arch.has_wgmma}
    return arch.vendor == "nvidia" and any(usable.get(name) for name in enabled_backends())


def _backend(call: AttentionArgs, bias: Tensor | None, saved: BackwardArgs | None = None) -> SDPBackend | None:
    if not (call.query.is_cuda and torch.version.cuda and may_fuse(call, saved)):
        return None
    with torch.set_grad_enabled(saved is not None):  # Some kernels take more head dims forward than backward.
        query = call.query.detach().requires_grad_(saved is not None)
        grouped = query.shape[1] != call.key.shape[1]
        return SDPBackend(pytorch.sdpa_choice(query, *call[1:3], bias, 0.0, call.right == 0, enable_gqa=grouped))


def forward(*args: Any) -> tuple[Tensor, Tensor]:
    call = AttentionArgs(*args)
    bias, causal = _bias(call), call.right == 0
    backend = _backend(call, bias)
    found: Any
    if backend == _CUDNN:
        found = pytorch.cudnn_attention(*call[:3], bias, True, 0.0, causal, scale=call.scale)
    elif backend == _FLASH:
        found = pytorch.flash_attention(*call[:3], 0.0, causal, scale=call.scale)
    else:
        return reference.forward(*args)
    return shapes.in_output_layout(found[0], call.query), found[1].reshape(call.query.shape[:3]).contiguous()


def backward(*args: Any) -> list[Tensor]:
    saved, call = arguments.split(args)
    bias = _bias(call)
    backend, out = _backend(call, bias, saved), saved.out
    if backend not in (_CUDNN, _FLASH):
        return reference.backward(*args)
    lse = saved.lse if bias is None else reference.usable_lse(saved.lse)
    grad = with_strides(saved.grad, out.stride())
    sizes = (None, None, call.query.shape[2], call.key.shape[2], NO_DROPOUT, call.right == 0)
    if backend == _CUDNN:
        seed = lse.new_empty((), dtype=torch.int64)
        op = pytorch.cudnn_attention_backward
        found = op(grad, *call[:3], out, lse[..., None], seed, seed, bias, *sizes, scale=call.scale)
    else:
        seed = lse.new_empty(2, dtype=torch.uint64)
        op = pytorch.flash_attention_backward
        found = op(grad, *call[:3], out, lse, *sizes, seed, seed, scale=call.scale)
    return [shapes.in_output_layout(result, x) for result, x in zip(found, call[:3], strict=True)]
