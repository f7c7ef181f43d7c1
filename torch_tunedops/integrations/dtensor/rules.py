"""Run each op on DTensors.

The rules sit above autograd, where `register_sharding` would sit below it. So the backward pass, autocast and every
fallback work on plain shards and need no rules of their own, and a linear can reduce between product and epilogue.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from torch_tunedops._compat.pytorch import has_context_parallelism, pytorch_sdpa
from torch_tunedops.integrations.dtensor import shards
from torch_tunedops.integrations.dtensor.plan import Plan, choose
from torch_tunedops.library import dispatch_keys, registry
from torch_tunedops.library.checks import Arguments
from torch_tunedops.library.op import Op
from torch_tunedops.library.sharding import along
from torch_tunedops.ops.matmul import native
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.runtime.layout import Layout

Tensor = torch.Tensor

_OWNERS = {overload: op for op in registry.public_ops() for overload in (op.public, op.opaque)}
_EPILOGUE = ("activation", "gate", "residual")


def register() -> None:
    dispatch_keys.subclass_rules[DTensor] = _call
    for overload in _OWNERS:  # Inference mode skips autograd, and with it the rule above.
        torch.library.register_torch_dispatch(overload, DTensor, _below_autograd, lib=registry.library)


def _below_autograd(cls: type, overload: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return _call(overload, *args, **kwargs)


def _call(overload: Any, *args: Any, **kwargs: Any) -> Tensor:
    op = _OWNERS[overload]
    arguments = op.bind(overload, args, kwargs)
    if op.name == "flash_attn" and (reason := _needs_pytorchs_attention(arguments)):
        op.dispatcher.fallback(reason)
        return pytorch_sdpa(**arguments)
    mesh, tensors = shards.on_one_mesh(arguments)
    out = op.layout(arguments)  # On the global shapes, so that a bad call fails on every rank.
    plan = choose(mesh, tensors, op.sharding(arguments, out.shape), out)
    if op.name == "linear" and Partial() in plan.result_placements():
        return _row_parallel(op, arguments, tensors, plan, out)
    return shards.run(op.public, arguments, tensors, plan, out)


def _needs_pytorchs_attention(arguments: Arguments) -> str | None:
    if arguments["dropout_p"] != 0:  # The ranks' generators are DTensor's to keep in step.
        return "the call has dropout"
    key = arguments["key"]
    if has_context_parallelism(DTensor) and isinstance(key, DTensor) and Shard(key.dim() - 2) in key.placements:
        return "PyTorch's context parallelism is on"  # It may have reordered the tokens, and only it knows how.
    return None


def _row_parallel(op: Op, arguments: Arguments, tensors: dict[str, DTensor], plan: Plan, out: Layout) -> Tensor:
    """Each rank has a summand of the product. As with `F.linear` it stays one, unless an epilogue needs the sum."""
    affine = arguments | dict.fromkeys(_EPILOGUE)
    factors = {name: x for name, x in tensors.items() if name not in _EPILOGUE}
    product = shards.run(op.public, affine, factors, plan, op.layout(affine))
    if all(arguments[name] is None for name in _EPILOGUE):
        return product
    rest = {"input": product, **{name: tensors.get(name, arguments[name]) for name in _EPILOGUE}}
    mesh, terms = shards.on_one_mesh(rest)
    splits = along(out.shape, range(len(out.shape) - (arguments["activation"] in GATED)), rest)
    return shards.run(_epilogue, rest, terms, choose(mesh, terms, splits, out), out)


def _epilogue(input: Tensor, activation: str | None, gate: Tensor | None, residual: Tensor | None) -> Tensor:
    if gate is None or residual is None:
        return native.finish(input, activation, gate, residual)
    return torch.ops.tuned.gated_residual(residual, native.epilogue(input, activation, None), gate)
