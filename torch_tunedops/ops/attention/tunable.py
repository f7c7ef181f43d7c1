"""An attention call as a job for the tuner: its key, and the kernels that can run it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from torch_tunedops.arch import Arch, detect
from torch_tunedops.ops import tasks
from torch_tunedops.ops.attention import native, shapes
from torch_tunedops.ops.attention.hopper import plan as hopper
from torch_tunedops.ops.attention.portable import plan as portable
from torch_tunedops.ops.attention.problem import DTYPES, MAX_HEAD_DIM, Problem, reduce_call
from torch_tunedops.ops.attention.trial import AttentionTrial, Bound
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner, Unsupported, bucket
from torch_tunedops.tuning.launch import Launch

IMPLEMENTATIONS: dict[str, ModuleType] = {hopper.NAME: hopper, portable.NAME: portable}
"""The fastest first. Each module has `OPTIONS`, `COMPILER_OPTIONS`, `covers`, `fits`, `candidates` and `launch`."""

_LONGEST = 2**30  # Kernels count rows, keys and tiles in 32 bits.


def describe(query: torch.Tensor, *arguments: Any) -> AttentionTask:
    return describe_for(detect(query.device), query.device, query, *arguments)


def describe_for(
    arch: Arch,
    device: torch.device,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> AttentionTask:
    """Describe the call as if its tensors, which may be meta tensors, were on `device`."""
    shape = shapes.output_shape(query, key, value, attn_mask, enable_gqa)
    if arch.obstacle is not None:
        raise Unsupported(arch.obstacle)
    if not 0 < query.shape[-1] <= MAX_HEAD_DIM or value.shape[-1] > MAX_HEAD_DIM:
        raise Unsupported(f"the kernels take head dims of 1 to {MAX_HEAD_DIM}")
    if query.dtype not in DTYPES:
        raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {query.dtype}")
    if max(math.prod(shape[:-1]), key.shape[-2]) > _LONGEST:
        raise Unsupported("the call has more than 2**30 rows or keys")
    if scale is not None and not abs(scale) < 2**126:
        raise Unsupported("the scale is beyond the range of float32")
    strides = shapes.output_strides(query, shape)
    problem = reduce_call(query, key, value, attn_mask, is_causal, scale, shape, strides)
    if problem.fusable and is_present(arch, device):
        backend = native.chosen_backend(device, (query, key, value, attn_mask), is_causal, needs_gradients=False)
        problem = replace(problem, fusable=backend != SDPBackend.MATH)
    return AttentionTask(problem, arch, device, shape, strides)


def is_present(arch: Arch, device: torch.device) -> bool:
    """Say whether PyTorch can be asked about `arch`. Of a GPU that is only compiled for, we assume the usual."""
    return device.type == "cuda" and torch.cuda.is_available() and not arch.is_interpreter and detect(device) == arch


@dataclass(frozen=True)
class AttentionTask:
    problem: Problem
    arch: Arch
    device: torch.device
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    why_exact: str | None = None
    """If `attention_precision` asks for 8 bits."""

    def key(self) -> Key:
        p = self.problem
        operands, backends = (p.query, p.key, p.value), native.enabled_backends()
        return {
            "kind": "fp32" if p.dtype == torch.float32 else "default" if p.qk_dim == p.v_dim else "unequal_dims",
            "dtype": tasks.dtype_name(p.dtype),
            "qk_dim": p.qk_dim,
            "v_dim": p.v_dim,
            "mask": p.mask_kind,
            "mask_dtype": tasks.dtype_name(p.mask_dtype),
            "mask_aligned": p.mask_aligned,
            "causal": p.causal,
            "grouped": max(p.key_group, p.value_group) > 1,
            "aligned": p.aligned,
            "layout": ",".join("SH" if 0 < strides.head < strides.row else "HS" for strides in operands),
            "kernels": "+".join(name for name, module in IMPLEMENTATIONS.items() if module.covers(p, self.arch)),
            "native": "unfused" if not p.fusable else "any" if backends == native.BACKENDS else "+".join(backends),
            "slices": bucket(p.slices),
            "q_len": bucket(p.q_len),
            "kv_len": bucket(p.kv_len),
        }

    def fingerprint(self) -> str:
        sources = (f"ops/attention/{name}" for name in ("problem.py", "quantised", *IMPLEMENTATIONS))
        return tasks.fingerprint("_compat.py", "ops/launching.py", "ops/warpgroups.py", *sources)

    def remark(self, config: Config, searched: bool) -> str | None:
        return self.why_exact

    def accepts(self, config: Config) -> bool:
        return tasks.runs(IMPLEMENTATIONS, config, self.problem, self.arch)

    def defaults(self) -> list[Config]:
        """With no measurement to go by, PyTorch's kernel is the one that is known not to be slower."""
        ours = self._configs(exhaustive=False)
        return [NATIVE, *ours] if self.problem.fusable else ours

    def candidates(self, exhaustive: bool) -> list[Config]:
        configs = self._configs(exhaustive)
        specialised = [config for config in configs if config.implementation != portable.NAME]
        if not specialised:
            return configs
        # Beside a specialised kernel, the portable one only wins small calls, and with one of its first configs.
        return configs[: len(specialised) + (3 if exhaustive else 1)]

    def refinements(self) -> list[Config]:
        """A Hopper kernel takes longer to compile than a further key may take to search, so it has none."""
        return [] if hopper.covers(self.problem, self.arch) else self._configs(exhaustive=True)

    def trial(self) -> AttentionTrial:
        return AttentionTrial(self.problem, self.arch, self.device, self, {})

    def build(self, config: Config) -> Runner:
        launch = self.bind(self.problem, config)
        shape, strides = self.out_shape, self.out_strides

        def run(
            query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, *_: object
        ) -> torch.Tensor:
            out = query.new_empty_strided(shape, strides)
            launch(query, key, value, out, mask)
            return out

        return run

    def launch(self, problem: Problem, config: Config) -> Launch:
        return IMPLEMENTATIONS[config.implementation].launch(problem, self.arch, config.as_dict())

    def launches_for(self, problem: Problem, config: Config) -> list[Launch]:
        return [self.launch(problem, config)]

    def bind(self, problem: Problem, config: Config) -> Bound:
        return self.launch(problem, config).bind(self.arch.target, self.device)

    def _configs(self, exhaustive: bool) -> list[Config]:
        modules = IMPLEMENTATIONS.values()
        proposed = (config for module in modules for config in module.candidates(self.problem, self.arch, exhaustive))
        return [config for config in dict.fromkeys(proposed) if self.accepts(config)]
