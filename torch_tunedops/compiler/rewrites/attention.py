"""`F.scaled_dot_product_attention` becomes `flash_attn`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = calls.read(node, "attention")
    if call is None:
        return
    if graph.state[node].math_only:
        yield "sdpa_kernel allows only the math backend"
        return

    def build(editor: Editor) -> Node:
        args = (call.query, call.key, call.value, editor.with_rows(call.attn_mask), call.dropout_p, call.is_causal)
        return editor.call(torch.ops.tuned.flash_attn.default, *args, scale=call.scale, enable_gqa=call.enable_gqa)

    yield Proposal("attention", node, build, may_copy=True)
