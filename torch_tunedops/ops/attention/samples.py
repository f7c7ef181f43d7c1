"""A search's inputs: seeded noise in the real call's layout, at a size that is quick to time."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.problem import Problem, Strides
from torch_tunedops.ops.strides import dense_strides

_MOST_FLOPS = 4e12  # About 6 ms on an H100, and still many waves of tiles.
_MOST_ELEMENTS = 2**27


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


class Noise:
    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def operands(self, p: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return (
            self.tensor(p, p.heads, p.q_len, p.qk_dim, p.query),
            self.tensor(p, p.heads // p.key_group, p.kv_len, p.qk_dim, p.key),
            self.tensor(p, p.heads // p.value_group, p.kv_len, p.v_dim, p.value),
        )

    def tensor(self, p: Problem, heads: int, rows: int, dim: int, like: Strides) -> torch.Tensor:
        shape = (p.batch, heads, rows, dim)
        order = [0, 2, 1, 3] if 0 < like.head < like.row else [0, 1, 2, 3]
        if like.column > like.row > 0:
            order = [0, 1, 3, 2]
        flat = torch.empty(math.prod(shape), dtype=p.dtype, device=self._device).normal_(generator=self._generator)
        return flat.as_strided(shape, dense_strides(shape, order))

    def mask(self, p: Problem) -> torch.Tensor | None:
        """A key mask pads the last eighth of a prompt of up to 512 tokens. A dense one is noise."""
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
