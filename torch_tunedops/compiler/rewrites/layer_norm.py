"""`F.layer_norm`, with the `* (1 + scale) + shift` that follows it, becomes one `layer_norm`.

`addcmul(shift, x, 1 + scale)` and `addcmul(x, x, scale)` are the same steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, payoff
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import equals, is_float


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = calls.read(node, "layer_norm")
    if call is None or not is_float(node):
        return
    if not calls.has_one_dim(call.normalized_shape):
        yield "it normalises more than the last dim"
        return

    def proposal(last: Node, scale: list[Node], shift: Node | None) -> Proposal:
        def build(editor: Editor) -> Node:
            operands = editor.with_rows(graph.origin(call.input)), graph.origin(call.weight), graph.origin(call.bias)
            modulation = dict(scale=without_the_one(editor, scale), shift=graph.origin(shift))
            return editor.call(torch.ops.tuned.layer_norm.default, *operands, call.eps, **modulation)

        end = chains.settled(graph, last)
        covers = "layer_norm" + " + scale" * bool(scale) + " + shift" * bool(shift)
        objection = payoff.norm(graph, end, bool(scale or shift)) or payoff.fuses_operand(graph, shift, end)
        return Proposal(covers, end, build, objection)

    found = [proposal(node, [], None)]
    if (both := chains.multiplied_and_added(graph, node)) and (factor := scale_in(graph, both[1])):
        found.append(proposal(both[0], factor, both[2]))
    last, scale = _scaled(graph, node) or (node, [])
    if scale:
        found.append(proposal(last, scale, None))
    if total := chains.combined(graph, last, "add"):
        found.append(proposal(total[0], scale, total[1]))
    yield from reversed(found)


def _scaled(graph: Graph, node: Node) -> tuple[Node, list[Node]] | None:
    """If the next step multiplies by `1 + scale`, return it and the scale, as `scale_in` does."""
    if product := chains.combined(graph, node, "mul"):
        scale = scale_in(graph, product[1])
        return (product[0], scale) if scale else None
    last, step = chains.next_step(graph, node)
    for x, factor, addend in calls.addcmul_either_way(step):
        if step and x is addend is last and chains.fits(factor, last, step):
            return step, [graph.origin(factor)]
    return None


def scale_in(graph: Graph, factor: Node) -> list[Node]:
    """If `factor` is `1 + scale` or a view of that, return the scale, the sum, and then the views in order."""
    path = [graph.origin(factor)]
    while (view := calls.read(path[0], "reshape", "getitem")) and is_float(view.input):
        path.insert(0, view.input)
    for one, scale in calls.either_way(path[0], "add"):
        if is_float(scale) and equals(one, 1) and not any(map(graph.is_written, path)):
            return [graph.origin(scale), *path]
    return []


def without_the_one(editor: Editor, found: Sequence[Node]) -> Node | None:
    """Take the same views of the scale that `scale_in` found."""
    if len(found) < 2:
        return found[0] if found else None
    scale, total, *views = found
    for view in views:
        scale, total = editor.repeat(view, {total: scale}), view
    return scale
