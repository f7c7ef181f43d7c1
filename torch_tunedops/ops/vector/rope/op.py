"""`torch.ops.tuned.rope`, and its private form for a table of matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tunedops.library import autocast, checks, registry
from torch_tunedops.library.gradients import Gradients
from torch_tunedops.library.ranges import widened
from torch_tunedops.ops.vector import shapes
from torch_tunedops.ops.vector.norm.op import RMS_NORM, RMS_NORM_BACKWARD, RowOp
from torch_tunedops.ops.vector.rope.implementation import MatrixKernel, RopeKernel
from torch_tunedops.ops.vector.tunable import Entry, VectorOp
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.tuning.tabulate import meta

Tensor = torch.Tensor


class Rope(RowOp):
    schema = (
        "rope(Tensor input, Tensor cos, Tensor sin, *, bool interleaved=True, Tensor? norm_weight=None,"
        " float eps=1e-06) -> Tensor"
    )
    implementations = (RopeKernel,)

    def outputs(
        self, input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, norm_weight: Tensor | None, eps: float
    ) -> list[Layout]:
        checks.check_floating(input=input, cos=cos, sin=sin, norm_weight=norm_weight)
        checks.check_devices(input=input, cos=cos, sin=sin, norm_weight=norm_weight)
        checks.check_rank(input, 1)
        *leading, width = input.shape
        if checks.known(width % 2 != 0):
            raise RuntimeError(f"the last dim of input must be even, but its shape is {tuple(input.shape)}")
        checks.check_vectors(width, norm_weight=norm_weight)
        if cos.dim() == 0 or (checks.known(cos.shape[-1] != width) and checks.known(2 * cos.shape[-1] != width)):
            raise RuntimeError(f"the last dim of cos must be {width} or half that, but its shape is {tuple(cos.shape)}")
        if sin.dim() == 0 or checks.known(sin.shape[-1] != cos.shape[-1]):
            raise RuntimeError(f"the last dim of sin must be that of cos, but its shape is {tuple(sin.shape)}")
        checks.check_expands((*leading, cos.shape[-1]), cos=cos, sin=sin)
        order = [dim for dim in shapes.memory_order(input.dim(), [input]) if dim != len(leading)]
        return [dense(input.shape, input.dtype, [*order, len(leading)])]

    def reference(
        self, input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, norm_weight: Tensor | None, eps: float
    ) -> Tensor:
        x = widened(input) if norm_weight is None else RMS_NORM.reference(widened(input), norm_weight, eps)
        first, second = _split(x, interleaved)
        if _is_half(cos, input):
            return _join(first * cos - second * sin, second * cos + first * sin, interleaved).to(input.dtype)
        return (x * cos + _join(-second, first, interleaved) * sin).to(input.dtype)

    def backward(self, grad: Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
        input, cos, sin, interleaved, weight, eps = args
        to_input = to_weight = to_cos = to_sin = None
        if needed[0] or needed[4]:
            # Each pair's matrix, transposed.
            swapped = sin if _is_half(sin, input) else _join(*_split(sin, interleaved)[::-1], interleaved)
            to_input = self.opaque(grad if weight is None else widened(grad), cos, -swapped, interleaved, None, eps)
            if weight is not None:
                wanted = (needed[0], needed[4], False)
                to_input, to_weight, _ = RMS_NORM_BACKWARD.gradients(to_input, (input, weight, eps), wanted)
        if needed[1] or needed[2]:
            x = input if weight is None else RMS_NORM.opaque(widened(input), weight, eps)
            wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
            first, second = _split(x, interleaved)
            to_cos, to_sin = wide * x, wide * _join(-second, first, interleaved)
            if _is_half(cos, input):
                to_cos, to_sin = (torch.add(*_split(table, interleaved)) for table in (to_cos, to_sin))
        return to_input, to_cos, to_sin, None, to_weight, None

    def unread(self, args: Sequence[Any], needed: Sequence[bool]) -> list[int]:
        """A rotation's own gradient needs only the tables, and theirs only the input."""
        if args[4] is not None:
            return []
        return [0] * (not (needed[1] or needed[2])) + [1, 2] * (not needed[0])

    def autocast(self, dtype: torch.dtype, input: Tensor, *rest: Any) -> tuple[Any, ...]:
        """Models cast the rotation back to the dtype of what they rotate."""
        return input if rest[3] is None else autocast.as_input_of("rms_norm", input), *rest

    def decomposition(self, arguments: checks.Arguments, batched: frozenset[str]) -> Callable[..., Tensor] | None:
        return self._in_two_ops if "norm_weight" in batched else None

    def _in_two_ops(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, weight: Tensor, eps: float) -> Tensor:
        return self.public(RMS_NORM.public(widened(x), weight, eps), cos, sin, interleaved=interleaved).to(x.dtype)

    def table_entries(self) -> list[Entry]:
        def call(tokens: int, heads: int, norm_weight: Tensor | None) -> tuple[Any, ...]:
            table = meta(tokens, 1, 128, dtype=torch.float32)
            return meta(1, tokens, heads, 128), table, table, True, norm_weight, 1e-6

        return [({}, [call(18432, 24, meta(128)), call(8192, 12, None)])]


class RopeByMatrices(VectorOp):
    """Each pair of neighbours is multiplied by any 2x2 matrix, stored row by row. The result is contiguous."""

    schema = "_rope_by_matrices(Tensor input, Tensor matrices, Tensor? norm_weight, float eps) -> Tensor"
    name = "rope"
    implementations = (MatrixKernel,)

    def outputs(self, input: Tensor, matrices: Tensor, norm_weight: Tensor | None, eps: float) -> list[Layout]:
        ROPE.outputs(input, input, input, True, norm_weight, eps)
        checks.check_floating(matrices=matrices)
        checks.check_devices(input=input, matrices=matrices)
        if matrices.dim() == 0 or checks.known(matrices.shape[-1] != 2 * input.shape[-1]):
            raise RuntimeError(f"matrices must have four entries for each pair, but has shape {tuple(matrices.shape)}")
        checks.check_expands((*input.shape[:-1], matrices.shape[-1]), matrices=matrices)
        return [dense(input.shape, input.dtype)]

    def reference(self, input: Tensor, matrices: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
        return ROPE.reference(input, *_as_tables(matrices), True, norm_weight, eps)

    def differentiable(self, input: Tensor, matrices: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
        return ROPE.differentiable(input, *_as_tables(matrices), True, norm_weight, eps).contiguous()


def _as_tables(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines with an entry for each element can express any matrix."""
    a, b, c, d = matrices.unflatten(-1, (-1, 4)).unbind(-1)
    return _join(a, d, True), _join(-b, c, True)


def _split(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Return the first and the second element of each pair."""
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _join(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1).flatten(-2) if interleaved else torch.cat((first, second), -1)


def _is_half(table: Tensor, input: Tensor) -> bool:
    return checks.known(table.shape[-1] != input.shape[-1])


ROPE = registry.register(Rope())
ROPE_BY_MATRICES = registry.register(RopeByMatrices())
