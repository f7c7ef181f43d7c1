"""Time our attention against the function that ComfyUI would have called, and give each call to the faster.

The op's own search knows only PyTorch's kernel, whereas ComfyUI may have xformers, flash-attn or SageAttention.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_tunedops._settings import current
from torch_tunedops.autotune.task import CHECKS
from torch_tunedops.library.fingerprint import fingerprint
from torch_tunedops.library.opaque import signature
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.runtime.layout import dtype_name
from torch_tunedops.tuning.contract import Config, Key, Runner, Trial, bucket
from torch_tunedops.tuning.dispatch import Dispatcher
from torch_tunedops.tuning.progress import logger

_OURS = Config("tuned")

_logged: set[str] = set()


class Race(NamedTuple):
    """Two ways to one call's result. The query and key are (batch, heads, length, dim), and a mask has four dims."""

    ours: Callable[[], torch.Tensor]
    theirs: Callable[[], torch.Tensor]
    rival: str
    precision: str
    query: torch.Tensor
    key: torch.Tensor
    mask: torch.Tensor | None


def run(race: Race) -> torch.Tensor:
    return dispatcher((race.rival, race.precision, signature((race.query, race.key, race.mask))), race)


def log_once(reason: str) -> None:
    """ComfyUI shows its log from INFO on."""
    if reason not in _logged:
        _logged.add(reason)
        logger.info("Tuned Attention hands calls back to ComfyUI: %s", reason)


@dataclass(frozen=True)
class _Task:
    """It is its own `Trial`, on the caller's tensors: neither side writes to them."""

    race: Race

    @property
    def device(self) -> torch.device:
        return self.race.query.device

    def key(self) -> Key:
        race = self.race
        batch, heads, queries, dim = race.query.shape
        return {
            "rival": race.rival,
            "precision": race.precision,
            "dtype": dtype_name(race.query.dtype),
            "dim": dim,
            "group": heads // race.key.shape[1],
            "layout": "HS" if race.query.stride(1) > race.query.stride(2) else "SH",
            "mask": "none" if race.mask is None else "key" if race.mask.shape[2] == 1 else "dense",
            "heads": bucket(batch * heads),
            "q_len": bucket(queries),
            "kv_len": bucket(race.key.shape[2]),
        }

    def fingerprint(self) -> str:
        return CHECKS + fingerprint(*FLASH_ATTN.implementations)  # As for any op that `tunedops cache` cannot look up.

    def accepts(self, config: Config) -> bool:
        return config == _OURS

    def defaults(self) -> Sequence[Config]:
        return [_OURS]

    def candidates(self, exhaustive: bool) -> Sequence[Config]:
        return [_OURS]

    def refinements(self) -> Sequence[Config]:
        return []

    def trial(self) -> Trial:
        return self

    def compile(self, config: Config) -> None:
        """The op has compiled what it needs."""

    def check(self, config: Config) -> None:
        """The op's own search has checked its kernel."""

    def runner(self, config: Config) -> Callable[[], object]:
        return self.race.theirs if config.is_native else self.race.ours

    def build(self, config: Config) -> Runner:
        return lambda race: race.ours()


def _describe(race: Race) -> _Task:
    """The op cannot search inside our search, so it gets its turn first."""
    task = _Task(race)
    if dispatcher.wants_search(task):
        race.ours()
    return task


def _hand_back(race: Race) -> torch.Tensor:
    why = 'native="always" is set' if current().native == "always" else f"{race.rival} is as fast or faster on them"
    log_once(why)
    return race.theirs()


dispatcher = Dispatcher("comfyui_attention", _describe, _hand_back)
