"""The one check of a candidate, and the calls that a search checks and times it on.

Their inputs are seeded noise in the real call's layout. So the winner does not depend on which layer came first, a call
full of zeros or NaN cannot let a wrong kernel through, and a huge call is searched on a slice of it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.runtime.program import Program
from torch_tunedops.runtime.resources import Resources
from torch_tunedops.tuning.contract import NATIVE, Config, Runner, Unsupported, WrongAnswer


class Expected(NamedTuple):
    """Some of a call's result number `result`: its part at `index` in float64, and the norm of the error allowed."""

    exact: torch.Tensor
    allowed: float
    result: int = 0
    index: Any = ...
    order: float = 2
    """Of that norm."""


@dataclass(frozen=True)
class Sample:
    """One call on noise.

    Attributes:
        program: of the `Tunable` that describes `args`.
        checks_pytorch: whether PyTorch's own kernel must pass too. It is otherwise taken on trust.
        lse: the number of the result that is a log-sum-exp. It may hold -inf, while all others must be finite.
    """

    program: Callable[[Config], Program]
    args: Sequence[Any]
    expected: Sequence[Expected] = ()
    checks_pytorch: bool = False
    lse: int | None = None


def as_accurate_as(reference: Callable[..., Any], *args: Any) -> list[Expected]:
    """Allow twice the largest error of `reference` in the arguments' own dtypes."""
    exact = reference(*(x.double() if isinstance(x, torch.Tensor) else x for x in args))
    found = []
    for result, (right, theirs) in enumerate(zip(_listed(exact), _listed(reference(*args)), strict=True)):
        # The floor is one rounding, or in float32 the few that another order of summing costs.
        floor = max(torch.finfo(theirs.dtype).eps, 2**-18) * max(float(right.abs().max()), 1.0)
        found.append(Expected(right, 2 * float((theirs - right).abs().max()) + floor, result, order=math.inf))
    return found


@dataclass(frozen=True)
class SampleTrial:
    """Checks on every sample, and times on the first.

    Attributes:
        baselines: PyTorch's ways to run the call that may compete.
        tolerances: each implementation's.
    """

    samples: Sequence[Sample]
    arch: Arch
    device: torch.device
    baselines: Mapping[Config, Runner]
    tolerances: Mapping[str, float]

    def compile(self, config: Config) -> Resources | None:
        if (target := self.arch.target) is None:
            return None
        programs = [sample.program(config) for sample in self.samples]
        timed, *_ = (program.compile(target) for program in programs)
        for program in programs if self.device.type == "cuda" else ():
            program.prepare(target)
        return timed

    def check(self, config: Config) -> None:
        for sample in self.samples:
            run = sample.program(config).bind(self.arch.target, self.device, functools.partial(_poisoned, self.device))
            _compare(run(*sample.args), sample, self.tolerances[config.implementation])

    def runner(self, config: Config) -> Callable[[], object]:
        timed = self.samples[0]
        if not config.is_native:
            run = timed.program(config).bind(self.arch.target, self.device)
        elif config in self.baselines:
            run = self.baselines[config]
            for sample in self.samples:
                if sample.checks_pytorch or config != NATIVE:
                    _compare(run(*sample.args), sample)
        else:
            raise Unsupported("PyTorch has no fused kernel for this call")
        return lambda: run(*timed.args)


def _poisoned(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The allocator would hand one candidate the right answer that another left behind."""
    buffer = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return buffer.fill_(math.nan if buffer.is_floating_point() else -128)


def _compare(returned: Any, sample: Sample, tolerance: float = 0.0) -> None:
    results = [x.half() if x.element_size() == 1 else x for x in _listed(returned)]
    if not all(x.max() < math.inf and (i == sample.lse or x.min() > -math.inf) for i, x in enumerate(results)):
        raise WrongAnswer("part of the output is unwritten or not a finite number")
    for exact, allowed, result, index, order in sample.expected:
        found = results[result][index].to(exact.device, exact.dtype)
        difference = (found - exact).where(found != exact, 0)  # Infinities may agree.
        error = float(torch.linalg.vector_norm(difference, order))
        if tolerance:
            allowed = max(allowed, tolerance * float(torch.linalg.vector_norm(exact, order)))
        if not error <= allowed:
            raise WrongAnswer(f"the error against float64 is {error:.3g}, where {allowed:.3g} is allowed")


def _listed(result: Any) -> Sequence[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else result
