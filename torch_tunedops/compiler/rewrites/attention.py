"""`F.scaled_dot_product_attention` becomes `flash_attn`."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example
from torch_tunedops.library.checks import estimate


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = calls.read(node, "attention")
    if call is None:
        return
    if graph.state[node].math_only:
        yield "sdpa_kernel allows only the math backend"
        return

    def build(editor: Editor) -> Node:
        args = (call.query, call.key, call.value, _in_rows(editor, call.attn_mask), call.dropout_p, call.is_causal)
        return editor.call(torch.ops.tuned.flash_attn.default, *args, scale=call.scale, enable_gqa=call.enable_gqa)

    yield Proposal("attention", node, build, may_copy=True)


def _in_rows(editor: Editor, mask: Node | None) -> Node | None:
    """Copy a dense mask whose keys lie apart, as T5's do, but not its repeats. Inductor does so faster than the op."""
    if mask is None or example(mask).dim() < 2 or example(mask).requires_grad:
        return mask
    sizes, steps = ([estimate(x) for x in each] for each in (example(mask).shape, example(mask).stride()))
    if steps[-1] <= 1 or steps[-2] == 0 or 1 in sizes[-2:]:
        return mask
    return editor.call("contiguous", editor.call(operator.getitem, mask, tuple(slice(None if x else 1) for x in steps)))
