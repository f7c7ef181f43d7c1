"""The stand-in calls of a variant's search, forward or backward: a slice to time, and a small ragged call to check."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.noise import Noise, shrink
from torch_tunedops.ops.attention.problem import PLAIN, Problem
from torch_tunedops.ops.attention.reference import allowance
from torch_tunedops.ops.attention.variants import native, reference
from torch_tunedops.ops.attention.variants.call import Call, split
from torch_tunedops.tuning.contract import Config, Resources, Unsupported, WrongAnswer
from torch_tunedops.tuning.resources import resources

StandIn = Callable[[Call], tuple[Any, Sequence[Any]]]
"""Takes a forward call, and returns the task to search and that task's arguments."""

_MOST_SCORES = 2**26  # Where the mask's gradient is wanted, all are written out.


class VariantTrial:
    def __init__(self, problem: Problem, arch: Arch, device: torch.device, stand_in: StandIn) -> None:
        variant, self._arch, self._dtype = problem.variant or PLAIN, arch, problem.dtype
        # A band's cost depends on both lengths, so they shrink together.
        timed = shrink(replace(problem.unpacked(), causal=max(variant.left, variant.right) >= 0), arch)
        while problem.mask_dtype and timed.slices * timed.q_len * timed.kv_len > _MOST_SCORES:
            if timed.batch > 1:
                timed = replace(timed, batch=-(-timed.batch // 2))
            else:
                timed = replace(timed, q_len=-(-timed.q_len // 2), kv_len=-(-timed.kv_len // 2))
        lengths = (19, 37) if arch.is_interpreter else (211, 333)
        # With one key to a row, the gradients of the query and key would be zero, and no error could be allowed.
        left = min(max(variant.left, 8), 150) if variant.left >= 0 else -1
        narrow = replace(variant, left=left, right=min(variant.right, 20))
        ragged = replace(timed, batch=2, heads=timed.key_group, q_len=lengths[0], kv_len=lengths[1], variant=narrow)
        self._timed, self._ragged = (stand_in(_call(p, device)) for p in (timed, ragged))
        self._fusable, self._is_forward = problem.fusable, len(self._ragged[1]) == len(Call._fields)
        if not self._is_forward:  # Kernels need agree only on what a forward pass could have saved.
            saved, call = split(tuple(self._ragged[1]))
            out, lse = reference.forward(*map(_widened, call))
            saved.out.copy_(out)
            saved.lse.copy_(lse)
        args = [_widened(x) for x in self._ragged[1]]
        self._exact = reference.forward(*args) if self._is_forward else reference.backward(*args)

    def compile(self, config: Config) -> Resources | None:
        if self._arch.target is None:
            return None
        needs = [resources(launch.compile(self._arch.target)) for launch in self._timed[0].launches(config)]
        return Resources(max(x.shared for x in needs), max(x.spilled for x in needs))

    def check(self, config: Config) -> None:
        task, args = self._ragged
        for found, exact in zip(task.build(config, poison=True)(*args), self._exact, strict=True):
            found, exact = (x.cpu().double().nan_to_num(math.nan, math.inf, neginf=0) for x in (found, exact))
            # Rounding the weights and the result each gives a relative error of about a fifth of eps.
            error, allowed = (found - exact).norm(), allowance(self._dtype) * exact.norm()
            if not error <= allowed:
                raise WrongAnswer(f"the error against float64 is {error:.3g}, where {allowed:.3g} is allowed")

    def runner(self, config: Config) -> Callable[[], object]:
        task, args = self._timed
        if not config.is_native:
            run = task.build(config)
        elif self._fusable:
            run = native.forward if self._is_forward else native.backward
        else:
            raise Unsupported("PyTorch has no fused kernel for this call")
        return lambda: run(*args)


def _call(p: Problem, device: torch.device) -> Call:
    """Make a call of the problem's kind. Its numbers are tame, whatever the real call's are."""
    v, noise = p.variant or PLAIN, Noise(device)
    packed = replace(p, batch=1, q_len=p.batch * p.q_len, kv_len=p.batch * p.kv_len) if v.sequences else p

    def starts(length: int) -> torch.Tensor | None:
        return torch.arange(p.batch + 1, dtype=torch.int32, device=device) * length if v.sequences else None

    ramp = torch.arange(1, p.heads + 1, dtype=torch.float32, device=device) / p.heads
    return Call(
        *noise.operands(packed),
        noise.mask(p),
        None if v.slope_stride is None else ramp / 64,
        ramp if v.sink else None,
        torch.full((1,), 2**40 + 1, device=device) if v.dropout else None,
        starts(p.q_len),
        starts(p.kv_len),
        None,
        v.bottom_right,
        v.left,
        v.right,
        2.0 * bool(v.softcap),
        0.25 * bool(v.dropout),
        p.q_len,
        p.kv_len,
    )


def _widened(x: Any) -> Any:
    """Work on the CPU, where the search leaves no cuBLAS workspace behind. A head's own numbers stay in float32."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.cpu().double() if x.is_floating_point() and x.dim() > 1 else x.cpu()
