"""A call under `attention_precision` as the tuner sees it. The exact kernels stay among its candidates."""

from __future__ import annotations

import itertools
from dataclasses import replace

from torch_tunedops.ops.attention.quantised import operands
from torch_tunedops.ops.attention.tunable import AttentionTunable
from torch_tunedops.tuning.contract import Config, Key

SHORTEST = 1024
"""With fewer rows or keys, rounding them takes longer than it saves."""

_SHORT = f"8 bits do not speed up a call with fewer than {SHORTEST} rows or keys"
_NOT_CHOSEN = "the search found no working 8-bit kernel with a clear lead"
_NOT_SEARCHED = "8 bits need a search, and none has found a winner for this call"


def under(precision: str, exact: AttentionTunable) -> AttentionTunable:
    """Return the call with permission to round, or else tell `exact` why it has none."""
    if precision == "exact":
        return exact
    p = exact.problem
    short = min(p.unpacked().q_len, p.unpacked().kv_len) < SHORTEST and not exact.arch.is_interpreter
    exact.why_exact = operands.unsupported_reason(p) or (_SHORT if short else None)
    return (
        exact
        if exact.why_exact
        else QuantisedTunable(exact.op, exact.arch, exact.device, replace(p, precision=precision))
    )


class QuantisedTunable(AttentionTunable):
    def key(self) -> Key:
        return {**super().key(), "kind": self.problem.precision}

    def without_rounding(self) -> AttentionTunable | None:
        return None if self.arch.is_interpreter else self._exact()

    def why_not_rounded(self, config: Config, searched: bool) -> str | None:
        implementation = self.implementations.get(config.implementation)
        if implementation is not None and implementation.tolerance:
            return None
        return _NOT_CHOSEN if searched else _NOT_SEARCHED

    def defaults(self) -> list[Config]:
        """Precision is given up only for a gain that was measured. The interpreter is there to show the rounding."""
        rounding, exact = self._rounding(False), self._exact().defaults()
        return [*rounding, *exact] if self.arch.is_interpreter else [*exact, *rounding]

    def candidates(self, exhaustive: bool) -> list[Config]:
        return [*self._rounding(exhaustive), *([] if self.arch.is_interpreter else super().candidates(exhaustive))]

    def _exact(self) -> AttentionTunable:
        return AttentionTunable(self.op, self.arch, self.device, replace(self.problem, precision="exact"))

    def _rounding(self, exhaustive: bool) -> list[Config]:
        """A slow host compiles only the first few, so each kernel's first config comes before any second one."""
        names = ["hopper_fp8", "hopper_int8"] if "hopper" in self.implementations else ["portable_int8"]
        lists = [self.configs(exhaustive, name) for name in names]
        return [config for row in itertools.zip_longest(*lists) for config in row if config]
