"""Merge calls that repeat one another."""

from __future__ import annotations

import torch
from torch.fx import Node, map_arg

from torch_tunedops.compiler import calls
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import slice_of

_ATTENTION = torch.ops.tuned.flash_attn.default


def share_slices(graph: Graph) -> None:
    """A factor that a model spells out twice, such as `cos[..., ::2]`, becomes one node, which a match can compare."""
    earlier: dict[str, Node] = {}
    for node in list(graph.fx.nodes):
        item = calls.read(node, "getitem")
        if item is None or not slice_of(item.index, item.input) or graph.is_reshaped(node):
            continue
        if node.users and all(calls.either_way(user, "mul") for user in node.users):
            first = earlier.setdefault(f"{graph.state[node].region} {node.args}", node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.fx.erase_node(node)


def share_copies(graph: Graph) -> None:
    """Linears that read one input, as those of q, k and v do, share its rounding. Attentions share a mask's copy."""
    earlier: dict[str, Node] = {}
    for node in list(graph.fx.nodes):
        if node in graph.retired or not _is_private(graph, node):
            continue
        read: list[Node] = []
        key = f"{graph.state[node].region} {_spelled(node, read)}"
        if key in earlier and not any(graph.is_written(x, until=node) for x in read):
            node.replace_all_uses_with(earlier[key])
            graph.fx.erase_node(node)
        else:
            earlier[key] = node


def _is_private(graph: Graph, node: Node) -> bool:
    if calls.name_of(node) == "contiguous":
        return bool(node.users) and all(x.target is _ATTENTION and x.args[3:4] == (node,) for x in node.users)
    return calls.name_of(node) == "quantize" and all(
        calls.name_of(x) == "scaled_product" for x in graph.consumers(node)
    )


def _spelled(node: Node, read: list[Node]) -> str:
    """Write a call out, with any views among its arguments, and note each node that it rests on."""

    def argument(x: Node) -> str:
        read.append(x)
        return _spelled(x, read) if calls.name_of(x) in (*calls.VIEWS, "contiguous") else x.name

    return f"{node.target}{map_arg((node.args, node.kwargs), argument)}"
