"""What the implementations of the vector ops share. Each op has one."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.tuning.contract import Key, Value

T = TypeVar("T")

MOST_THREADS = 1024
_REGISTERS = 2**16


@dataclass(frozen=True)
class Problem:
    """A checked call of the op named `op`, with a `Layout` in the place of each tensor."""

    op: str
    arguments: tuple[Any, ...]
    outputs: tuple[Layout, ...]


class VectorImplementation(Implementation[Problem]):
    """A subclass's constructor raises `Unsupported` for a call that its kernels do not take.

    Attributes:
        fixed_dim: the dim that a search must not shorten, since the kernels are compiled for its size.
    """

    fixed_dim: ClassVar[int | None] = -1

    @abstractmethod
    def key(self) -> Key:
        """Return the op's own part of the key. "fused" says whether our kernel is bound to beat PyTorch's ops."""

    @abstractmethod
    def favourites(self) -> Sequence[tuple[Value, ...]]:
        """List the options' values for a quick search, the most promising first."""

    def effect(self, options: Options) -> object:
        """Return something that is equal for options that come to the same launches."""
        return tuple(sorted(options.items()))

    def sample_arguments(self) -> Sequence[Any]:
        """Return the problem's arguments, with numbers that keep a search's results finite."""
        return self.problem.arguments

    def disambiguate(self, *args: Any) -> None:
        """Change a search's noise in place, where it would leave the right answer open."""
        return

    def accepts(self, options: Options) -> bool:
        return super().accepts(options) and self.threads(options) <= MOST_THREADS

    def configs(self, exhaustive: bool) -> list[Options]:
        choices = [*self.favourites(), *(itertools.product(*self.space.values()) if exhaustive else ())]
        distinct: dict[object, Options] = {}
        for options in filter(self.accepts, map(self.named, choices)):
            distinct.setdefault(self.effect(options), options)
        return list(distinct.values())

    @property
    def fast_math(self) -> bool:
        """Whether the result is rounded enough for the cheaper activations."""
        return self.arch.vendor == "nvidia" and all(x.dtype != torch.float32 for x in self.problem.outputs[:1])

    def threads(self, options: Options) -> int:
        return int(options["num_warps"]) * self.arch.wave_size

    def compiler_options(self, warps: int, occupancy: int = 16) -> dict[str, int]:
        """Offer each thread the registers that leave room for `occupancy` warps on a processor.

        Left to itself, NVIDIA's assembler saves registers by waiting for each load before it starts the next.
        Loads of single elements would spill under such a limit.
        """
        if self.arch.vendor != "nvidia" or not self.key()["aligned"]:
            return {"num_warps": warps}
        return {"num_warps": warps, "maxnreg": _REGISTERS // (max(occupancy, warps) * self.arch.wave_size) // 8 * 8}


def chosen(wanted: int, items: Sequence[T]) -> list[T]:
    """Keep the items whose bit is set in a backward op's last argument."""
    return [item for index, item in enumerate(items) if wanted >> index & 1]
