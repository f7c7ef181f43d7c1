"""`cat([x[:, :n], x[:, n:]], 1)` becomes `x`. Models that pass two streams between blocks do this in each."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from torch_tunedops.compiler import calls
from torch_tunedops.compiler.editing import Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, same, slice_of


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = calls.read(node, "cat")
    if call is None or not calls.is_pair(call.tensors):
        return
    first, second = (calls.read(part, "getitem") for part in call.tensors)
    if first is None or second is None or first.input is not second.input:
        return
    whole = first.input
    head, tail = slice_of(first.index, whole), slice_of(second.index, whole)
    if head is None or tail is None or not isinstance(call.dim, int):
        return
    dim = call.dim % example(node).dim()
    if (head.dim, head.step) != (dim, 1) or (tail.dim, tail.step) != (dim, 1):
        return
    if same(head.start, 0) and same(head.stop, tail.start) and same(tail.stop, example(whole).shape[dim]):
        # Inductor drops the copy unless a write inside the graph could tell. It does not allow for the caller's.
        if graph.is_exposed(node):
            yield "the graph returns the result, which has to be a tensor of its own"
        elif graph.records_gradients:
            yield "a backward pass may keep the result, which has to be a tensor of its own"
        else:
            yield Proposal("two slices + cat", node, lambda editor: editor.call("clone", whole))
