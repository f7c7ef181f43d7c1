"""The launches that come before a call's block-sparse kernel, and the one that follows it."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops._compat.triton import COPIES_REGISTER_OPERANDS
from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.problem import LOG2_E, Problem
from torch_tunedops.ops.attention.skipping import choice_kernel, merge_kernel, order_kernel, sample_kernel
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Pointer, Scalar
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import bucket

BLOCK: int = choice_kernel.BLOCK.value
SAMPLES = 256
"""The rows of each matrix that are computed exactly."""
CHUNKS = 32
"""The programs that share the sorting of a matrix's tokens."""

_HANDED_ON = ("tokens", "origins", "means", "kept", "findings")


def choice(p: Problem, arch: Arch, tolerance: float) -> Program:
    """It takes the query, key and value. It returns them sorted, their block mask, and the rest that `merge` needs."""
    buffers, blocks = _buffers(p), -(-p.q_len // BLOCK)
    values = _arguments(p, arch, buffers) | {"tolerance": Scalar(min(tolerance, 2.0**127), "fp32")}
    stages = 2 if arch.shared_memory > 2**17 and not COPIES_REGISTER_OPERANDS else 1  # Such copies would spill.
    launches = [
        with_pdl(arch, kernel, p.slices * programs, values, {"num_warps": warps, "num_stages": stages})
        for kernel, programs, warps in [
            (order_kernel.tuned_attention_find_centres, 2, 8),
            (order_kernel.tuned_attention_label_tokens, 2 * CHUNKS, 4),
            (order_kernel.tuned_attention_sort_tokens, 3 * CHUNKS, 4),
            (sample_kernel.tuned_attention_mean_queries, blocks, 4),
            (sample_kernel.tuned_attention_draw_samples, 1, 8),
            (choice_kernel.tuned_attention_probe_blocks, blocks, 4),
            (choice_kernel.tuned_attention_rank_blocks, blocks, 4),
            (choice_kernel.tuned_attention_try_levels, SAMPLES, 4),
            (choice_kernel.tuned_attention_choose_blocks, 1, 8),
        ]
    ]
    return Program(("query", "key", "value"), buffers, launches, lambda found: found[: len(_HANDED_ON)])


def merge(p: Problem, arch: Arch) -> Program:
    """It takes `choice`'s results, and then the kept blocks' output and log-sum-exp."""
    values = _arguments(p, arch, _buffers(p))
    values |= {"partial": Pointer("partial", p.dtype, True), "lse": Pointer("lse", torch.float32)}
    programs, options = p.slices * -(-p.q_len // choice_kernel.STEP.value), {"num_warps": 4, "num_stages": 1}
    launch = with_pdl(arch, merge_kernel.tuned_attention_add_stand_ins, programs, values, options)
    return Program((*_HANDED_ON, "partial", "lse"), {"out": p.result}, [launch])


def _width(p: Problem) -> int:
    return max(bucket(p.qk_dim), 64)  # See `arguments.narrowest_block`.


def _buffers(p: Problem) -> dict[str, Layout]:
    """Those that are handed on come first."""
    blocks, width = -(-p.q_len // BLOCK), _width(p)
    centres = (p.slices, 2, order_kernel.CENTRES.value)
    return {
        "tokens": dense((3, p.batch, p.heads, p.q_len, p.qk_dim), p.dtype),
        "origins": dense((p.slices, p.q_len), torch.int32),
        "means": dense((3, p.slices, blocks, width), p.dtype),
        "kept": dense((p.batch, p.heads, blocks, blocks), torch.bool),
        "findings": dense((p.batch, p.heads, 2), torch.float32),
        "modes": dense((p.slices,), torch.int32),
        "directions": dense((*centres, width), p.dtype),
        "biases": dense(centres, torch.float32),
        "places": dense(centres, torch.int32),
        "labels": dense((p.slices, 2, p.q_len), torch.int32),
        "counts": dense((p.slices, 2, CHUNKS, centres[2]), torch.int32),
        "distances": dense((p.slices, p.q_len), torch.float32),
        "samples": dense((p.slices, SAMPLES), torch.int32),
        "shares": dense((p.slices, SAMPLES), torch.float32),
        "gaps": dense((p.slices, blocks, blocks), torch.float32),
        "levels": dense((p.slices, blocks, blocks), torch.int8),
        "weights": dense((p.slices, SAMPLES, blocks, 2), torch.float32),
        "outputs": dense((p.slices, SAMPLES, blocks, width), p.dtype),
        "errors": dense((p.slices, SAMPLES, choice_kernel.LEVELS.value), torch.float32),
    }


def _arguments(p: Problem, arch: Arch, buffers: dict[str, Layout]) -> dict[str, Any]:
    return {
        **arguments.shared(p, p.scale, arguments.features(p, arch)),
        **{name: Pointer(name, layout.dtype, True) for name, layout in buffers.items()},
        "matrices": Scalar(p.slices),
        "heads": Scalar(p.heads),
        "length": Scalar(p.q_len),
        "exponent": Scalar(p.scale * LOG2_E, "fp32"),
        "SAMPLES": SAMPLES,
        "CHUNKS": CHUNKS,
        "WIDTH": _width(p),
        "DIM": p.qk_dim,
    }
