"""`torch.ops.tuned.matmul`, `torch.ops.tuned.linear`, and the private forms of the latter."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library import registry, transforms
from torch_tunedops.library.autocast import autocast_to
from torch_tunedops.library.batching import Batch, padded
from torch_tunedops.library.checks import Arguments
from torch_tunedops.library.op import Op
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.sharding import Split, along
from torch_tunedops.ops.matmul import describe, gradients, native, shapes, table_shapes
from torch_tunedops.ops.matmul.conditions import CONDITIONS, switches
from torch_tunedops.ops.matmul.hopper.implementation import Hopper
from torch_tunedops.ops.matmul.portable.implementation import Portable
from torch_tunedops.ops.matmul.problem import GATED, readable_apart
from torch_tunedops.ops.matmul.thin.implementation import Thin
from torch_tunedops.ops.matmul.tunable import MatmulTunable
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.tuning.tabulate import Region

Tensor = torch.Tensor
Shape = Sequence[int]


class _Product(Op):
    implementations = (Thin, Hopper, Portable)
    conditions, switches = CONDITIONS, staticmethod(switches)

    def empty(self, *args: Any) -> Any:
        """A sum of no terms is zero, but the bias and the epilogue still apply."""
        return self.native(*args)

    def autocast(self, dtype: torch.dtype, *args: Any) -> tuple[Any, ...]:
        """Only the product's operands are cast. A gate and a residual are read in their own precision."""
        return *(autocast_to(dtype, x) for x in args[:3]), *args[3:]


class Matmul(_Product):
    schema = "matmul(Tensor a, Tensor b) -> Tensor"
    reference = staticmethod(torch.matmul)
    native = staticmethod(native.matmul)
    train = staticmethod(gradients.Matmul.apply)
    per_sample = staticmethod(transforms.single_level(gradients.Matmul))

    def outputs(self, a: Tensor, b: Tensor) -> list[Layout]:
        return [dense(shapes.matmul_shape(a, b), a.dtype)]

    def describe(self, arch: Arch, device: torch.device, a: Tensor, b: Tensor) -> MatmulTunable:
        return MatmulTunable(self, arch, device, describe.matmul(arch, a, b))

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        return table_shapes.matmul(self, arch, device)

    def vmap(self, batch: Batch) -> Tensor:
        a, b = batch.arguments.values()
        a = a.unsqueeze(-2) if batch.rank("a") == 1 else a
        b = b.unsqueeze(-1) if batch.rank("b") == 1 else b
        rank = max(batch.rank("a"), batch.rank("b"), 2)
        a, b = (padded(x, rank) if batch.has(name) else x for name, x in [("a", a), ("b", b)])
        return batch.call(a=a, b=b).view(batch.size, *batch.sample.shape)

    def sharding(self, arguments: Arguments, shape: Shape) -> list[Split]:
        a, b = arguments["a"], arguments["b"]
        batch = max(a.dim(), b.dim(), 2) - 2
        # With both operands as matrices, the batch dims line up from the right.
        found = along((*shape[:batch], 1, 1), range(batch), arguments)
        if a.dim() > 1:
            found.append(Split({"a": a.dim() - 2}, batch))
        if b.dim() > 1:
            found.append(Split({"b": b.dim() - 1}, len(shape) - 1))
        inner = Split({"a": a.dim() - 1, "b": max(b.dim() - 2, 0)})
        return [*found, inner, Split(summands=("a",)), Split(summands=("b",))]

    def flops(self, a: Shape, b: Shape, *, out_shape: Shape) -> int:
        return 2 * math.prod(out_shape) * a[-1]


