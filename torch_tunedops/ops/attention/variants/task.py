"""A variant's forward and backward calls as jobs for the tuner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from torch_tunedops._settings import current
from torch_tunedops.arch import Arch, detect
from torch_tunedops.ops import tasks
from torch_tunedops.ops.attention import shapes
from torch_tunedops.ops.attention import task as plain
from torch_tunedops.ops.attention.hopper_backward import plan as hopper
from torch_tunedops.ops.attention.portable import backward_plan as portable
from torch_tunedops.ops.attention.problem import PLAIN, Backward, Problem, Strides, Variant
from torch_tunedops.ops.attention.variants import call as calls
from torch_tunedops.ops.attention.variants import native
from torch_tunedops.ops.attention.variants.call import Call
from torch_tunedops.ops.attention.variants.trial import VariantTrial
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner, Unsupported, bucket
from torch_tunedops.tuning.launch import Launch

Tensor = torch.Tensor

_NEEDS_MORE = "the call needs gradients, dropout or more than SDPA's arguments, so it stays exact"

BACKWARD_KERNELS: dict[str, ModuleType] = {hopper.NAME: hopper, portable.NAME: portable}
"""As `IMPLEMENTATIONS` for the forward pass, with `launches` and `workspace`."""


def describe(*args: Any) -> ForwardTask:
    task = describe_for(detect(args[0].device), args[0].device, *args)
    return task if current().attention_precision == "exact" else replace(task, why_exact=_NEEDS_MORE)


def describe_backward(*args: Any) -> BackwardTask:
    return describe_backward_for(detect(args[0].device), args[0].device, *args)


def describe_for(arch: Arch, device: torch.device, *args: Any) -> ForwardTask:
    """Describe the call as if its tensors, which may be meta tensors, were on `device`."""
    call = Call(*args)
    sequences = 0 if call.query_starts is None else call.query_starts.numel() - 1
    calls.output_shape(call)
    if call.is_empty:
        raise Unsupported("there is nothing to compute")
    if call.softcap and not (2**-60 < call.softcap < 2**60 and abs(call.factor) < 2**60):
        raise Unsupported("the cap or the scale is beyond the range of float32")
    task = plain.describe_for(arch, device, *call[:4], False, call.scale, True)
    variant = Variant(
        call.bottom_right,
        max(call.left, -1),
        max(call.right, -1),
        call.softcap,
        None if call.slopes is None else call.slopes.shape[-1] * (call.slopes.dim() - 1),
        call.sink is not None,
        call.dropout_p,
        sequences,
        call.longest_query,
        call.longest_key,
    )
    fusable = native.may_fuse(call) and native.is_available(call, arch, device, backward=False)
    problem = replace(task.problem, variant=variant, causal=call.right == 0, fusable=fusable)
    return ForwardTask(problem, arch, device, task.out_shape, task.out_strides)


def describe_backward_for(arch: Arch, device: torch.device, *args: Any) -> BackwardTask:
    saved, call = calls.split(args)
    calls.check_backward(saved, call)
    forward = describe_for(arch, device, *call)
    if any(x.stride(-1) != 1 and x.shape[-1] > 1 for x in (saved.grad, saved.out)):
        raise Unsupported("the rows of the output or its gradient are not contiguous")
    aligned = forward.problem.aligned and calls.has_rows(saved.grad) and calls.has_rows(saved.out)
    fusable = native.may_fuse(call, saved) and native.is_available(call, arch, device, backward=True)
    layouts = tuple((tuple(x.shape), shapes.output_strides(x, x.shape)) for x in call[:3])
    problem = Backward(
        replace(forward.problem, out=Strides.of(saved.out.shape, saved.out.stride()), aligned=aligned, fusable=fusable),
        Strides.of(saved.grad.shape, saved.grad.stride()),
        Strides.of(*layouts[0]),
        Strides.of(*layouts[1]),
        Strides.of(*layouts[2]),
        saved.to_mask,
        saved.grad_lse is not None,
        call.deterministic,
    )
    return BackwardTask(problem, arch, device, layouts)


def _key(p: Problem, arch: Arch, device: torch.device) -> dict[str, Any]:
    v = p.variant or PLAIN
    present = {
        "window": v.left >= 0 or v.right > 0,
        "softcap": v.softcap,
        "dropout": v.dropout,
        "alibi": v.slope_stride is not None,
        "sink": v.sink,
        "packed": v.sequences,
    }
    key = dict(plain.AttentionTask(p.unpacked(), arch, device, (), ()).key())
    return key | {
        "kind": "dropout" if v.dropout and p.dtype != torch.float32 else key["kind"],
        "features": "+".join(["lse", *(name for name, on in present.items() if on)]),
        "window": bucket(v.left + v.right + 1) if min(v.left, v.right) >= 0 else 0,
    }


@dataclass(frozen=True)
class ForwardTask(plain.AttentionTask):
    def key(self) -> Key:
        return _key(self.problem, self.arch, self.device)

    def trial(self) -> VariantTrial:  # type: ignore[override]
        return VariantTrial(self.problem, self.arch, self.device, self._stand_in)

    def launches(self, config: Config) -> list[Launch]:
        return [self.launch(self.problem, config)]

    def build(self, config: Config, poison: bool = False) -> Runner:
        launch = self.launch(self.problem, config).bind(self.arch.target, self.device)
        shape, strides, packed = self.out_shape, self.out_strides, (self.problem.variant or PLAIN).sequences

        def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
            out, lse = query.new_empty_strided(shape, strides), query.new_empty(shape[:-1], dtype=torch.float32)
            if poison:
                _poison([out, lse])
            elif packed:  # Some rows may belong to no sequence.
                out.zero_()
                lse.fill_(-math.inf)
            launch(query, key, value, out, mask, lse, *rest)
            return out, lse

        return run

    def _stand_in(self, call: Call) -> tuple[ForwardTask, Sequence[Any]]:
        task = describe_for(self.arch, self.device, *call)
        return replace(task, problem=_compiled_like(task.problem, self.problem)), call


def _poison(results: list[Tensor]) -> None:
    """In a search, new memory may hold the right answer of the candidate before."""
    for result in results:
        result.fill_(math.nan)


def _compiled_like(stand_in: Problem, real: Problem) -> Problem:
    return replace(stand_in, aligned=real.aligned, mask_aligned=real.mask_aligned)


@dataclass(frozen=True)
class BackwardTask:
    """`layouts` holds the shape and strides of the gradients of the query, key and value."""

    problem: Backward
    arch: Arch
    device: torch.device
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]

    def key(self) -> Key:
        p = self.problem
        kernels = "+".join(name for name, module in BACKWARD_KERNELS.items() if module.covers(p, self.arch))
        return _key(p.forward, self.arch, self.device) | {"kernels": kernels, "mask_gradient": p.to_scores}

    def fingerprint(self) -> str:
        sources = (f"ops/attention/{name}" for name in ("problem.py", "portable", "hopper", "hopper_backward"))
        return tasks.fingerprint("_compat.py", "ops/warpgroups.py", *sources)

    def accepts(self, config: Config) -> bool:
        return tasks.runs(BACKWARD_KERNELS, config, self.problem, self.arch)

    def defaults(self) -> list[Config]:
        ours = self.candidates(exhaustive=False)
        return [NATIVE, *ours] if self.problem.forward.fusable else ours

    def candidates(self, exhaustive: bool) -> list[Config]:
        modules = BACKWARD_KERNELS.values()
        proposed = (config for module in modules for config in module.candidates(self.problem, self.arch, exhaustive))
        configs = list(filter(self.accepts, proposed))
        # Beside the specialised kernel, the portable ones only win small calls.
        return configs[:3] if hopper.covers(self.problem, self.arch) and not exhaustive else configs

    def refinements(self) -> list[Config]:
        return [] if hopper.covers(self.problem, self.arch) else self.candidates(exhaustive=True)

    def trial(self) -> VariantTrial:
        return VariantTrial(self.problem.forward, self.arch, self.device, self._stand_in)

    def launches(self, config: Config) -> list[Launch]:
        return BACKWARD_KERNELS[config.implementation].launches(self.problem, self.arch, config.as_dict())

    def build(self, config: Config, poison: bool = False) -> Runner:
        launches = [launch.bind(self.arch.target, self.device) for launch in self.launches(config)]
        workspace = BACKWARD_KERNELS[config.implementation].workspace
        packed = (self.problem.forward.variant or PLAIN).sequences

        def run(*args: Any) -> list[Tensor]:
            saved, call = calls.split(args)
            results = [saved.grad.new_empty_strided(*layout) for layout in self.layouts]
            if poison:
                _poison(results)
            elif packed:  # Some tokens may belong to no sequence.
                torch._foreach_zero_(results)
            others = workspace(self.problem, saved.grad_lse, saved.lse)
            for launch in launches:
                launch(*call[:3], saved.out, call.attn_mask, saved.lse, *call[4:9], saved.grad, *results, *others)
            return [*results, *calls.extra_results(saved, call, *others[:2])]

        return run

    def _stand_in(self, call: Call) -> tuple[BackwardTask, Sequence[Any]]:
        """Noise stands for the output too. The log-sum-exp is about that of noise, so no weight overflows."""
        out, lse = calls.allocate(*call)
        generator = torch.Generator(self.device).manual_seed(1)
        grad, out = (x.normal_(generator=generator) for x in (torch.empty_like(out), out))
        args = (grad, None, out, lse.fill_(math.log(call.key.shape[2]) + 1), self.problem.to_scores, *call)
        task = describe_backward_for(self.arch, self.device, *args)
        forward = _compiled_like(task.problem.forward, self.problem.forward)
        return replace(task, problem=replace(task.problem, forward=forward)), args
