"""Follow a result forward through the steps that could be fused with it. Each step must be its only reader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from torch_tunedops.compiler import calls
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, is_float, same_shape


def copies(graph: Graph, node: Node) -> Iterator[Node]:
    """Yield `node`, and then each call that only passes it on."""
    yield node
    while (reader := graph.sole_reader(node)) is not None and graph.copied(reader) is node:
        yield (node := reader)


def settled(graph: Graph, node: Node) -> Node:
    """Return where a chain that has reached `node` should end: after any cast to a narrower dtype."""
    for copy in copies(graph, node):
        if graph.state[copy].region != graph.state[node].region:
            break
        best, value = example(node), example(copy)
        if value.dtype == best.dtype or value.dtype.itemsize < best.dtype.itemsize:
            node = copy
    return node


def next_step(graph: Graph, node: Node) -> tuple[Node, Node | None]:
    """Return the last copy of `node`, and its only reader."""
    *_, last = copies(graph, node)
    return last, graph.sole_reader(last)


def activated(graph: Graph, node: Node) -> tuple[Node, str] | None:
    """If the next step is an activation, return it and its name."""
    _, step = next_step(graph, node)
    name = step and calls.activation_of(step)
    return (step, name) if step and name else None


def combined(graph: Graph, node: Node, name: str) -> tuple[Node, Node] | None:
    """If the next step is an `add` or `mul` with a tensor that broadcasts to the result, return it and the tensor."""
    last, step = next_step(graph, node)
    call = calls.read(step, name)
    if step is None or call is None or (call.inplace and call.input is not last):
        return None
    other = call.other if call.input is last else call.input
    return (step, other) if fits(other, last, step) else None


def multiplied_and_added(graph: Graph, node: Node) -> tuple[Node, Node, Node] | None:
    """If the next step is an `addcmul` that multiplies the result, return it, the factor and the addend."""
    last, step = next_step(graph, node)
    for x, factor, addend in calls.addcmul_either_way(step):
        if step and x is last and fits(factor, last, step) and fits(addend, last, step):
            return step, factor, addend
    return None


def fits(other: Any, node: Node, step: Node) -> bool:
    """Say whether a kernel that computes `node` could read `other` too, and so compute `step`."""
    return (
        other is not node
        and is_float(other)
        and example(other).device == example(node).device
        and same_shape(example(step).shape, example(node).shape)
    )


def why_alone(graph: Graph, node: Node) -> str:
    """Explain why no step follows `node`."""
    last, step = next_step(graph, node)
    if step is None:
        return f"its result is read in {len(graph.readers(last))} places"
    return "no step that could be fused follows it"