class Linear(_Product):
    """Its dispatcher takes two further arguments for the private forms: `saves` and `rest`."""

    schema = (
        "linear(Tensor input, Tensor weight, Tensor? bias=None, *, str? activation=None, Tensor? gate=None,"
        " Tensor? residual=None) -> Tensor"
    )
    reference = staticmethod(native.reference)
    native = staticmethod(native.linear)
    train = staticmethod(gradients.train_linear)
    per_sample = staticmethod(gradients.linear_by_matmul)

    def outputs(self, *args: Any) -> list[Layout]:
        return [dense(shapes.linear_shape(*args[:6], *args[7:]), shapes.linear_dtype(args[0], args[5]))]

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> MatmulTunable:
        return MatmulTunable(self, arch, device, describe.linear(arch, *args))

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        return table_shapes.linear(self, arch, device)

    def vmap(self, batch: Batch) -> Tensor:
        return batch.by_rows()

    def decomposition(self, arguments: Arguments, batched: frozenset[str]) -> Callable[..., Tensor] | None:
        if batched & {"weight", "bias"}:
            return gradients.linear_by_matmul
        if "input" not in batched:
            return lambda x, weight, bias, *rest: native.finish(self.public(x, weight, bias), *rest)
        return None

    def sharding(self, arguments: Arguments, shape: Shape) -> list[Split]:
        """Where the result is a sum over ranks, it is the product's. The caller applies the rest."""
        x, weight = arguments["input"], arguments["weight"]
        terms = ("bias", "gate", "residual")
        rows = along(shape, range(x.dim() - 1), arguments, *terms)
        found = [replace(split, dims={**split.dims, "input": dim}) for split in rows if (dim := split.out) is not None]
        if weight.dim() == 2 and arguments["activation"] not in GATED:  # Their two halves would be on different ranks.
            columns = along(shape, [len(shape) - 1], arguments, *terms)
            found += [replace(split, dims={**split.dims, "weight": 0}) for split in columns]
        sums = [Split({"input": x.dim() - 1, "weight": weight.dim() - 1})]
        sums += [Split(summands=(name,)) for name in ("input", "weight")]
        return found + [replace(split, shared=terms) for split in sums]

    def flops(self, input: Shape, weight: Shape, *others: Any, out_shape: Any) -> int:
        return 2 * math.prod(input[:-1]) * math.prod(weight)


MATMUL, LINEAR = registry.register(Matmul()), registry.register(Linear())


class _FormOfLinear(OpaqueOp):
    """A private op whose calls go to `linear`'s dispatcher."""

    name = LINEAR.name

    @abstractmethod
    def as_linear(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]: ...

    def reference(self, *args: Any) -> Any:
        return LINEAR.native(*self.as_linear(*args))

    def run(self, *args: Any) -> Any:
        return LINEAR.run(*self.as_linear(*args))

    def rerun(self, key: Any, *args: Any) -> Any:  # type: ignore[override]
        return LINEAR.dispatcher(key, *self.as_linear(*args))

    def delegate(self, *args: Any) -> tuple[OpaqueOp, Sequence[Any]]:
        return LINEAR, self.as_linear(*args)

    def flops(self, input: Shape, *others: Any, out_shape: Any) -> int:
        return LINEAR.flops(input, others[self.parameters.index("weight") - 1], out_shape=out_shape)


class LinearTrain(_FormOfLinear):
    """It also returns its pre-activation, for the backward pass."""

    schema = (
        "_linear_train(Tensor input, Tensor weight, Tensor? bias, str? activation, Tensor? gate, Tensor? residual)"
        " -> (Tensor, Tensor)"
    )

    def outputs(self, *args: Any) -> list[Layout]:
        return [*LINEAR.outputs(*args), dense(shapes.saved_shape(*args[:2]), args[0].dtype)]

    def as_linear(self, *args: Any) -> tuple[Any, ...]:
        return *args, True


class SplitLinear(_FormOfLinear):
    """`linear` of `cat([input, rest], -1)`, without gradients. Only the `torch.compile` backend calls it."""

    schema = (
        "_split_linear(Tensor input, Tensor rest, Tensor weight, Tensor? bias, str? activation, Tensor? gate,"
        " Tensor? residual) -> Tensor"
    )

    def outputs(self, input: Tensor, rest: Tensor, *others: Any) -> list[Layout]:
        return LINEAR.outputs(input, *others, False, rest)

    def as_linear(self, input: Tensor, rest: Tensor, *others: Any) -> tuple[Any, ...]:
        return (input, *others, False, rest) if readable_apart(input, rest) else (native.joined(input, rest), *others)


registry.register(LinearTrain())
registry.register(SplitLinear())
