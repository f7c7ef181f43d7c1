"""A call under `attention_precision` as a job for the tuner. The exact kernels stay among its candidates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from torch_tunedops._settings import current
from torch_tunedops.ops import tasks
from torch_tunedops.ops.attention import task as exact
from torch_tunedops.ops.attention.problem import Problem
from torch_tunedops.ops.attention.quantised import hopper_plan, operands, portable_plan
from torch_tunedops.ops.attention.trial import AttentionTrial, Bound
from torch_tunedops.tuning.contract import Config, Key
from torch_tunedops.tuning.launch import Launch

KERNELS: dict[str, ModuleType] = {
    hopper_plan.FP8: hopper_plan,
    hopper_plan.INT8: hopper_plan,
    portable_plan.NAME: portable_plan,
}
SHORTEST = 1024
"""With fewer rows or keys, rounding them takes longer than it saves."""

_ALLOWANCES = {hopper_plan.FP8: 0.06, hopper_plan.INT8: 0.03, portable_plan.NAME: 0.03}
_SHORT = f"8 bits do not speed up a call with fewer than {SHORTEST} rows or keys"
_NOT_CHOSEN = "the search found no working 8-bit kernel with a clear lead"
_NOT_SEARCHED = "8 bits need a search, and none has found a winner for this call"


def describe(*args: Any) -> exact.AttentionTask:
    return under(current().attention_precision, exact.describe(*args))


def under(precision: str, task: exact.AttentionTask) -> exact.AttentionTask:
    if precision == "exact":
        return task
    p = task.problem
    short = min(p.q_len, p.kv_len) < SHORTEST and not task.arch.is_interpreter
    if reason := operands.obstacle(p) or (_SHORT if short else None):
        return replace(task, why_exact=reason)
    return QuantisedTask(p, task.arch, task.device, task.out_shape, task.out_strides, precision=precision)


@dataclass(frozen=True)
class QuantisedTask(exact.AttentionTask):
    precision: str = "int8"

    @property
    def _exact(self) -> exact.AttentionTask:
        return exact.AttentionTask(self.problem, self.arch, self.device, self.out_shape, self.out_strides)

    def key(self) -> Key:
        return {**super().key(), "kind": self.precision}

    def without_rounding(self) -> exact.AttentionTask | None:
        return None if self.arch.is_interpreter else self._exact

    def remark(self, config: Config, searched: bool) -> str | None:
        if config.implementation in KERNELS:
            return None
        return _NOT_CHOSEN if searched else _NOT_SEARCHED

    def accepts(self, config: Config) -> bool:
        if config.implementation == hopper_plan.FP8 and self.precision != "fp8":
            return False
        return tasks.runs(KERNELS, config, self.problem, self.arch) or self._exact.accepts(config)

    def defaults(self) -> list[Config]:
        """Precision is given up only for a gain that was measured. The interpreter is there to show the rounding."""
        small, full = self._small(False), self._exact.defaults()
        return [*small, *full] if self.arch.is_interpreter else [*full, *small]

    def candidates(self, exhaustive: bool) -> list[Config]:
        full = [] if self.arch.is_interpreter else self._exact.candidates(exhaustive)
        return [*self._small(exhaustive), *full]

    def trial(self) -> AttentionTrial:
        return AttentionTrial(self.problem, self.arch, self.device, self, _ALLOWANCES)

    def launches_for(self, problem: Problem, config: Config) -> list[Launch]:
        """The 8-bit kernel is listed last, since a search judges a config by the last one's spills."""
        name = config.implementation
        if name not in KERNELS:
            return super().launches_for(problem, config)
        return KERNELS[name].launches(problem, self.arch, config.as_dict(), name == hopper_plan.FP8)

    def bind(self, problem: Problem, config: Config) -> Bound:
        if config.implementation not in KERNELS:
            return super().bind(problem, config)
        quantise, triage, exactly, attend = (
            x.bind(self.arch.target, self.device) for x in self.launches_for(problem, config)
        )
        fp8 = config.implementation == hopper_plan.FP8

        def launch(query: torch.Tensor, *others: torch.Tensor | None) -> None:
            tensors = (query, *others, *operands.allocate(problem, fp8, query))
            quantise(*tensors)
            triage(*tensors)
            attend(*tensors)
            exactly(*tensors)  # It seldom has work. Here, the 8-bit kernel need not wait for it to leave.

        return launch

    def _small(self, exhaustive: bool) -> list[Config]:
        if hopper_plan.covers(self.problem, self.arch):
            configs = hopper_plan.candidates()
        else:
            configs = portable_plan.candidates(self.problem, self.arch, exhaustive)
        return list(filter(self.accepts, configs))
