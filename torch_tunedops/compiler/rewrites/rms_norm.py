"""`F.rms_norm`, or the same written out with `pow`, `mean` and `rsqrt`, becomes `rms_norm`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, payoff
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import equals, example, is_float, is_last_dim, is_number, row_order, same_shape


@dataclass(frozen=True)
class Norm:
    input: Node
    weight: Node | None
    eps: Any
    end: Node


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    norm = match(graph, node)
    if norm is None:
        return

    def build(editor: Editor) -> Node:
        # The op's result is contiguous, and heads that were transposed keep their order in memory.
        op, order = torch.ops.tuned.rms_norm.default, row_order(norm.end)
        return editor.in_order(norm.input, order, lambda x: editor.call(op, editor.with_rows(x), norm.weight, norm.eps))

    yield Proposal("rms_norm", norm.end, build, payoff.norm(graph, norm.end))


def match(graph: Graph, node: Any) -> Norm | None:
    """Match the norm whose normalising step is `node`, with its weight and casts."""
    if not is_float(node):
        return None
    call = calls.read(node, "rms_norm")
    if call is not None and calls.has_one_dim(call.normalized_shape):
        input, weight = call.input, call.weight
        eps = torch.finfo(torch.float32).eps if call.eps is None else call.eps
    elif found := _written_out(graph, node):
        (input, eps), weight = found, None
    else:
        return None
    product = chains.combined(graph, node, "mul") if weight is None else None
    if product and same_shape(example(product[1]).shape, example(node).shape[-1:]):
        node, weight = product
    return Norm(graph.origin(input), graph.origin(weight), eps, chains.settled(graph, node))


def ending_at(graph: Graph, end: Node) -> Norm | None:
    """Find the norm whose result `end` is, exactly or in a wider dtype."""
    norm = with_last_step(graph, _uncast(graph, end))
    return norm if norm and graph.origin(norm.end) is graph.origin(end) else None


def with_last_step(graph: Graph, last: Node) -> Norm | None:
    """Find the norm that ends in `last`, but for casts."""
    for node in (last, *(_uncast(graph, x) for x, _ in calls.either_way(last, "mul"))):
        if (norm := match(graph, node)) and _uncast(graph, norm.end) is last:
            return norm
    return None


def _uncast(graph: Graph, node: Any) -> Any:
    while source := graph.copied(node):
        node = source
    return node


def _written_out(graph: Graph, node: Node) -> tuple[Node, Any] | None:
    """Match `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, and return `x` and `eps`."""
    for x, factor in calls.either_way(node, "mul"):
        factor = graph.copied(factor) or factor
        root = calls.read(factor, "rsqrt")
        for variance, eps in calls.either_way(root and root.input, "add"):
            mean = calls.read(variance, "mean")
            if not (root and mean and mean.keepdim is True and is_float(x) and is_number(eps)):
                continue
            if any(map(graph.is_written, (factor, root.input, variance, mean.input))):
                continue
            if is_last_dim(mean.dim, x) and graph.origin(_squared(mean.input)) is graph.origin(x):
                return x, eps
    return None


def _squared(node: Node) -> Node | None:
    if call := calls.read(node, "pow"):
        return call.input if equals(call.exponent, 2) else None
    if call := calls.read(node, "square"):
        return call.input
    return next((a for a, b in calls.either_way(node, "mul") if a is b), None)
