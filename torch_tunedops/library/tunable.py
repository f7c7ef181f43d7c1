"""One call of an op as the tuner sees it. This is the `Task` of every built-in op."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library.fingerprint import fingerprint
from torch_tunedops.library.implementation import Implementation, P
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.trial import Sample, SampleTrial
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner


class Tunable(ABC, Generic[P]):
    """A subclass gives `key` and `samples`. `Task` explains the other methods, which it may override.

    Attributes:
        implementations: those of the op's that support the problem, by name.
    """

    def __init__(self, op: OpaqueOp, arch: Arch, device: torch.device, problem: P) -> None:
        self.op, self.arch, self.device, self.problem = op, arch, device, problem
        offered = (implementation(problem, arch) for implementation in op.implementations)
        self.implementations: dict[str, Implementation[P]] = {x.name: x for x in offered if x.supports()}

    @abstractmethod
    def key(self) -> Key:
        """Name the kind of work. Calls with equal keys share a winner."""

    @abstractmethod
    def samples(self) -> Sequence[Sample]:
        """Make the calls that a search checks its candidates on. It times them on the first."""

    def with_problem(self, problem: P) -> Tunable[P]:
        """Describe another call of the same op on the same device."""
        return type(self)(self.op, self.arch, self.device, problem)

    def baselines(self) -> Mapping[Config, Runner]:
        """Return PyTorch's ways to run the call that compete in a search."""
        return {NATIVE: self.op.native}

    def configs(self, exhaustive: bool, *names: str) -> list[Config]:
        """List what the named implementations propose and accept. With no name, all are asked."""
        asked = (x for x in self.implementations.values() if x.name in names or not names)
        found = (Config.of(x.name, **options) for x in asked for options in x.configs(exhaustive) if x.accepts(options))
        return list(dict.fromkeys(found))

    def defaults(self) -> list[Config]:
        """With no measurement to go by, PyTorch's kernel is the one that is known not to be slower."""
        return [NATIVE, *self.configs(False)] if NATIVE in self.baselines() else self.configs(False)

    def candidates(self, exhaustive: bool) -> list[Config]:
        return self.configs(exhaustive)

    def refinements(self) -> list[Config]:
        return []

    def fingerprint(self) -> str:
        return fingerprint(*self.op.implementations)

    def accepts(self, config: Config) -> bool:
        if config.is_native:
            return config != NATIVE and config in self.baselines()
        implementation = self.implementations.get(config.implementation)
        return implementation is not None and implementation.accepts(config.as_dict())

    def program(self, config: Config) -> Program:
        return self.implementations[config.implementation].program(config.as_dict())

    def build(self, config: Config) -> Runner:
        return (
            self.baselines()[config] if config.is_native else self.program(config).bind(self.arch.target, self.device)
        )

    def trial(self) -> SampleTrial:
        tolerances = {name: x.tolerance for name, x in self.implementations.items()}
        return SampleTrial(self.samples(), self.arch, self.device, self.baselines(), tolerances)
