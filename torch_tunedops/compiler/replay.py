"""Run nodes on fake values, and see what autograd keeps of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_tunedops._compat.compiler import python_dispatcher
from torch_tunedops.compiler import effects
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example


@contextmanager
def faking(fake: Any, state: effects.State, saved: set[Hashable]) -> Iterator[None]:
    """Run calls in `state`, on tensors like `fake`. Add the memory that they keep for a backward pass to `saved`.

    These hooks also stand in front of the caller's, such as a checkpoint's, which must never be given a fake tensor.
    """

    def note(x: torch.Tensor) -> None:
        saved.update(effects.storages_of(x))

    def unpack(_: None) -> torch.Tensor:
        raise RuntimeError("a fake value has no backward pass")

    with ExitStack() as stack:
        stack.enter_context(state.entered(fake.device.type))
        stack.enter_context(fake.fake_mode)
        stack.enter_context(python_dispatcher())
        if state.grad:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(note, unpack))
        yield


def run(node: Node, value_of: Callable[[Node], Any], target: Any = None) -> Any:
    """Make the call of `node`, or call `target` with its arguments."""
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    target = target or node.target
    function: Any = getattr(torch.Tensor, target) if isinstance(target, str) else target
    return function(*args, **kwargs)


def not_saved_by(graph: Graph, chain: Collection[Node], end: Node, nodes: Collection[Node]) -> list[Node]:
    """Return those of `nodes`, which are the chain's operands or its end, that it does not keep for a backward pass."""
    values: dict[Node, Any] = {}
    saved: set[Hashable] = set()

    def value_of(node: Node) -> Any:
        return values[node] if node in values else example(node)

    for node in sorted(chain):
        with faking(example(end), graph.state[node], saved):
            values[node] = run(node, value_of)
    return [node for node in nodes if saved.isdisjoint(effects.storages_of(value_of(node)))]
