"""The stand-in call that a search checks and times its candidates on.

Its inputs are seeded noise in the real call's layout. So the winner does not depend on which layer came first, a
call full of zeros or NaN cannot let a wrong kernel through, and a huge call is searched on a slice of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import native, reference
from torch_tunedops.ops.attention.noise import Noise, shrink
from torch_tunedops.ops.attention.problem import Problem, Strides
from torch_tunedops.tuning.contract import NATIVE, Config, Resources, Unsupported, WrongAnswer
from torch_tunedops.tuning.launch import Launch
from torch_tunedops.tuning.resources import resources

_CHECKED_ROWS = 24


Bound = Callable[..., None]
"""Takes the query, key, value, output and mask."""


class Kernels(Protocol):
    def launches_for(self, problem: Problem, config: Config) -> list[Launch]: ...

    def bind(self, problem: Problem, config: Config) -> Bound: ...


def _strides(x: torch.Tensor) -> Strides:
    return Strides.of(x.shape, x.stride())


class AttentionTrial:
    """Times on a slice of the call, and also checks on a small ragged one, since a winner serves other lengths too.

    `allowances` holds the relative error that each kernel of lower precision may make.
    """

    def __init__(
        self, problem: Problem, arch: Arch, device: torch.device, kernels: Kernels, allowances: Mapping[str, float]
    ) -> None:
        timed, self._allowances = shrink(problem, arch), allowances
        self._masked = problem.mask_dtype is not None
        self._timed = _StandIn(timed, arch, device, kernels, hide_a_row=False)
        ragged = replace(timed, batch=2, heads=math.lcm(timed.key_group, timed.value_group), q_len=211, kv_len=333)
        self._ragged = None if arch.is_interpreter else _StandIn(ragged, arch, device, kernels, hide_a_row=True)

    def compile(self, config: Config) -> Resources | None:
        return self._timed.compile(config)

    def check(self, config: Config) -> None:
        allowance = self._allowances.get(config.implementation, 0.0)
        self._timed.check(config, allowance)
        if self._ragged is not None:
            self._ragged.check(config, allowance)

    def runner(self, config: Config) -> Callable[[], object]:
        if config == NATIVE:  # The search takes PyTorch's answer on trust, but some of its kernels mishandle masks.
            self._timed.check(config)
            if self._masked and self._ragged is not None:
                self._ragged.check(config)
        return self._timed.runner(config)


class _StandIn:
    """One call on noise, with its exact result on sampled rows."""

    def __init__(
        self,
        problem: Problem,
        arch: Arch,
        device: torch.device,
        kernels: Kernels,
        hide_a_row: bool,
    ) -> None:
        self._arch, self._device, self._kernels = arch, device, kernels
        p, noise = problem, Noise(device)
        query, key, value = noise.operands(p)
        out = noise.tensor(p, p.heads, p.q_len, p.v_dim, p.out._replace(column=1))
        mask = noise.mask(p)
        if hide_a_row and mask is not None and mask[..., 0].numel() > 1:
            mask[-1, -1, -1] = False if mask.dtype == torch.bool else -math.inf
        self._tensors = (query, key, value, out, mask)
        self._problem = replace(
            p,
            scale=p.qk_dim**-0.5,
            query=_strides(query),
            key=_strides(key),
            value=_strides(value),
            out=_strides(out),
            mask=p.mask if mask is None else _strides(mask),
        )
        matrices = {(0, 0), (p.batch // 2, p.heads // 2), (p.batch - 1, p.heads - 1)}
        rows = {i * (p.q_len - 1) // (_CHECKED_ROWS - 1) for i in range(_CHECKED_ROWS)}
        self._matrices, self._rows = sorted(matrices), sorted(rows)
        self._exact, self._tolerance = self._expected()

    def compile(self, config: Config) -> Resources | None:
        target = self._arch.target
        launches = self._kernels.launches_for(self._problem, config)
        return None if target is None else [resources(launch.compile(target)) for launch in launches][-1]

    def check(self, config: Config, allowance: float = 0.0) -> None:
        out = self._tensors[3].fill_(math.nan)
        result: Any = self.runner(config)()
        self._compare(result if config == NATIVE else out, max(self._tolerance, allowance * float(self._exact.norm())))

    def runner(self, config: Config) -> Callable[[], object]:
        query, key, value, out, mask = self._tensors
        if config != NATIVE:
            launch = self._kernels.bind(self._problem, config)
            return lambda: launch(query, key, value, out, mask)
        p = self._problem
        if not p.fusable:
            raise Unsupported("PyTorch has no sound fused kernel for this call")
        arguments = (query, key, value, mask, p.causal, None, max(p.key_group, p.value_group) > 1)
        return lambda: native.infer(*arguments)

    def _sample(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([x[batch, head, self._rows] for batch, head in self._matrices]).cpu()

    def _expected(self) -> tuple[torch.Tensor, float]:
        """Work on the CPU, where the search leaves no cuBLAS workspace behind."""
        p = self._problem
        query, key, value, _, mask = self._tensors
        bias = torch.zeros(len(self._matrices), len(self._rows), p.kv_len, dtype=torch.float64, device="cpu")
        if mask is not None:
            sampled = self._sample(mask.expand(p.batch, p.heads, p.q_len, p.kv_len))
            bias = bias.masked_fill(~sampled, -math.inf) if mask.dtype == torch.bool else bias + sampled
        if p.causal:
            for index, row in enumerate(self._rows):
                bias[:, index, row + 1 :] = -math.inf
        keys = torch.stack([key[batch, head // p.key_group].cpu() for batch, head in self._matrices])
        values = torch.stack([value[batch, head // p.value_group].cpu() for batch, head in self._matrices])
        weights = reference.weights(self._sample(query), keys, bias, p.scale)
        exact = reference.average(weights, values)
        rounding = (reference.average(weights, values, p.dtype) - exact).norm()
        if p.dtype == torch.float32:  # The sums' errors then outweigh the roundings.
            return exact, float(reference.allowance(p.dtype) * exact.norm())
        # The floor is for a sample of a few numbers, which may happen to round well.
        return exact, float(2 * rounding + torch.finfo(p.dtype).eps * exact.abs().max())

    def _compare(self, out: torch.Tensor, tolerance: float) -> None:
        if not out.sum(dtype=torch.float32).isfinite():
            raise WrongAnswer("part of the output is unwritten or not finite")
        error = float((self._sample(out).double() - self._exact).norm())
        if not error <= tolerance:
            raise WrongAnswer(f"the error against float64 is {error:.3g}, where {tolerance:.3g} is allowed")
