"""Run every rewrite over a graph and its subgraphs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule, Node

from torch_tunedops._compat.compiler import HigherOrderOperator, is_erased
from torch_tunedops.arch import detect
from torch_tunedops.compiler import division, editing, effects
from torch_tunedops.compiler.decisions import Decision, place_of
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites import REWRITES, AnyOffer, Propose
from torch_tunedops.compiler.sharing import share_copies, share_slices
from torch_tunedops.compiler.temporaries import stop_overwriting
from torch_tunedops.compiler.values import example
from torch_tunedops.tuning.progress import summarise

# The bodies of other higher-order ops, such as a score function or a custom backward, are left as they were written.
_CHECKPOINT = "tag_activation_checkpoint"
_WRAPPERS = (_CHECKPOINT, "invoke_subgraph", "cond", "wrap")


@dataclass(frozen=True)
class _Choices:
    force: bool | None
    skip: Collection[str]
    keep_rounding: bool


def rewrite(
    module: GraphModule, *, force: bool | None = None, skip: Collection[str] = (), keep_rounding: bool = False
) -> list[Decision]:
    """Rewrite one of Dynamo's graphs in place, and return the decisions in the graph's order.

    Args:
        force: apply each rewrite that matches, whether or not it pays. None: only in Triton's interpreter.
        skip: names of rewrites to leave out.
        keep_rounding: fuse no steps between which PyTorch rounds to 16 bits.
    """
    return _rewrite(module, effects.State.ambient(), _Choices(force, skip, keep_rounding), None, set())


def _rewrite(
    module: GraphModule, state: effects.State, choices: _Choices, veto: str | None, seen: set[GraphModule]
) -> list[Decision]:
    seen.add(module)
    if "_checkpoint_context_fn" in module.meta:
        veto = "selective checkpointing chooses what to keep by PyTorch's ops"
    graph = Graph(module.graph, state)
    if veto is None:
        graph = Graph(module.graph, state) if stop_overwriting(graph) else graph
        share_slices(graph)
    found: list[tuple[int, Decision]] = []
    for node in module.graph.nodes:
        for body in _bodies(module, node):
            if body not in seen:
                inner = graph.state[node]
                inner = replace(inner, recomputed=inner.recomputed or node.target.name() == _CHECKPOINT)
                found += [(graph.position[node], x) for x in _rewrite(body, inner, choices, veto, seen)]
    for name, propose in REWRITES.items():
        refusal = "skip_rewrites turns it off" if name in choices.skip else veto
        for node in list(module.graph.nodes):
            if is_erased(node) or node in graph.retired or not isinstance(example(node), torch.Tensor):
                continue
            if offers := _offers(propose, graph, node):
                where = place_of(node)
                applied, reason = (False, refusal) if refusal else _take_first(graph, node, offers, choices)
                found.append((graph.position[node], Decision(name, applied, reason, where)))
    share_copies(graph)
    module.graph.lint()
    module.recompile()
    return [decision for _, decision in sorted(found, key=lambda pair: pair[0])]


def _offers(propose: Propose, graph: Graph, node: Node) -> list[AnyOffer]:
    try:
        return list(propose(graph, node))
    except Exception as error:  # A graph that Inductor can compile must never fail for the sake of a rewrite.
        return [f"the match could not be read: {summarise(error)}"]


def _take_first(graph: Graph, anchor: Node, offers: list[AnyOffer], choices: _Choices) -> tuple[bool, str]:
    """Apply the first proposal that can be. Otherwise explain what stopped the best."""
    arch = detect(example(anchor).device)
    if arch.obstacle:
        return False, arch.obstacle
    if graph.state[anchor].transforms:
        return False, "the call is under forward-mode AD or a torch.func transform"
    force, reasons = arch.is_interpreter if choices.force is None else choices.force, []
    for offer in offers:
        if isinstance(offer, str):
            reasons.append(offer)
            continue
        try:
            if isinstance(offer, division.Division):
                division.apply(graph, anchor, offer, force, choices.keep_rounding)
            else:
                editing.apply(graph, anchor, offer, force, choices.keep_rounding)
        except editing.Declined as declined:
            reasons.append(str(declined))
        else:
            return True, offer.covers
    return False, reasons[0]


def _bodies(module: GraphModule, node: Node) -> Iterator[GraphModule]:
    if isinstance(node.target, HigherOrderOperator) and node.target.name() in _WRAPPERS:
        for argument in node.all_input_nodes:
            if argument.op == "get_attr" and isinstance(
                body := getattr(module, str(argument.target), None), GraphModule
            ):
                yield body
