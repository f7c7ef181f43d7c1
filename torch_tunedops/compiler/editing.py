"""Put a rewrite's nodes into the graph, and take them out again unless they can stand in for the old ones."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_tunedops._compat.compiler import is_erased
from torch_tunedops._compat.pytorch import FakeTensor, TorchDispatchMode, tree_leaves
from torch_tunedops.compiler import calls, effects, replay
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, memory_order, same_shape, same_strides
from torch_tunedops.library.checks import estimate
from torch_tunedops.library.registry import report_fallback
from torch_tunedops.tuning.progress import summarise

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


@dataclass(frozen=True)
class Proposal:
    """A way to compute `end` with our ops.

    Attributes:
        covers: the steps that it replaces, in words.
        build: adds the new nodes, and returns the last.
        objection: why it would not be faster, if so.
        fills: the writes in place that fill `end`, or a step before it.
        may_copy: whether it still pays if its result has to be copied to the layout of `end`.
        siblings: the other results of the call that `end` is an item of, each with its `build`. The call goes only
            if they all do, so all are replaced or none.
    """

    covers: str
    end: Node
    build: Callable[[Editor], Node]
    objection: str | None = None
    fills: tuple[Node, ...] = ()
    may_copy: bool = False
    siblings: tuple[tuple[Node, Callable[[Editor], Node]], ...] = ()


Offer = Proposal | str
"""A proposal, or why a node that looks like a candidate has none."""


class Declined(Exception):
    """A proposal cannot be applied. The message says why."""


class Editor:
    """Adds nodes after one place in a graph, and works out the fake value of each.

    Attributes:
        saved: the memory that the new nodes keep for a backward pass.
    """

    def __init__(self, graph: Graph, anchor: Node, place: Node) -> None:
        self.added: list[Node] = []
        self.fallback: str | None = None
        self.saved: set[Hashable] = set()
        self._graph, self._anchor, self._place = graph, anchor, place

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Call a function, or the method that a string names."""
        graph, fake, node = self._graph, example(self._anchor), self._add(target, args, kwargs)
        for operand in node.all_input_nodes:
            require_ordinary(graph, operand)

        watcher = _FallbackWatcher()
        try:
            with replay.faking(fake, graph.state[node], self.saved), watcher:
                node.meta["example_value"] = replay.run(node, example)
        except Exception as error:
            raise Declined(f"the op refuses these arguments: {summarise(error)}") from error
        self.fallback = self.fallback or watcher.reason
        return node

    def attribute(self, wrapper: Node, name: str) -> Node:
        """Read a tensor that a tensor subclass holds."""
        node = self._add(getattr, (wrapper, name), {})
        node.meta["example_value"] = getattr(example(wrapper), name)
        return node

    def items(self, node: Node) -> list[Node]:
        return [self.call(operator.getitem, node, index) for index in range(len(example(node)))]

    def cast(self, node: Any, dtype: torch.dtype) -> Any:
        """Cast an operand, if there is one. Autocast leaves a private op's arguments alone."""
        return node if node is None or example(node).dtype == dtype else self.call("to", node, dtype)

    def repeat(self, node: Node, swaps: Mapping[Node, Node]) -> Node:
        """Make the call that `node` makes, with some arguments swapped."""
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: swaps.get(x, x))
        return self.call(node.target, *args, **kwargs)

    def with_rows(self, node: Node | None) -> Node | None:
        """The kernels read along the last dim. Inductor can usually write a tensor that way at no cost."""
        if node is None or not example(node).dim() or estimate(example(node).stride(-1)) <= 1:
            return node
        return node if estimate(example(node).shape[-1]) == 1 else self.call("contiguous", node)

    def converted(self, node: Node, dtype: torch.dtype) -> Node:
        """Round a result to `dtype`. One that has been rounded further already cannot stand in."""
        have = example(node).dtype
        if have not in (dtype, torch.float32):
            raise Declined(f"the result is {dtype}, where the op would round it to {have}")
        return node if have == dtype else self.call("to", node, dtype)

    def in_order(self, node: Node, order: Sequence[int], step: Callable[[Node], Node]) -> Node:
        """Apply `step` to `node` with its dims permuted, and permute them back."""
        if list(order) == sorted(order):
            return step(node)
        return self.call("permute", step(self.call("permute", node, *order)), *map(order.index, sorted(order)))

    def _add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        graph, kind = self._graph, "call_method" if isinstance(target, str) else "call_function"
        with graph.fx.inserting_after(self.added[-1] if self.added else self._place):
            node = graph.fx.create_node(kind, target, args, kwargs)
        self.added.append(node)
        node.meta.update({key: self._anchor.meta[key] for key in _PROVENANCE if key in self._anchor.meta})
        graph.state[node], graph.position[node] = graph.state[self._place], graph.position[self._place]
        return node


class _FallbackWatcher(TorchDispatchMode):
    reason: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is report_fallback:
            self.reason = args[2]
        return func(*args, **(kwargs or {}))


def require_ordinary(graph: Graph, node: Node) -> None:
    value = example(node)
    if isinstance(value, torch.Tensor) and (type(value) is not FakeTensor or value.layout != torch.strided):
        raise Declined("a tensor is a subclass, sparse or nested")
    if graph.is_reshaped(node):
        raise Declined("a tensor's shape is changed in place")


