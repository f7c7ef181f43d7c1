"""The 8-bit operands: their buffers, and the launch that fills them."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.problem import HALVES, MASK, Problem
from torch_tunedops.ops.attention.quantised import quantise_kernel
from torch_tunedops.ops.launching import early
from torch_tunedops.tuning.launch import Launch, Pointer, Scalar

BLOCK: int = quantise_kernel.BLOCK.value
QUERY, KEY, QUERY_SCALES, BLOCK_SCALES, VALUE = range(MASK + 1, MASK + 6)
"""Their places among a bound launch's tensors."""

_LONGEST_RUN = 8  # Blocks for one program.
_PROGRAMS = 4  # For each processor, at the least.


def obstacle(p: Problem) -> str | None:
    """Say why a call cannot run in 8 bits."""
    if p.dtype not in HALVES or p.qk_dim != p.v_dim or p.qk_dim not in (64, 128):
        return "the 8-bit kernels take float16 and bfloat16, and head dims of 64 and 128"
    if p.causal or p.mask_kind == "dense" or (p.mask.head and p.key_group > 1):
        return "the 8-bit kernels take no mask but one over the keys"
    if not (p.aligned and p.outer == 1 and p.key_group == p.value_group and 2**-30 <= p.scale <= 2**30):
        return "the 8-bit kernels take aligned rows, one batch dim and a positive scale"
    return None if sum(_blocks(p)) * BLOCK < 2**31 else "the call has too many rows for the 8-bit kernels"


def padded(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


def _blocks(p: Problem) -> tuple[int, int]:
    return p.slices * padded(p.q_len) // BLOCK, p.slices // p.key_group * padded(p.kv_len) // BLOCK


def allocate(p: Problem, fp8: bool, like: torch.Tensor) -> list[torch.Tensor]:
    (queries, keys), size = _blocks(p), BLOCK * p.qk_dim
    wanted = [(queries * size, torch.int8), (keys * size, torch.int8), (queries * BLOCK, torch.float32)]
    wanted += [(keys * quantise_kernel.SCALES.value, torch.float32), *[(keys * size, torch.float8_e4m3fn)] * fp8]
    return [like.new_empty(count, dtype=dtype) for count, dtype in wanted]


def shared(p: Problem, arch: Arch) -> dict[str, Any]:
    """Return the arguments that all the 8-bit kernels share."""
    return arguments.shared(p, p.scale, arguments.features(p, arch, backward=True)) | {
        "q_small": Pointer(QUERY, torch.int8, True),
        "k_small": Pointer(KEY, torch.int8, True),
        "q_scales": Pointer(QUERY_SCALES, torch.float32, True),
        "block_scales": Pointer(BLOCK_SCALES, torch.float32, True),
    }


def launch(p: Problem, arch: Arch, fp8: bool, factor: float) -> Launch:
    values = shared(p, arch) | {"v_small": Pointer(VALUE, torch.float8_e4m3fn, True) if fp8 else None}
    (queries, keys), runs_of_keys = _blocks(p), 1 + fp8
    run = max(min((queries + runs_of_keys * keys) // (_PROGRAMS * arch.processors), _LONGEST_RUN), 1)
    runs = [-(-length // (run * BLOCK)) for length in (p.q_len, p.kv_len)]
    programs = p.slices * runs[0] + p.slices // p.key_group * runs[1] * runs_of_keys
    values |= {"factor": Scalar(factor, "fp32"), "run": Scalar(run)}
    two_at_a_time = {"maxnreg": 128} if arch.vendor == "nvidia" else {}  # One then computes while the other loads.
    return early(arch, quantise_kernel.tuned_attention_quantise, programs, values, {"num_warps": 8, **two_at_a_time})
