"""Attention's forward and backward calls as the tuner sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Implementation
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.trial import Sample
from torch_tunedops.library.tunable import Tunable
from torch_tunedops.ops.attention import native, samples
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.block_arguments import BlockArgs
from torch_tunedops.ops.attention.problem import PLAIN, Backward, Problem
from torch_tunedops.runtime.layout import dtype_name
from torch_tunedops.tuning.contract import Config, Key, Runner, bucket

P = TypeVar("P", bound=Problem | Backward)


class _Pass(Tunable[P]):
    def baselines(self) -> Mapping[Config, Runner]:
        return super().baselines() if self.problem.fusable else {}

    def refinements(self) -> list[Config]:
        """A Hopper kernel takes longer to compile than a further key may take to search, so it has none."""
        leads = any(config.implementation.startswith("hopper") for config in self.candidates(False)[:1])
        return [] if leads else self.configs(True, "portable")


class AttentionTunable(_Pass[Problem]):
    """A forward call. `why_exact` and `why_dense` are for the trace, if a setting allows 8 bits or skipping in vain."""

    why_exact: str | None = None
    why_dense: str | None = None

    def key(self) -> Key:
        return _key(self.problem, self.implementations)

    def samples(self) -> list[Sample]:
        p = self.problem
        found: list[Sample] = []
        for call, is_small in samples.calls(p, self.arch, self.device):
            args: tuple[Any, ...] = call if p.variant else call.for_sdpa()
            if p.block_size:
                args = blocks = BlockArgs.of(call, p.block_size)
                call = blocks.expanded() if is_small else call
            problem = _compiled_like(_described(self.op, self.arch, self.device, args), p)
            task = self.with_problem(replace(problem, precision=p.precision))
            with_lse = p.variant is not None and (p.precision == "exact" or not p.variant.sequences)
            expected = samples.outputs(call, with_lse) if is_small else samples.some_rows(call, p.block_size)
            # Some of PyTorch's kernels mishandle masks. Each new shape costs cuDNN a plan, so not all are checked.
            checks_pytorch = p.variant is None and (not found or p.mask_dtype is not None)
            found.append(Sample(task.program, args, expected, checks_pytorch, lse=1 if p.variant else None))
        return found

    def candidates(self, exhaustive: bool) -> list[Config]:
        hopper, portable = self.configs(exhaustive, "hopper"), self.configs(exhaustive, "portable")
        p = self.problem
        if not hopper or (p.mask_kind == "dense" and p.mask.head and p.mask_dtype != torch.bool):
            return [*portable, *hopper]  # The Hopper kernel would copy a bias for each head, and use it once.
        # Otherwise the portable kernel only wins small calls, and with one of its first configs.
        return [*hopper, *portable[: 3 if exhaustive else 1]]

    def remark(self, config: Config, searched: bool) -> str | None:
        return "; ".join(filter(None, (self.why_not_rounded(config, searched), self.why_dense))) or None

    def why_not_rounded(self, config: Config, searched: bool) -> str | None:
        return self.why_exact


class BackwardTunable(_Pass[Backward]):
    def key(self) -> Key:
        return _key(self.problem.forward, self.implementations) | {"mask_gradient": self.problem.to_scores}

    def samples(self) -> list[Sample]:
        p, found = self.problem, []
        for call, is_small in samples.calls(p.forward, self.arch, self.device):
            if p.forward.block_size:
                args, expected = samples.block_backward(BlockArgs.of(call, p.forward.block_size), is_small)
            else:
                args, expected = samples.backward(call, p.to_scores, is_small)
            problem = _described(self.op, self.arch, self.device, args)
            problem = replace(problem, forward=_compiled_like(problem.forward, p.forward))
            found.append(Sample(self.with_problem(problem).program, args, expected))
        return found

    def candidates(self, exhaustive: bool) -> list[Config]:
        """Beside the Hopper kernel, the portable ones only win small calls."""
        return self.configs(exhaustive)[: 3 if "hopper" in self.implementations and not exhaustive else None]


def _key(problem: Problem, implementations: Mapping[str, Implementation[Any]]) -> dict[str, Any]:
    p, v, backends = problem.unpacked(), problem.variant, native.enabled_backends()
    kind = "default" if p.qk_dim == p.v_dim else "unequal_dims"
    key = {
        "kind": "fp32" if p.dtype == torch.float32 else "dropout" if (v or PLAIN).dropout else kind,
        "dtype": dtype_name(p.dtype),
        "qk_dim": p.qk_dim,
        "v_dim": p.v_dim,
        "mask": p.mask_kind,
        "mask_dtype": dtype_name(p.mask_dtype),
        "mask_aligned": p.mask_aligned,
        "causal": p.causal,
        "grouped": max(p.key_group, p.value_group) > 1,
        "aligned": p.aligned,
        "layout": ",".join("SH" if 0 < strides.head < strides.row else "HS" for strides in (p.query, p.key, p.value)),
        "kernels": "+".join(name for name, x in implementations.items() if not x.tolerance),
        "native": "unfused" if not p.fusable else "any" if backends == native.BACKENDS else "+".join(backends),
        "slices": bucket(p.slices),
        "q_len": bucket(p.q_len),
        "kv_len": bucket(p.kv_len),
    }
    if p.block_size:
        key["block_size"] = p.block_size
    elif p.mask_kind == "dense" and "hopper" in implementations:
        key["mask_per_head"] = p.mask.head != 0  # The pass over the mask is then a larger part of the work.
    if v is None:
        return key
    present = {
        "window": v.left >= 0 or v.right > 0,
        "softcap": v.softcap,
        "dropout": v.dropout,
        "alibi": v.slope_stride is not None,
        "sink": v.sink,
        "packed": v.sequences,
    }
    features = "+".join(["lse", *(name for name, on in present.items() if on)])
    return key | {"features": features, "window": bucket(v.left + v.right + 1) if p.has_window else 0}


def _described(op: OpaqueOp, arch: Arch, device: torch.device, args: AttentionArgs | tuple[Any, ...]) -> Any:
    task = op.describe(arch, device, *args)
    assert isinstance(task, Tunable)
    return task.problem


def _compiled_like(sample: Problem, real: Problem) -> Problem:
    return replace(sample, aligned=real.aligned, mask_aligned=real.mask_aligned)
