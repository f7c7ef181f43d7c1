"""One of Dynamo's graphs, with what the rewrites ask about it."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, effects
from torch_tunedops.compiler.values import equals, example, is_float

_OUTSIDE = "the graph's inputs"  # A later call may pass tensors that overlap, so they all count as one.


class Graph:
    """The nodes' order, states and writes are read once, and kept up to date as rewrites replace nodes.

    Attributes:
        state: what each node runs in.
        position: orders the nodes. A new one takes that of the node that it replaces.
        retired: nodes of a rewritten chain that stay only because something reads their shape or dtype.
        has_convolutions: whether any node is a 2-D convolution.
        records_gradients: whether any node is recorded for a backward pass.
    """

    def __init__(self, graph: torch.fx.Graph, state: effects.State) -> None:
        nodes = list(graph.nodes)
        self.fx = graph
        self.state = effects.states(nodes, state)
        self.position = {node: index for index, node in enumerate(nodes)}
        self.retired: set[Node] = set()
        self.has_convolutions = any(calls.name_of(node) == "conv2d" for node in nodes)
        self._inputs = {
            key for node in nodes if node.op in ("placeholder", "get_attr") for key in effects.storages(node)
        }
        self.records_gradients = any(
            self.state[node].grad and getattr(example(node), "requires_grad", False) for node in nodes
        )
        self._exposed = self._inputs.union(*map(effects.storages, graph.output_node().all_input_nodes))
        self._writes: dict[Hashable, list[int]] = {}
        self._reshaped: set[Hashable] = set()
        for node in nodes:
            for target in effects.written(node):
                for key in self._memory(target):
                    self._writes.setdefault(key, []).append(self.position[node])
                if effects.reshapes_in_place(node):
                    self._reshaped |= effects.storages(target)

    def readers(self, node: Node) -> list[Node]:
        """List the live nodes that use the data of `node`."""
        return [
            user
            for user in node.users
            if user not in self.retired
            and calls.reads_data(user, node)
            and (user.users or calls.name_of(user) != "getitem")
        ]

    def sole_reader(self, node: Node) -> Node | None:
        readers = self.readers(node)
        return readers[0] if len(readers) == 1 else None

    def consumers(self, node: Node) -> Iterator[Node]:
        """Yield the readers of `node`, looking through views and calls that do nothing."""
        for reader in self.readers(node):
            idle = self.copied(reader) is node and effects.storages(reader) == effects.storages(node)
            if idle or calls.name_of(reader) in calls.VIEWS:
                yield from self.consumers(reader)
            else:
                yield reader

    def between(self, last: Iterable[Node], operands: Collection[Node]) -> set[Node]:
        """Return the nodes that compute the tensors of `last` from `operands`."""
        found, pending = set(last), list(last)
        while pending:
            user = pending.pop()
            for node in user.all_input_nodes:
                if (
                    node not in found
                    and node not in operands
                    and calls.reads_data(user, node)
                    and effects.storages(node)
                ):
                    found.add(node)
                    pending.append(node)
        return found

    def inherit(self, new: Node, old: Node) -> None:
        """Note that later writes to `old` now go to `new`, those of the caller too."""
        if self.is_exposed(old):
            self._exposed |= effects.storages(new)
        later = [at for key in self._memory(old) for at in self._writes.get(key, ()) if at > self.position[new]]
        for key in self._memory(new):
            self._writes.setdefault(key, []).extend(later)

    def is_written(self, node: Node, since: Node | None = None, until: Node | None = None) -> bool:
        """Say whether the memory of `node` may be written to between two nodes, by default from `node` onwards."""
        first, last = self.position[since or node], self.position[until] if until else math.inf
        return any(first < at < last for key in self._memory(node) for at in self._writes.get(key, ()))

    def is_overwritten(self, node: Node, since: Node) -> bool:
        """Say whether a later node writes to this very tensor or a view of it, which autograd would notice."""
        return any(at > self.position[since] for key in effects.storages(node) for at in self._writes.get(key, ()))

    def is_exposed(self, node: Node) -> bool:
        """Say whether the caller holds the memory of `node` after the call, and so may write to it."""
        return not self._exposed.isdisjoint(effects.storages(node))

    def is_reshaped(self, node: Node) -> bool:
        return not self._reshaped.isdisjoint(effects.storages(node))

    def copied(self, node: Any) -> Node | None:
        """If `node` only passes a value on, perhaps in another floating-point dtype, return the node it comes from."""
        call = calls.read(node, "cast", "contiguous", "dropout", "mul", "div")
        if call is None or not (is_float(node) and is_float(call.input)):
            return None
        if example(node).device != example(call.input).device:
            return None
        name = calls.name_of(node)
        if name == "dropout":
            return call.input if call.training is False or equals(call.p, 0) else None
        return call.input if name in ("cast", "contiguous") or equals(call.other, 1) else None

    def origin(self, node: Any) -> Any:
        """Go back through the calls that pass a value on exactly, such as a cast to float32."""
        while (source := self.copied(node)) is not None and not self.is_written(node):
            before, after = example(source), example(node)
            if after.dtype not in (before.dtype, torch.float32) or before.requires_grad != after.requires_grad:
                break
            if calls.name_of(node) == "contiguous" and effects.storages(node) != effects.storages(source):
                break
            node = source
        return node

    def _memory(self, node: Node) -> set[Hashable]:
        keys = effects.storages(node)
        return keys if keys.isdisjoint(self._inputs) else {*keys, _OUTSIDE}