def apply(graph: Graph, anchor: Node, proposal: Proposal, force: bool, keep_rounding: bool) -> None:
    """Replace the chain from `anchor` to the proposal's end, or raise `Declined` and leave the graph as it was."""
    builds = dict([(proposal.end, proposal.build), *proposal.siblings])
    last = sorted([*builds, *proposal.fills], key=graph.position.__getitem__)
    if proposal.objection and not force:
        raise Declined(proposal.objection)
    for end in builds:
        require_ordinary(graph, end)
    editor = Editor(graph, anchor, last[-1])
    with attempt(graph, editor):
        built = {end: build(editor) for end, build in builds.items()}
        results = {end: _conform(editor, node, end) for end, node in built.items()}
        chain = _undisturbed_chain(graph, editor.added, last)
        for end, result in results.items():
            _require_no_other_view(graph, chain, end)
            _require_nothing_more_saved(graph, editor, chain, result, end)
        if keep_rounding and any(_rounds(graph, node) for node in chain if not _is_result(graph, node, proposal.end)):
            raise Declined("emulate_precision_casts asks for the rounding between its steps")
        if editor.fallback and not force:
            raise Declined(f"the op would pass the call to PyTorch: {editor.fallback}")
        if results != built and not (proposal.may_copy or force):
            raise Declined("the op's result would have to be copied to another dtype or layout")
    for fill in proposal.fills:
        graph.fx.erase_node(fill)
    for end, result in results.items():
        end.replace_all_uses_with(result)
        graph.inherit(result, end)
    clear_away(graph, chain.difference(proposal.fills))


@contextlib.contextmanager
def attempt(graph: Graph, *editors: Editor) -> Iterator[None]:
    """If the block raises, erase what the editors added and raise `Declined`."""
    try:
        yield
    except Exception as error:  # A graph that Inductor can compile must never fail for the sake of a rewrite.
        for node in [node for editor in editors for node in reversed(editor.added)]:
            graph.fx.erase_node(node)
        if isinstance(error, Declined):
            raise
        raise Declined(f"the replacement could not be built: {summarise(error)}") from error


def _conform(editor: Editor, node: Node, end: Node) -> Node:
    """Give `node` the dtype and strides of `end`, on which later views and the caller may depend."""
    wanted, value = example(end), example(node)
    if not same_shape(value.shape, wanted.shape):
        raise Declined("an operand broadcasts the result to a larger shape")
    node = editor.converted(node, wanted.dtype)
    if not same_strides(example(node), wanted):
        node = editor.in_order(node, memory_order(end), lambda x: editor.call("contiguous", x))
    if not same_strides(example(node), wanted):
        raise Declined("the result has gaps in memory")
    return node


def _undisturbed_chain(graph: Graph, added: list[Node], last: list[Node]) -> set[Node]:
    """Return the old nodes. The new ones do at the end what these did on the way, so nothing may have changed."""
    operands = {x for node in added for x in node.all_input_nodes}.difference(added)
    chain = graph.between(last, operands)
    for node in chain:
        for operand in operands.intersection(node.all_input_nodes):
            if graph.is_written(operand, node, last[-1]):
                raise Declined("an operand is changed in place in the middle of the chain")
    steps = [node for node in chain if graph.origin(node) is node]
    if len({graph.state[node].region for node in [*steps, *last]}) > 1:
        raise Declined("the chain crosses the edge of a `with` block, such as autocast or no_grad")
    return chain


def _require_no_other_view(graph: Graph, chain: set[Node], end: Node) -> None:
    """The new result has memory of its own, so a write to it would no longer show in a step of the old chain."""
    for node in chain - {end}:
        if effects.storages(node) & effects.storages(end) and not chain.issuperset(graph.readers(node)):
            raise Declined("the result shares its memory with a step that is read elsewhere")


def _require_nothing_more_saved(graph: Graph, editor: Editor, chain: set[Node], result: Node, end: Node) -> None:
    """A tensor that is kept for the backward pass may not be written to, by the graph or afterwards by its caller."""
    if graph.state[end].recomputed:
        return
    operands = {x for node in editor.added for x in node.all_input_nodes}.difference(editor.added)
    at_risk = [
        old
        for new, old in [(result, end), *((x, x) for x in operands)]
        if effects.storages(new) & editor.saved and (graph.is_exposed(old) or graph.is_overwritten(old, end))
    ]
    try:
        further = replay.not_saved_by(graph, chain, end, at_risk) if at_risk else []
    except Exception as error:
        raise Declined(f"the chain could not be run: {summarise(error)}") from error
    if further:
        raise Declined("the op would keep a tensor for its backward pass that PyTorch leaves free to change in place")


def _rounds(graph: Graph, node: Node) -> bool:
    """Say whether `node` rounds a new value to 16 bits."""
    if calls.name_of(node) in (*calls.VIEWS, "contiguous", "cat") or graph.origin(node) is not node:
        return False
    return any(getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) for x in tree_leaves(example(node)))


def _is_result(graph: Graph, node: Node, end: Node) -> bool:
    """Say whether `node` is the step whose value `end` is, or is an item or a view of."""
    last = graph.origin(end)
    while last is not node and (view := calls.read(last, *calls.VIEWS)):
        last = view.input
    return last is node


def clear_away(graph: Graph, chain: set[Node]) -> None:
    """Erase what nothing else needs of the old chain. Its calls change nothing outside it."""
    pending = list(chain)
    while pending:
        node = pending.pop()
        if node not in chain or is_erased(node) or graph.readers(node):
            continue
        pending += node.all_input_nodes
        if node.users:
            graph.retired.add(node)
        else:
            graph.fx.erase_node(node)
