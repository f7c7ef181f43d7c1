"""The private op `linear_backward`, which takes a gradient back through the epilogue of `linear`."""

from __future__ import annotations

import torch

from torch_tunedops.library import registry
from torch_tunedops.library.checks import known
from torch_tunedops.library.ranges import widened
from torch_tunedops.ops.matmul import native
from torch_tunedops.ops.matmul.backward.implementation import EpilogueBackwardKernel
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.ops.vector.tunable import Entry, VectorOp
from torch_tunedops.primitives.activations import through_activation
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.tuning.tabulate import meta


class LinearBackward(VectorOp):
    schema = "_linear_backward(Tensor grad, Tensor saved, str? activation, Tensor? gate, int wanted) -> Tensor[]"
    implementations = (EpilogueBackwardKernel,)

    def outputs(
        self,
        grad: torch.Tensor,
        saved: torch.Tensor,
        activation: str | None,
        gate: torch.Tensor | None,
        needs_gate: int,
    ) -> list[Layout]:
        inner = dense(saved.shape, saved.dtype)
        if gate is None or not needs_gate:
            return [inner]
        dtype = torch.promote_types(saved.dtype, gate.dtype)
        if dtype == torch.float16 and known(gate.numel() != grad.numel()):  # The terms of a sum may exceed it.
            dtype = torch.float32
        return [inner, dense(grad.shape, dtype)]

    def reference(
        self,
        grad: torch.Tensor,
        saved: torch.Tensor,
        activation: str | None,
        gate: torch.Tensor | None,
        needs_gate: int,
    ) -> list[torch.Tensor]:
        dtypes = [x.dtype for x in self.outputs(grad, saved, activation, gate, needs_gate)]
        if activation in GATED or gate is not None or grad.dtype != saved.dtype:
            grad, saved = widened(grad), widened(saved)
        inner = (grad if gate is None else grad * gate).to(saved.dtype, copy=activation is None)
        if activation in GATED:
            value, x = saved.chunk(2, -1)
            halves = (
                inner * native.epilogue(x, GATED[activation], None),
                through_activation(inner * value, x, GATED[activation]),
            )
            inner = torch.cat(halves, -1)
        elif activation is not None:
            inner = through_activation(inner, saved, activation)
        found = [inner.to(dtypes[0])]
        for dtype in dtypes[1:]:
            wide = grad.to(torch.promote_types(grad.dtype, dtype))
            found.append((wide * native.epilogue(saved, activation, None)).to(dtype))
        return found

    def table_entries(self) -> list[Entry]:
        grad = meta(4096, 5120)
        return [({}, [(grad, grad, "gelu_tanh", None, 0), (grad, meta(4096, 10240), "geglu", None, 0)])]


LINEAR_BACKWARD = registry.register(LinearBackward())
