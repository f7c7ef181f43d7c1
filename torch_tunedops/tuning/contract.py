"""What an op tells the tuner. The tuner knows no op by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from torch_tunedops.runtime.resources import Resources

Value = bool | int | str
Key = Mapping[str, Value]
Runner = Callable[..., Any]


@dataclass(frozen=True)
class Config:
    """One way to run an op: a kernel's name and its options, sorted by name."""

    implementation: str
    options: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, implementation: str, /, **options: Value) -> Config:
        return cls(implementation, tuple(sorted(options.items())))

    @property
    def is_native(self) -> bool:
        return self.implementation == "native"

    def as_dict(self) -> dict[str, Value]:
        return dict(self.options)

    def __str__(self) -> str:
        return f"{self.implementation}({', '.join(f'{name}={value}' for name, value in self.options)})"


NATIVE = Config("native")
"""PyTorch's own kernel. With options, it is another of PyTorch's ways to the same result, which the op builds."""


class Unsupported(Exception):
    """The call is valid, but none of our kernels covers it. The message is the reason shown in the trace."""


class Empty(Unsupported):
    """The call has nothing to compute. No kernel is wanted, so `native="never"` allows it."""

    def __init__(self) -> None:
        super().__init__("there is nothing to compute")


class WrongAnswer(Exception):
    """A candidate's result is too far from the reference."""


class Inconclusive(Exception):
    """A trial's data cannot tell a right result from a wrong one. The search ends, and a later call may search."""


class Trial(Protocol):
    """Runs configs on inputs of its own, so that a search touches nothing of the caller's."""

    def compile(self, config: Config) -> Resources | None:
        """Compile `config`, or raise. Does no device work, and may be called from several threads at once."""

    def check(self, config: Config) -> None:
        """Run `config` once and raise `WrongAnswer` unless it agrees with an independent reference."""

    def runner(self, config: Config) -> Callable[[], object]:
        """Return a function that enqueues one run of `config`, which may be `NATIVE` or a variant of it."""


class Task(Protocol):
    """One call of an op, described without its tensors."""

    @property
    def device(self) -> torch.device: ...

    def key(self) -> Key:
        """Name the kind of work. Calls with equal keys share a winner."""

    def fingerprint(self) -> str:
        """Identify the kernels' source. An entry tuned for other source is outdated."""

    def accepts(self, config: Config) -> bool:
        """Say whether `config`, which may come from any file, is safe to launch for this call. Never raises."""

    def defaults(self) -> Sequence[Config]:
        """List what to run, best first, when neither the cache nor a table has an answer. May hold `NATIVE`."""

    def candidates(self, exhaustive: bool) -> Sequence[Config]:
        """List our configs, the most promising first: all of them, or the few that a quick search sweeps.

        Variants of `NATIVE` may follow. The fastest then stands for PyTorch.
        """

    def refinements(self) -> Sequence[Config]:
        """List the further configs that a quick search may try, if they are one option away from a leader."""

    def trial(self) -> Trial:
        """Allocate a search's inputs. Raises `torch.OutOfMemoryError` if there is no room for them."""

    def build(self, config: Config) -> Runner:
        """Compile and load one of our configs, or raise. The result takes the op's arguments."""


@runtime_checkable
class Cautious(Protocol):
    """A `Task` whose calls do not simply go to whichever of PyTorch's kernel and ours was timed faster."""

    def lead_needed(self, seconds: float) -> float:
        """Say by how many seconds ours has to beat a kernel of PyTorch's that takes `seconds`. It may be negative."""


@runtime_checkable
class Doubting(Protocol):
    """A `Task` whose trial may be unsure of the right result."""

    def in_doubt(self) -> bool:
        """Say whether the search just made was. Its winner then serves this process, but is not saved."""


@runtime_checkable
class Remarking(Protocol):
    """A `Task` that has something to tell the trace."""

    def remark(self, config: Config, searched: bool) -> str | None:
        """`searched` says whether the task's key has a winner."""


@runtime_checkable
class Approximate(Protocol):
    """A `Task` that may give up precision, and has a key of its own for that."""

    def without_rounding(self) -> Task | None:
        """Return the exact call, whose winner and rows serve until this one has been searched."""


def bucket(size: int) -> int:
    """Round up to a power of two, so that the number of keys grows with the logarithm of the sizes seen."""
    return 1 << max(size - 1, 0).bit_length()
