"""What a node does beside returning a value: it may write to a tensor, or change the state in which later nodes run."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from torch_tunedops._compat.compiler import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch_tunedops._compat.pytorch import below_transforms, is_transformed, schema_of, tree_leaves
from torch_tunedops.compiler.values import example
from torch_tunedops.ops.attention.native import enabled_backends

_ASSIGNMENTS = {"setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ifloordiv", "imod", "ipow", "imatmul"}
_ASSIGNMENTS |= {"iand", "ior", "ixor", "ilshift", "irshift"}
_UPDATES_BUFFERS = {"batch_norm", "instance_norm", "embedding", "embedding_bag"}  # The last two with `max_norm`.
_RESHAPES_IN_PLACE = {"t_", "transpose_", "swapdims_", "swapaxes_", "squeeze_", "unsqueeze_", "as_strided_"}
_RESHAPES_IN_PLACE |= {"resize_", "resize_as_", "set_"}
_TRANSFORMS = {"_enter_dual_level": 1, "_exit_dual_level": -1}
_TRANSFORMS |= {f"_{kind}_increment_nesting": 1 for kind in ("vmap", "grad", "jvp", "func")}
_TRANSFORMS |= {f"_{kind}_decrement_nesting": -1 for kind in ("vmap", "grad", "jvp", "func")}
_AUTOCAST_KINDS = ("cuda", "cpu")
_CHECKS = ("_check", "_assert", "sym_constrain_range", "_log_api_usage_once")


@dataclass(frozen=True)
class State:
    """The state in which a node runs.

    Attributes:
        autocast: the dtype for each kind of device on which it is on.
        math_only: whether `sdpa_kernel` has ruled out every fused attention kernel.
        transforms: how many `torch.func` transforms and levels of forward-mode AD are open.
        recomputed: whether it is inside a checkpoint, which keeps nothing that its calls save for backward.
        region: differs between two nodes if anything that might change the state stands between them.
    """

    grad: bool
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    math_only: bool = False
    transforms: int = 0
    recomputed: bool = False
    region: int = 0

    @classmethod
    def ambient(cls) -> State:
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in _AUTOCAST_KINDS if torch.is_autocast_enabled(kind)}
        return cls(torch.is_grad_enabled(), autocast, enabled_backends() == ("math",), int(is_transformed()))

    @contextmanager
    def entered(self, kind: str) -> Iterator[None]:
        """Run code in this state, for tensors on one kind of device."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if torch.amp.is_autocast_available(kind):
                on = kind in self.autocast
                stack.enter_context(torch.autocast(kind, self.autocast.get(kind), enabled=on, cache_enabled=False))
            yield


def states(nodes: list[Node], state: State) -> dict[Node, State]:
    """Follow the calls that Dynamo writes into a graph for `with` blocks."""
    found: dict[Node, State] = {}
    idle: set[Node] = set()  # Autocast blocks that ask for what holds already.
    for node in nodes:
        found[node] = state
        name, args = _name(node), node.args
        if name == "_set_grad_enabled":
            state = replace(state, grad=bool(args[0]))
        elif name == "_enter_inference_mode":
            state = replace(state, grad=not args[0])
        elif name == "_enter_autocast":
            state = _with_autocast(state, *args[:3])
            if args[0] in _AUTOCAST_KINDS and state == found[node]:
                idle.add(node)
                continue
        elif name == "_exit_autocast" and args[0] in idle and state == found[args[0]]:  # type: ignore[index]
            continue
        elif name == "set_autocast_enabled" and len(args) == 2:
            state = _with_autocast(state, args[0], state.autocast.get(str(args[0])), args[1])
        elif name == "set_autocast_dtype" and args[0] in state.autocast:
            state = _with_autocast(state, *args)
        elif name in ("_exit_autocast", "_exit_inference_mode") and args[0] in found:
            state = replace(found[args[0]], region=state.region)  # type: ignore[index]
        elif name == "_sdpa_kernel":
            chosen = [x.args[0] for x in node.all_input_nodes if _name(x) == "_backend_from_string"]
            state = replace(state, math_only=chosen == ["MATH"])
        elif name in _TRANSFORMS:
            state = replace(state, transforms=state.transforms + _TRANSFORMS[name])
        elif not _may_change_state(node):
            continue
        state = replace(state, region=state.region + 1)
    return found


def _with_autocast(state: State, kind: Any, dtype: Any = None, enabled: Any = True) -> State:
    autocast = {other: value for other, value in state.autocast.items() if other != kind}
    if enabled:
        autocast[kind] = dtype or state.autocast.get(kind) or torch.get_autocast_dtype(kind)
    return replace(state, autocast=autocast)


def _may_change_state(node: Node) -> bool:
    """A call that returns no tensor and no number is there for some effect, such as a change of stream."""
    name = _name(node)
    if not node.op.startswith("call") or name in _ASSIGNMENTS or name.startswith(_CHECKS):
        return False
    results = (torch.Tensor, torch.Size, torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
    return not any(isinstance(x, results) for x in tree_leaves(example(node)))


def storages(node: Node) -> set[Hashable]:
    """Identify the memory of a node's tensors. A view has its base's."""
    return storages_of(example(node))


def storages_of(value: Any) -> set[Hashable]:
    tensors = [below_transforms(x) for x in tree_leaves(value) if isinstance(x, torch.Tensor)]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors if x.layout == torch.strided}


def written(node: Node) -> list[Node]:
    """List the arguments that `node` may write to. A function from outside PyTorch and einops may write to any."""
    if not node.op.startswith("call"):
        return []
    name, target = _name(node), node.target
    if node.op == "call_module" or isinstance(target, HigherOrderOperator) or name in _UPDATES_BUFFERS:
        return node.all_input_nodes
    if isinstance(target, OpOverload):
        return node.all_input_nodes if schema_of(target).is_mutable else []
    if isinstance(target, OpOverloadPacket):
        mutable = any(schema_of(getattr(target, overload)).is_mutable for overload in target.overloads())
        return node.all_input_nodes if mutable else []
    package = (getattr(target, "__module__", None) or "").split(".")[0]
    if node.op == "call_function" and package not in ("torch", "_operator", "builtins", "math", "einops"):
        return node.all_input_nodes
    in_place = (
        name.strip("_") in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")) or _asks_in_place(node)
    )
    first = node.args[:1] or tuple(node.kwargs.values())
    return [x for x in tree_leaves((first if in_place else (), node.kwargs.get("out"))) if isinstance(x, Node)]


def reshapes_in_place(node: Node) -> bool:
    """After such a call, the fake value of its argument no longer says what earlier nodes saw."""
    return _name(node) in _RESHAPES_IN_PLACE


def _asks_in_place(node: Node) -> bool:
    if not inspect.isfunction(node.target) or "inplace" not in node.target.__code__.co_varnames:
        return False
    return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))


def _name(node: Node) -> str:
    if not node.op.startswith("call"):
        return ""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").split(".")[0]
