"""A product as a job for the tuner: its key, and the kernels that can run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from torch_tunedops.arch import Arch, detect
from torch_tunedops.ops import tasks
from torch_tunedops.ops.matmul import native, shapes
from torch_tunedops.ops.matmul.hopper import plan as hopper
from torch_tunedops.ops.matmul.portable import plan as portable
from torch_tunedops.ops.matmul.portable import space as portable_space
from torch_tunedops.ops.matmul.problem import Problem, coarse, fine, readable_apart, reduce_call
from torch_tunedops.ops.matmul.thin import plan as thin
from torch_tunedops.ops.matmul.trial import MatmulTrial
from torch_tunedops.ops.vector.shapes import dense
from torch_tunedops.tuning.calls import Layout
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner, Unsupported, bucket
from torch_tunedops.tuning.launch import Launch

IMPLEMENTATIONS: dict[str, ModuleType] = {thin.NAME: thin, hopper.NAME: hopper, portable.NAME: portable}
"""Each module has `OPTIONS`, `COMPILER_OPTIONS`, `covers`, `fits`, `partial_sums` and `launches`."""

_SPACES: dict[str, ModuleType] = IMPLEMENTATIONS | {portable.NAME: portable_space}
_FEW_ROWS = 32
_DOUBT = 0.025
_LAUNCH_GAP = 1.5e-6


def allows_tf32() -> bool:
    """This getter, unlike `allow_tf32`, answers whichever of PyTorch's switches was used."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def describe_matmul(a: torch.Tensor, b: torch.Tensor) -> MatmulTask:
    return matmul_task(detect(a.device), a.device, a, b)


def describe_linear(input: torch.Tensor, *others: Any) -> MatmulTask:
    return linear_task(detect(input.device), input.device, input, *others)


def matmul_task(arch: Arch, device: torch.device, a: torch.Tensor, b: torch.Tensor) -> MatmulTask:
    """Describe the call as if its tensors, which may be meta tensors, were on `device`."""
    shape = shapes.matmul_shape(a, b)
    _require_covered(arch, a, b)
    left, right = _as_matrix(a), Layout.of(b) if b.dim() > 1 else _transposed(_as_matrix(b))
    leading = shape[: len(shape) - (a.dim() > 1) - (b.dim() > 1)]
    problem = reduce_call((*leading, left.shape[-2], right.shape[-1]), left, right, a.dtype, tf32=_tf32(arch, a))
    return MatmulTask(problem, arch, device, shape, is_linear=False)


def linear_task(
    arch: Arch,
    device: torch.device,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    gate: torch.Tensor | None,
    residual: torch.Tensor | None,
    saves: bool = False,
    rest: torch.Tensor | None = None,
) -> MatmulTask:
    """Likewise. `rest` holds further features, which follow those of `input`."""
    shape = shapes.linear_shape(input, weight, bias, activation, gate, residual, rest)
    _require_covered(arch, input, weight, bias, gate, residual)
    if weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        raise Unsupported("the kernels take a weight of two dims and a bias of one")
    biased, gated, added = (None if x is None else Layout.of(x) for x in (bias, gate, residual))
    left, right = _as_matrix(input), _transposed(Layout.of(weight))
    if rest is not None:
        if not readable_apart(input, rest):
            raise Unsupported("the kernels cannot read the two parts of this input where they are")
        left = dense((*left.shape[:-1], weight.shape[1]), input.dtype)
    dtype, tf32 = shapes.linear_dtype(input, residual), _tf32(arch, input)
    problem = reduce_call((1, *shape), left, right, dtype, biased, gated, added, activation, bool(saves), tf32)
    seam = 0 if rest is None else input.shape[-1]
    return MatmulTask(replace(problem, seam=seam), arch, device, shape, is_linear=True)


def _require_covered(arch: Arch, *tensors: torch.Tensor | None) -> None:
    given = [x for x in tensors if x is not None]
    tasks.require_readable(arch, given)
    if any(0 in x.shape for x in given):
        raise Unsupported("there is nothing to compute")


def _tf32(arch: Arch, x: torch.Tensor) -> bool:
    return x.dtype == torch.float32 and arch.vendor != "amd" and allows_tf32()


def _as_matrix(x: torch.Tensor) -> Layout:
    found = Layout.of(x)
    return found if x.dim() > 1 else Layout((1, *found.shape), (0, *found.strides), x.dtype, found.misalignment)


def _transposed(x: Layout) -> Layout:
    return Layout(x.shape[::-1], x.strides[::-1], x.dtype, x.misalignment)


