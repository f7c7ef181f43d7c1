"""Error against float64, on a sample that stays cheap at any size: some rows, or two of a group norm's groups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.fused.expressions import EXPRESSIONS
from torch_tunedops.cli.accuracy import SAMPLED_ROWS, Error, error_between, evenly_spaced


class SampledReference:
    """The right output of one call. Given the output's gradient `upstream`, the right gradient of its input."""

    def __init__(self, op: str, arguments: Sequence[Any], upstream: torch.Tensor | None = None) -> None:
        self._index, part = _groups(*arguments) if op == "group_norm" else _rows(op, arguments)
        part = [x.double() if isinstance(x, torch.Tensor) else x for x in part]
        with torch.enable_grad():
            self._expected = EXPRESSIONS[op](part[0].requires_grad_(upstream is not None), *part[1:])
        if upstream is not None:
            (self._expected,) = torch.autograd.grad(self._expected, part[0], upstream[self._index].double())

    def error(self, result: torch.Tensor) -> Error:
        """A NaN or an infinity anywhere, sampled or not, counts as an infinite error."""
        if not result.isfinite().all():
            return Error(math.inf, math.inf)
        return error_between(result[self._index], self._expected)


def _rows(op: str, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
    leading, device = arguments[0].shape[:-1], arguments[0].device
    rows = torch.tensor(evenly_spaced(math.prod(leading), SAMPLED_ROWS), device=device)
    index = tuple(rows // math.prod(leading[dim + 1 :]) % size for dim, size in enumerate(leading))

    def part(position: int, x: Any) -> Any:
        serves_every_row = not isinstance(x, torch.Tensor) or x.ndim == 1 or (op, position) == ("linear", 1)
        return x if serves_every_row else x.expand(*leading, x.shape[-1])[index]

    return index, [part(position, x) for position, x in enumerate(arguments)]


def _groups(
    x: torch.Tensor, groups: int, weight: torch.Tensor, bias: torch.Tensor, *rest: Any
) -> tuple[Any, list[Any]]:
    channels = torch.arange(x.shape[1], device=x.device).view(groups, -1)[[0, -1]].flatten()
    index = (slice(None), channels)
    return index, [x[index], 2, weight[channels], bias[channels], *rest]
