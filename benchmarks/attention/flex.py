"""Windows and packed sequences beside compiled FlexAttention."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import torch_tunedops as tt
from benchmarks.attention import block_mask, passes
from benchmarks.attention.contenders import CONTENDERS
from benchmarks.attention.sparse_cases import SparseCase
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable
from torch_tunedops.cli.accuracy import SAMPLED_ROWS, error_between, evenly_spaced

Tensor = torch.Tensor
Attention = Callable[..., Tensor]

METHOD = "FlexAttention is compiled in the default mode for static shapes, and its block mask is built beforehand"


def measure(case: SparseCase, device: str, *, effort: Effort) -> Json:
    arguments = case.arguments(device)
    tensors = [arguments[name] for name in ("query", "key", "value")]
    if case.trained:
        tensors.append(passes.gradient_like(tensors[0]))
    rule = block_mask.mask_mod(case, device)

    # Each gets contiguous tensors in its own layout.
    runnables = {}
    if device == "cuda" or not case.trained:  # FlexAttention has no backward pass on the CPU.
        theirs = [x.contiguous() for x in tensors]
        runnables["flex"] = Runnable(_bind(_flex(case, rule, device), theirs), contextlib.nullcontext)
    ours = [x[0].transpose(0, 1) if case.lengths else x.transpose(1, 2) for x in tensors]
    runnables["ours"] = Runnable(_bind(_ours(case, device), ours), CONTENDERS["ours"].context)

    entries = passes.compare(runnables, _error(tensors, rule), effort, device)
    for entry in entries.values():
        passes.add_speedup(entry, entries.get("flex", {}))
        passes.add_rate(entry, case.flops * (1 + passes.BACKWARD_WORK * case.trained))
    return {"window": list(case.window), "lengths": list(case.lengths), "contenders": entries}


def _bind(attention: Attention, tensors: Sequence[Tensor]) -> Callable[[], Tensor]:
    """A fourth tensor is the output's gradient, and asks for both passes."""
    if len(tensors) == 4:
        return functools.partial(passes.query_gradient, attention, *tensors)
    return functools.partial(attention, *tensors)


def _flex(case: SparseCase, rule: block_mask.MaskMod, device: str) -> Attention:
    function: Callable[..., Any] = flex_attention
    if device == "cuda":
        torch.compiler.reset()  # Each call is another compilation of one function, and Dynamo allows only eight.
        function = torch.compile(function, fullgraph=True, dynamic=False)
    return functools.partial(function, block_mask=block_mask.build(rule, case.shape[2], device))


def _ours(case: SparseCase, device: str) -> Attention:
    function: Callable[..., Any] = tt.flash_attn_func
    if case.lengths:
        starts = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)
        longest = max(case.lengths)
        function = functools.partial(
            tt.flash_attn_varlen_func,
            cu_seqlens_q=starts,
            cu_seqlens_k=starts,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
        )
    return functools.partial(function, causal=case.causal, window_size=case.window)


def _error(tensors: Sequence[Tensor], rule: block_mask.MaskMod) -> Callable[[str, Tensor], float]:
    """Measure sampled rows of the last head. A row's output and its query's gradient depend on no other row."""
    query, key, value, *grad = (x[-1, -1].double() for x in tensors)
    positions = torch.arange(len(key), device=key.device)
    rows = positions[evenly_spaced(len(query), SAMPLED_ROWS)]
    attention = functools.partial(F.scaled_dot_product_attention, attn_mask=rule(None, None, rows[:, None], positions))
    exact = _bind(attention, [query[rows], key, value, *(x[rows] for x in grad)])()

    def error(name: str, found: Tensor) -> float:
        sequence = found if found.dim() == 3 else found[-1]
        return error_between(sequence[-1, rows] if name == "flex" else sequence[rows, -1], exact).relative_l2

    return error