@dataclass(frozen=True)
class MatmulTask:
    problem: Problem
    arch: Arch
    device: torch.device
    out_shape: tuple[int, ...]
    is_linear: bool

    def key(self) -> Key:
        p = self.problem
        terms = {"bias": p.bias, "gate": p.gate, "residual": p.residual}
        return {
            "kind": "fp32" if p.dtype == torch.float32 else "default",
            "dtype": tasks.dtype_name(p.dtype),
            "tf32": p.tf32,
            "layout": f"{p.a}+{p.a},{p.b}" if p.seam else f"{p.a},{p.b}",
            "aligned": p.a.aligned and p.b.aligned and p.out_aligned,
            "descriptors": portable.has_descriptors(p, self.arch),
            "kernels": "+".join(self._kernels()),
            "activation": p.activation or "none",
            **{name: f"{tasks.dtype_name(x.dtype)}:{x}" if x else "none" for name, x in terms.items()},
            "fused": bool(p.activation or p.gate or p.residual or p.seam),
            "saves": p.saves,
            "slices": bucket(p.slices),
            "m": coarse(p.m),
            "n": fine(p.n),
            "k": fine(p.k),
        }

    def fingerprint(self) -> str:
        shared = ("_compat.py", "ops/activations.py", "ops/launching.py", "ops/warpgroups.py")
        own = ("addressing.py", "arguments.py", "epilogue.py", "problem.py", "tiles.py", *IMPLEMENTATIONS)
        return tasks.fingerprint(*shared, *(f"ops/matmul/{name}" for name in own))

    def accepts(self, config: Config) -> bool:
        if config.is_native:
            return config in self._pytorch_variants()
        return tasks.runs(IMPLEMENTATIONS, config, self.problem, self.arch)

    def defaults(self) -> list[Config]:
        """With no measurement to go by, PyTorch's kernel is the one that is known not to be slower."""
        return [NATIVE, *self._configs("short_list", self._kernels())]

    def candidates(self, exhaustive: bool) -> list[Config]:
        kernels = self._kernels()
        if exhaustive:
            ours = [*self._configs("short_list", kernels), *self._configs("long_list", kernels)]
        elif hopper.NAME in kernels and self.problem.m > _FEW_ROWS:
            # Beside the Hopper kernel, the portable one wins only by splitting K.
            splitting = [c for c in self._configs("short_list", [portable.NAME]) if c.as_dict()["splits"] != 1]
            ours = [*self._configs("short_list", [hopper.NAME]), *splitting[:1]]
        elif thin.NAME in kernels:
            ours = [*self._configs("short_list", [thin.NAME]), *self._configs("short_list", [portable.NAME])[:1]]
        else:
            ours = self._configs("short_list", kernels)
        return list(dict.fromkeys([*ours, *self._pytorch_variants()]))

    def refinements(self) -> list[Config]:
        """A model has dozens of keys, so where a specialised kernel serves, the short list has to do."""
        kernels = self._kernels()
        return self._configs("long_list", kernels) if kernels == [portable.NAME] and self.key()["aligned"] else []

    def lead_needed(self, seconds: float) -> float:
        """A plain product is often level with cuBLAS, and a search's small lead may not hold where the call is used.

        Other sizes of the key fill the last wave differently, and in a CUDA graph cuBLAS's launch costs less.
        """
        return 0.0 if self.key()["fused"] else _DOUBT * seconds + _LAUNCH_GAP

    def trial(self) -> MatmulTrial:
        return MatmulTrial(self)

    def launches(self, config: Config) -> list[Launch]:
        return IMPLEMENTATIONS[config.implementation].launches(self.problem, self.arch, config.as_dict())

    def build(self, config: Config, empty: Callable[..., torch.Tensor] = torch.empty) -> Runner:
        if config.is_native:
            return native.linear_with_lt_epilogue
        p, shape, device = self.problem, self.out_shape, self.device
        launches = [launch.bind(self.arch.target, device) for launch in self.launches(config)]
        sums = IMPLEMENTATIONS[config.implementation].partial_sums(p, self.arch, config.as_dict())
        saved_shape = (*shape[:-1], p.halves * p.n) if p.saves else None
        dtype, out_dtype = p.dtype, p.out_dtype
        joins = bool(p.seam) and config.implementation != hopper.NAME

        def run(
            a: Any,
            b: Any,
            bias: Any = None,
            _activation: Any = None,
            gate: Any = None,
            residual: Any = None,
            _saves: Any = None,
            rest: Any = None,
        ) -> Any:
            if joins:
                a = native.joined(a, rest)
            out = empty(shape, dtype=out_dtype, device=device)
            saved = empty(saved_shape, dtype=dtype, device=device) if saved_shape else None
            partial = empty(sums, dtype=torch.float32, device=device) if sums else None
            for launch in launches:
                launch(a, b, bias, gate, residual, out, saved, partial, rest)
            return out if saved is None else (out, saved)

        return run

    def _kernels(self) -> list[str]:
        return [name for name, module in IMPLEMENTATIONS.items() if module.covers(self.problem, self.arch)]

    def _configs(self, which: str, kernels: list[str]) -> list[Config]:
        p, arch = self.problem, self.arch
        proposed = (
            Config.of(name, **options) for name in kernels for options in getattr(_SPACES[name], which)(p, arch)
        )
        return [config for config in dict.fromkeys(proposed) if self.accepts(config)]

    def _pytorch_variants(self) -> list[Config]:
        p = self.problem
        fusable = p.activation in native.LT_ACTIVATIONS and p.bias is not None and p.bias.aligned and not p.saves
        if p.activation and p.dtype == torch.float16 and native.scales_a_tail(p.activation, p.gate is not None):
            return []
        return [native.LT_EPILOGUE] if fusable and self.arch.vendor == "nvidia" and self.key()["aligned"] else []
