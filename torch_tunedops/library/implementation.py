"""One way to run an op: a kernel, or a few that run in turn, with the options that a search chooses among."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from torch_tunedops.arch import Arch
from torch_tunedops.library import vendor_options
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Value

P = TypeVar("P")
"""A problem: a call's sizes and strides, with no tensors."""

Options = Mapping[str, Any]


class Implementation(ABC, Generic[P]):
    """An instance serves one problem on one architecture.

    Attributes:
        name: stands for it in traces, tables and the cache.
        space: the legal values of each option.
        takes_vendor_options: whether a config may also hold `vendor_options`, which go to the compiler.
        tolerance: the relative error that it may make, if it gives up precision.
    """

    name: ClassVar[str]
    space: ClassVar[Mapping[str, Sequence[Value]]]
    takes_vendor_options: ClassVar[bool] = False
    tolerance: ClassVar[float] = 0.0

    def __init__(self, problem: P, arch: Arch) -> None:
        self.problem, self.arch = problem, arch

    @abstractmethod
    def program(self, options: Options) -> Program:
        """Say what a call allocates and launches, given options that `accepts` has passed."""

    def supports(self) -> bool:
        """Say whether it takes the problem at all."""
        return True

    def fits(self, options: Options) -> bool:
        """Say whether legal options can run the problem. The compiler has the last word on shared memory."""
        return True

    def configs(self, exhaustive: bool) -> Iterable[Options]:
        """Propose options, the most promising first: a few for a quick search, or all that are worth timing."""
        return map(self.named, itertools.product(*self.space.values()))

    def named(self, values: Iterable[Value]) -> dict[str, Any]:
        """Make options from a value for each, in the order of `space`."""
        return dict(zip(self.space, values, strict=True))

    def accepts(self, options: Options) -> bool:
        """Say whether options from any file are safe to launch. True does not pass for 1."""
        legal = dict(self.space)
        if self.takes_vendor_options:
            legal |= {name: values for name, values in vendor_options.legal(self.arch).items() if name in options}
        return (
            options.keys() == legal.keys()
            and all(
                type(options[name]) is type(values[0]) and options[name] in values for name, values in legal.items()
            )
            and self.fits(options)
        )
