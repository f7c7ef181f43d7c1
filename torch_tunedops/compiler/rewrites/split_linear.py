"""A linear of concatenated features becomes one `linear` for each part, each adding to the one before.

The concatenation is then never written, and an activation that feeds it can be fused with its own linear.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites.linear import Epilogue, epilogues, objection_to, read_linear
from torch_tunedops.compiler.values import example, is_last_dim
from torch_tunedops.ops.checks import estimate

_NARROWEST_PART = 1024  # Below this, passing the sum on costs more than the copy that it saves.


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = read_linear(node)
    joined = call and calls.read(call.input, "cat")
    if not (call and joined) or not calls.is_pair(joined.tensors) or not is_last_dim(joined.dim, node):
        return
    parts = [example(part) for part in joined.tensors]
    if any(x.dim() != example(node).dim() or x.dtype != example(call.input).dtype for x in parts):
        return
    widths = [x.shape[-1] for x in parts]
    found = epilogues(graph, node)
    if graph.sole_reader(call.input) is not node:
        yield "the concatenation is read elsewhere too"
    elif found[-1].activation:
        yield "an activation needs the whole sum"
    else:
        for epilogue in reversed(found):
            objection = objection_to(graph, node, epilogue) or _objection(node, widths)
            build = functools.partial(_build, call, list(joined.tensors), epilogue)
            yield Proposal(f"cat + {epilogue}", chains.settled(graph, epilogue.last), build, objection)


def _objection(node: Node, widths: list[int]) -> str | None:
    if example(node).requires_grad:
        return "in training each part would keep a product of its own"
    if any(estimate(width) < _NARROWEST_PART or estimate(width) % 8 for width in widths):
        return "a part is narrow or unaligned"
    return None


def _build(call: SimpleNamespace, parts: list[Node], epilogue: Epilogue, editor: Editor) -> Node:
    op = torch.ops.tuned.linear.default
    first, second = (editor.size(part, -1) for part in parts)
    weights = editor.call("narrow", call.weight, 1, 0, first), editor.call("narrow", call.weight, 1, first, second)
    total = editor.call(
        op, parts[0], weights[0], call.bias, gate=epilogue.gate, residual=editor.with_rows(epilogue.residual)
    )
    return editor.call(op, parts[1], weights[1], gate=epilogue.gate, residual=total)
