"""`F.group_norm`, with the activation that follows it, becomes one `group_norm`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, payoff
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, is_float


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = calls.read(node, "group_norm")
    if call is None or not is_float(node):
        return
    last, activation = chains.activated(graph, node) or (node, None)
    end = chains.settled(graph, last)
    # Inductor runs 2-D convolutions channels-last, and would copy on both sides of an op that asked for NCHW.
    channels_last = graph.has_convolutions and example(node).dim() == 4

    def proposal(path: list[Node]) -> Proposal:
        def build(editor: Editor) -> Node:
            input, weight, bias = map(graph.origin, (call.input, call.weight, call.bias))
            if channels_last:
                input = editor.call("contiguous", input, memory_format=torch.channels_last)
            op = torch.ops.tuned.group_norm.default
            result = editor.call(op, input, call.num_groups, weight, bias, call.eps, activation=activation)
            if path:
                result = editor.converted(result, example(end).dtype)
            for before, step in zip([end, *path], path, strict=False):
                result = editor.repeat(step, {before: result})
            return result

        covers = f"group_norm + {activation}" if activation else "group_norm"
        objection = payoff.too_small(end) or payoff.widened(graph, end)
        return Proposal(covers, path[-1] if path else end, build, objection, may_copy=True)

    if channels_last and (path := _path_to_product(graph, end)):
        yield proposal(path)
    yield proposal([])


def _path_to_product(graph: Graph, node: Node) -> list[Node]:
    """List the steps up to the convolution or linear that reads `node`. The old layout is restored only after it."""
    path = []
    while (step := graph.sole_reader(node)) is not None:
        call = calls.read(step, "conv2d", "linear", "permute", "reshape")
        if call is None or call.input is not node:
            break
        path.append(node := step)
        if calls.name_of(step) in ("conv2d", "linear"):
            return path
    return []
