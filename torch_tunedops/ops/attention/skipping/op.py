"""Which of `flash_attn`'s calls skip blocks, and how such a call runs.

No search decides that, since a search's noise has nothing to skip. The kernel for the kept blocks has its own search.
"""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops._compat import autograd, pytorch
from torch_tunedops._settings import current
from torch_tunedops._trace import open_traces, record
from torch_tunedops.arch import Arch
from torch_tunedops.library import registry
from torch_tunedops.ops.attention import describe
from torch_tunedops.ops.attention.block_arguments import PARAMETERS, BlockArgs
from torch_tunedops.ops.attention.block_sparse import WithLse
from torch_tunedops.ops.attention.op import dispatcher, permitted
from torch_tunedops.ops.attention.problem import Problem
from torch_tunedops.ops.attention.skipping import programs
from torch_tunedops.ops.attention.tunable import AttentionTunable
from torch_tunedops.runtime.layout import HALVES, dtype_name
from torch_tunedops.tuning.contract import Runner, Task
from torch_tunedops.tuning.progress import summarise, warn_once

Tensor = torch.Tensor

SHORTEST = 8000
"""The work of choosing grows with the length, and what it saves with the square."""
LEAST_FLOPS = 4e11
"""Choosing takes about 0.1 ms on an H200, however small the call. This many take 0.7 ms."""


class KeptBlocks(WithLse):
    """No gradient needs this log-sum-exp, so it may come from an 8-bit kernel."""

    schema = f"_attention_kept_blocks({PARAMETERS}) -> (Tensor, Tensor)"

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> AttentionTunable:
        return permitted(AttentionTunable(self, arch, device, describe.block_sparse(BlockArgs(*args), with_lse=True)))


KEPT_BLOCKS = registry.register(KeptBlocks())


def unsupported_reason(p: Problem) -> str | None:
    """Say why a call must keep all its blocks."""
    needs = {
        "no gradients": not autograd.is_training(),
        f"as many keys as queries, and {SHORTEST} or more": p.q_len == p.kv_len >= SHORTEST,
        f"at most 2**22 tokens, not {p.q_len}": p.q_len <= 2**22,
        f"{LEAST_FLOPS:g} FLOPs or more, not {p.flops:.2g}": p.flops >= LEAST_FLOPS,
        "no mask, and no causal call": p.mask_dtype is None and not p.causal,
        f"float16 or bfloat16, not {dtype_name(p.dtype)}": p.dtype in HALVES,
        "one head dim of up to 128": p.qk_dim == p.v_dim <= 128,
        "no grouped heads": p.key_group == p.value_group == 1,
        "contiguous and aligned rows": p.aligned,
        "one batch dim": p.outer == 1,
        f"a scale from 2**-30 to 2**30, not {p.scale:g}": 2**-30 <= p.scale <= 2**30,
    }
    return next((f"skipping blocks needs {need}" for need, met in needs.items() if not met), None)


def _detour(task: Task) -> Runner | None:
    """Return the call's way under `attention_tolerance`, or else tell the task why it has none."""
    assert isinstance(task, AttentionTunable)
    p, tolerance = task.problem, current().attention_tolerance
    if not tolerance:
        return None
    task.why_dense = unsupported_reason(p)
    if task.why_dense:
        return None
    try:
        choose = programs.choice(p, task.arch, tolerance).bind(task.arch.target, task.device)
        merge = programs.merge(p, task.arch).bind(task.arch.target, task.device)
    except Exception as error:
        task.why_dense = f"the kernels that choose blocks failed with {summarise(error)}"
        warn_once((dispatcher.op, "dense"), f"attention keeps all its blocks: {task.why_dense}")
        return None

    def run(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
        tokens, _origins, _means, kept, findings = chosen = choose(query, key, value)
        out: Tensor = merge(*chosen, *KEPT_BLOCKS.run(*tokens.unbind(), kept, programs.BLOCK, p.scale))
        if open_traces:
            shown = None if pytorch.in_inductors_cuda_graph() else findings
            record(dispatcher.op, "skipping", [("tolerance", tolerance)], "explicit", findings=shown)
        return out

    return run


dispatcher.detour = _detour
