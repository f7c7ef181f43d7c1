"""The stand-in call that a search checks and times its candidates on.

Its inputs are seeded noise in the real call's layout. So the winner does not depend on which layer came first, a
call full of zeros or NaN cannot let a wrong kernel through, and a huge call is searched on a slice of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import native, reference
from torch_tunedops.ops.attention.problem import Problem, Strides
from torch_tunedops.ops.attention.shapes import dense_strides
from torch_tunedops.tuning.contract import NATIVE, Config, Resources, Unsupported, WrongAnswer
from torch_tunedops.tuning.launch import Launch
from torch_tunedops.tuning.resources import resources

_MOST_FLOPS = 4e12  # About 6 ms on an H100, and still many waves of tiles.
_MOST_ELEMENTS = 2**27
_CHECKED_ROWS = 24


def shrink(problem: Problem, arch: Arch) -> Problem:
    """Return a problem of the same kind that is quick to time. Its strides are no longer valid."""
    p = replace(problem, outer=1, batch=problem.outer * problem.batch)
    group = math.lcm(p.key_group, p.value_group)
    if arch.is_interpreter:
        p = replace(p, batch=1, heads=1, key_group=1, value_group=1)
        return replace(p, q_len=min(p.q_len, 48), kv_len=min(p.kv_len, 144))
    while p.flops > _MOST_FLOPS or _elements(p) > _MOST_ELEMENTS:
        if p.batch > 1:
            p = replace(p, batch=-(-p.batch // 2))
        elif p.heads > group:
            p = replace(p, heads=p.heads // group // 2 * group)
        elif p.heads > 1:
            p, group = replace(p, heads=1, key_group=1, value_group=1), 1
        elif p.causal:
            p = replace(p, q_len=-(-p.q_len // 2), kv_len=-(-p.kv_len // 2))
        elif p.kv_len >= min(p.q_len, 4096):
            p = replace(p, kv_len=p.kv_len // 2)
        else:
            p = replace(p, q_len=p.q_len // 2)
    return p


def _elements(p: Problem) -> int:
    operands = p.slices * (p.q_len + p.kv_len) * (p.qk_dim + p.v_dim)
    return operands + (math.prod(_mask_shape(p)) if p.mask_dtype else 0)


def _mask_shape(p: Problem) -> tuple[int, ...]:
    varies = (p.mask.batch or p.mask.outer, p.mask.head, p.mask.row, True)
    return tuple(n if v else 1 for n, v in zip((p.batch, p.heads, p.q_len, p.kv_len), varies, strict=True))


def _strides(x: torch.Tensor) -> Strides:
    return Strides(0, *(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)))


class AttentionTrial:
    """Times on a slice of the call, and also checks on a small ragged one, since a winner serves other lengths too."""

    def __init__(
        self, problem: Problem, arch: Arch, device: torch.device, launch: Callable[[Problem, Config], Launch]
    ) -> None:
        timed = shrink(problem, arch)
        self._masked = problem.mask_dtype is not None
        self._timed = _StandIn(timed, arch, device, launch, hide_a_row=False)
        ragged = replace(timed, batch=2, heads=math.lcm(timed.key_group, timed.value_group), q_len=211, kv_len=333)
        self._ragged = None if arch.is_interpreter else _StandIn(ragged, arch, device, launch, hide_a_row=True)

    def compile(self, config: Config) -> Resources | None:
        return self._timed.compile(config)

    def check(self, config: Config) -> None:
        self._timed.check(config)
        if self._ragged is not None:
            self._ragged.check(config)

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
        launch: Callable[[Problem, Config], Launch],
        hide_a_row: bool,
    ) -> None:
        self._arch, self._device, self._launch = arch, device, launch
        self._generator = torch.Generator(device).manual_seed(0)
        self._problem = p = problem
        query = self._noise(p.heads, p.q_len, p.qk_dim, p.query)
        key = self._noise(p.heads // p.key_group, p.kv_len, p.qk_dim, p.key)
        value = self._noise(p.heads // p.value_group, p.kv_len, p.v_dim, p.value)
        out = self._noise(p.heads, p.q_len, p.v_dim, p.out._replace(column=1))
        mask = self._mask()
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
        return None if target is None else resources(self._launch(self._problem, config).compile(target))

    def check(self, config: Config) -> None:
        out = self._tensors[3].fill_(math.nan)
        result: Any = self.runner(config)()
        self._compare(result if config == NATIVE else out)

    def runner(self, config: Config) -> Callable[[], object]:
        query, key, value, out, mask = self._tensors
        if config != NATIVE:
            launch = self._launch(self._problem, config).bind(self._arch.target, self._device)
            return lambda: launch(query, key, value, out, mask)
        p = self._problem
        if not p.fusable:
            raise Unsupported("PyTorch has no sound fused kernel for this call")
        arguments = (query, key, value, mask, p.causal, None, max(p.key_group, p.value_group) > 1)
        return lambda: native.infer(*arguments)

    def _noise(self, heads: int, rows: int, dim: int, like: Strides) -> torch.Tensor:
        p = self._problem
        shape = (p.batch, heads, rows, dim)
        order = [0, 2, 1, 3] if 0 < like.head < like.row else [0, 1, 2, 3]
        if like.column > like.row > 0:
            order = [0, 1, 3, 2]
        flat = torch.empty(math.prod(shape), dtype=p.dtype, device=self._device).normal_(generator=self._generator)
        return flat.as_strided(shape, dense_strides(shape, order))

    def _mask(self) -> torch.Tensor | None:
        """A key mask pads the last eighth of a prompt of up to 512 tokens. A dense one is noise."""
        p = self._problem
        if p.mask_dtype is None:
            return None
        *leading, keys = _mask_shape(p)
        padded = -(-keys // 16) * 16 if p.mask_aligned else keys
        mask = torch.empty(*leading, padded, dtype=p.mask_dtype, device=self._device)[..., :keys]
        if p.mask_kind == "key":
            prompt = min(keys, 512)
            mask.fill_(p.mask_dtype == torch.bool)[..., prompt - prompt // 8 : prompt] = (
                False if p.mask_dtype == torch.bool else -1e4
            )
        elif p.mask_dtype == torch.bool:
            mask.bernoulli_(0.8, generator=self._generator)[..., 0] = True
        else:
            mask.normal_(generator=self._generator)
        return mask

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
        # The floor is for a sample of a few numbers, which may happen to round well.
        return exact, float(2 * rounding + torch.finfo(p.dtype).eps * exact.abs().max())

    def _compare(self, out: torch.Tensor) -> None:
        if not out.sum(dtype=torch.float32).isfinite():
            raise WrongAnswer("part of the output is unwritten or not finite")
        error = float((self._sample(out).double() - self._exact).norm())
        if not error <= self._tolerance:
            raise WrongAnswer(f"the error against float64 is {error:.3g}, where {self._tolerance:.3g} is allowed")
